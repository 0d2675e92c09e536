"""The `rlhf` command. It parses arguments and sets the exit status; heavy imports wait until needed."""

import argparse
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

from rlhf.errors import InputError, RunError
from rlhf.tracking.text import printable


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    # Overrides may stand on either side of a flag.
    arguments, rest = parser.parse_known_args(argv)
    if rest and ("overrides" not in arguments or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognised arguments: {' '.join(rest)}")
    if rest:
        arguments.overrides += rest
    try:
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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rlhf", description="Post-train language models with RL.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    init = commands.add_parser("init", help="write a starter recipe with its data and reward")
    init.add_argument("folder", type=Path, nargs="?", default=Path(), help="default: the current folder")
    init.set_defaults(run=_init)

    check = commands.add_parser("check", help="validate a recipe, read its data and print the plan")
    check.set_defaults(run=_check)
    train = commands.add_parser("train", help="run a recipe, or resume it")
    train.add_argument("--local", action="store_true", help="run every role in this process, without Ray")
    train.set_defaults(run=_train)
    play = commands.add_parser("play", help="take the policy's place for one episode, to debug an agent")
    play.add_argument("--task", type=int, default=1, metavar="N", help="the row of the training data")
    play.add_argument("--source", metavar="NAME", help="the part of data.mix")
    play.set_defaults(run=_play)
    submit = _add_job_commands(commands)
    for command in (check, train, play, submit):
        command.add_argument("recipe", help="a YAML file")
        command.add_argument(
            "overrides", nargs="*", default=[], metavar="key=value", help="as in train.steps=5"
        )

    data = commands.add_parser("data", help="print a file's rows as the trainer will see them")
    data.add_argument(
        "file", help="JSON Lines, JSON, parquet, CSV or TSV; a glob, saved data set or hub name"
    )
    data.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="as in split=test or prompt_key=title"
    )
    data.set_defaults(run=_data)

    export = commands.add_parser("export", help="write a trained adapter, or merge it into its base")
    export.add_argument("source", type=Path, help="a run's folder, its final/, or one of its checkpoints")
    export.add_argument("destination", type=Path, help="a new folder")
    export.add_argument("--merge", action="store_true", help="write a whole model that needs no peft")
    export.add_argument(
        "--dtype", choices=("float32", "bfloat16"), default="float32", help="of a whole model"
    )
    export.add_argument("--trust-remote-code", action="store_true", help="run the base model's own code")
    export.set_defaults(run=_export)
    return parser


def _add_job_commands(commands: Any) -> argparse.ArgumentParser:
    submit = commands.add_parser("submit", help="run a recipe as a job on a Ray cluster")
    submit.add_argument(
        "--detach", action="store_true", help="print the job's id instead of following its log"
    )
    submit.add_argument(
        "--no-check", action="store_true", help="for a model or data that only the cluster has"
    )
    submit.add_argument(
        "--resubmit",
        type=int,
        default=0,
        metavar="N",
        help="submit it again, up to N times, if its controller dies",
    )
    repeated: dict[str, Any] = {"action": "append", "default": []}
    submit.add_argument("--env", **repeated, metavar="NAME", help="forward this variable, sealed")
    submit.add_argument(
        "--pip", **repeated, metavar="REQUIREMENT", help="install this, or a FILE.txt of them"
    )
    submit.add_argument(
        "--include", **repeated, type=Path, metavar="PATH", help="send this file or folder too"
    )
    submit.set_defaults(run=_submit)
    status = commands.add_parser("status", help="say how a job is doing, and exit as it did")
    status.add_argument("--follow", action="store_true", help="print its log until it ends")
    status.set_defaults(run=_status)
    stop = commands.add_parser("stop", help="have a job save a checkpoint and end")
    stop.set_defaults(run=_stop)
    for command in (status, stop):
        command.add_argument("job", help="the id that submit printed")
    for command in (submit, status, stop):
        command.add_argument("--address", required=True, metavar="URL", help="as in http://HEAD:8265")
    return submit


def _init(arguments: argparse.Namespace) -> None:
    import shlex

    from rlhf.recipe.starter import write_starter

    recipe = shlex.quote(str(write_starter(arguments.folder)))
    print(printable(f"Wrote {recipe} with its data and reward. Next: rlhf train {recipe}"))


def _check(arguments: argparse.Namespace) -> None:
    from rlhf.recipe.loading import load_recipe

    recipe = load_recipe(arguments.recipe, arguments.overrides)
    from rlhf.training.launch import check

    check(recipe)


def _train(arguments: argparse.Namespace) -> None:
    from rlhf import train
    from rlhf.cluster.sealed import unseal

    unseal()
    train(arguments.recipe, arguments.overrides, local=arguments.local)


def _play(arguments: argparse.Namespace) -> None:
    from rlhf.recipe.loading import load_recipe

    recipe = load_recipe(arguments.recipe, arguments.overrides)
    from rlhf.training.play import play

    play(recipe, arguments.task, arguments.source)


def _submit(arguments: argparse.Namespace) -> int:
    from rlhf.training.submit import Extras, submit

    extras = Extras(arguments.env, arguments.include, arguments.pip)
    return submit(
        arguments.recipe,
        arguments.overrides,
        arguments.address,
        extras,
        not arguments.no_check,
        arguments.detach,
        arguments.resubmit,
    )


def _status(arguments: argparse.Namespace) -> int:
    from rlhf.training.submit import status

    return status(arguments.job, arguments.address, arguments.follow)


def _stop(arguments: argparse.Namespace) -> int:
    from rlhf.training.submit import stop

    return stop(arguments.job, arguments.address)


def _export(arguments: argparse.Namespace) -> None:
    from rlhf.training.export import export

    export(
        arguments.source, arguments.destination, arguments.merge, arguments.dtype, arguments.trust_remote_code
    )
    print(printable(f"Wrote {arguments.destination}"))


def _data(arguments: argparse.Namespace) -> None:
    from rlhf.data.preview import preview
    from rlhf.recipe.loading import load_read_settings

    rows, notes = preview(Path(arguments.file), load_read_settings(arguments.overrides))
    print(printable("\n".join(notes)), file=sys.stderr)
    for row in rows:
        print(json.dumps(row, default=str))
