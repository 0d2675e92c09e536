"""Makes text from data, models and users' code safe to put on a terminal."""

import re

# Control characters would move the cursor or recolour the screen; bidirectional marks reorder the line.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


def excerpt(text: str, length: int) -> str:
    """One line of at most about `length` characters, with the start and the end."""
    if len(text) > length:
        text = f"{text[: length // 2]} ... {text[-length // 2 :]}"
    return printable(text).replace("\n", "\\n")
