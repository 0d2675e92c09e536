"""The `rlhf` command. It parses arguments and sets the exit status; heavy imports wait until needed."""

import os
import re
import signal
import sys

from rlhf.cli.arguments import make_parser
from rlhf.errors import InputError, RunError
from rlhf.masking import masked_console
from rlhf.tracking.text import printable


def main(argv: list[str] | None = None) -> int:
    """Runs one `rlhf` command, and returns its exit status."""
    parser = make_parser()
    # Overrides may stand on either side of a flag.
    arguments, rest = parser.parse_known_args([*map(_as_override, sys.argv[1:] if argv is None else argv)])
    if rest and ("overrides" not in arguments or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognised arguments: {' '.join(rest)}")
    if rest:
        arguments.overrides += rest
    try:
        with masked_console():
            return arguments.run(arguments) or 0
    except BrokenPipeError:  # as in `rlhf data FILE | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (InputError, RunError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Stopped.", file=sys.stderr)
        return 128 + getattr(interrupt, "signal_number", signal.SIGINT)


def _as_override(word: str) -> str:
    """W&B's agent passes each parameter of a sweep as `--key=value`, with Python's word for null."""
    if not re.match(r"--(\w+(\.[\w-]+)+|seed|algorithm|teacher)=", word):
        return word
    return re.sub(r"^([^=]+)=None$", r"\1=null", word.removeprefix("--"))
