"""The secrets that this process knows, and their masking in all text that leaves it."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from typing import Any, TextIO, cast
from urllib.parse import quote, unquote

HIDDEN = "[hidden]"

# Both match a name in lower case with an underscore on either side of each word, as in _judge_api_key_.
_CREDENTIAL = re.compile(
    r"(api|access|secret|private|subscription|auth|client|openai|anthropic|hf|wandb)_?(key|token|secret)s?_"
    r"|(passw(or)?d|passphrase|authorization|credential|cookie|_bearer)s?_"
)
# These also name columns, tokens of a vocabulary and the word to guess in a game, so the value decides.
_MAYBE_CREDENTIAL = re.compile(r"_(key|token|secret|auth|sig|signature|pass|pat)s?_|._pwd_")
_NO_CREDENTIAL = re.compile(
    r"^_(answer|prompt|source|input|output|label|sort|eos|bos|pad|stop)_key_|_(env|file|path|dir|mode|sock)_$"
)
_ORDINARY = re.compile(r"[A-Za-z][a-z]*([_. ][A-Za-z][a-z]*)*(_?\d\d?)?|.*[\s<>\[\]].*|.{0,9}", re.DOTALL)
_SCHEME = re.compile(r"(?i)^(bearer|basic|token) ")
_SHORTEST = 8  # characters; a shorter value would also match innocent text
_SHORTEST_WITH_DIGITS = 6
_SHORTEST_PART = 12

_known: list[str] = []  # the longest first


def looks_random(value: str) -> bool:
    """False for words, sentences, markup and anything short."""
    return not _ORDINARY.fullmatch(_SCHEME.sub("", value))


def _words(name: str) -> str:
    words = "_".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()
    return "" if _NO_CREDENTIAL.search(f"_{words}_") else f"_{words}_"


def may_be_secret(name: str) -> bool:
    """Whether the name of a key or a variable suggests a credential."""
    return bool(_CREDENTIAL.search(_words(name)) or _MAYBE_CREDENTIAL.search(_words(name)))


def is_secret(name: str, value: str) -> bool:
    """Whether a setting or a variable with this name and value holds a credential."""
    is_named_so = _CREDENTIAL.search(_words(name)) or (may_be_secret(name) and looks_random(value))
    return bool(is_named_so) and not (value.startswith("/") and os.path.exists(value))  # noqa: PTH110


def remember(secrets: Iterable[str]) -> None:
    """Adds these, and those in the environment, in each form that a message may give them."""
    of_environment = [value for name, value in os.environ.items() if is_secret(name, value)]
    forms = set(_known)
    for secret in (_SCHEME.sub("", each.strip()) for each in (*secrets, *of_environment)):
        is_mixed = re.search(r"\d", secret) and not secret.isdecimal()
        if len(secret) >= (_SHORTEST_WITH_DIGITS if is_mixed else _SHORTEST):
            escaped = quote(secret, safe="", errors="replace"), json.dumps(secret)[1:-1], repr(secret)[1:-1]
            forms.update([secret, unquote(secret), *escaped])
    _known[:] = sorted(forms, key=len, reverse=True)


def known_secrets() -> list[str]:
    """For another process to remember."""
    return list(_known)


def masked(text: str) -> str:
    """Hides the known secrets in a text. One that a message has cut short is found by its first half."""
    for secret in _known:
        if (opening := secret[: max(_SHORTEST_PART, len(secret) // 2)]) in text:
            first, *others = text.split(opening)
            rest = secret[len(opening) :]
            ends = (each[len(os.path.commonprefix([each, rest])) :] for each in others)  # noqa: RUF071
            text = HIDDEN.join([first, *ends])
    return text


def masked_values(value: Any) -> Any:
    """Masks every text in nested lists and dicts."""
    if isinstance(value, dict):
        return {masked_values(key): masked_values(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [masked_values(each) for each in value]
    return masked(value) if isinstance(value, str) else value


class _MaskedStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(masked(text) if isinstance(text, str) else text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def masked_console() -> Iterator[None]:
    """Covers what users' code and libraries print, and the traceback of an error that ends the program."""
    out, err = (cast(TextIO, _MaskedStream(each)) for each in (sys.stdout, sys.stderr))
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield
    except Exception:
        if not isinstance(sys.excepthook, partial):
            sys.excepthook = partial(_report_masked, sys.excepthook)
        raise


def _report_masked(hook: Callable[..., Any], *error: Any) -> None:
    with redirect_stderr(cast(TextIO, _MaskedStream(sys.stderr))):
        hook(*error)
