"""The marks around a reply's reasoning."""

import re
from dataclasses import dataclass

_THINK = "</think>"


@dataclass(frozen=True)
class Thought:
    """How reasoning opens and closes. Models whose template does not show it use these tags."""

    opener: str = "<think>"
    closer: str = _THINK

    @property
    def is_tags(self) -> bool:
        """Whether the marks are a pair of tags, which may be plain text, and not a channel's header."""
        return self.closer.replace("/", "", 1) == self.opener

    def left_open(self, prompt: str) -> str:
        """The end of a prompt that has begun the reasoning, or nothing."""
        found = re.search(rf"{re.escape(self.opener)}\s*\Z", prompt[-200:])
        return found[0] if found else ""

    def opening_of(self, text: str, is_open: bool | None = None) -> str:
        """The reasoning that a reply begins with, marks included. Without its closer, that is all of it.

        `is_open` says whether the prompt has begun it. If that is None, a closer on its own shows so.
        """
        before, closer, _ = text.partition(self.closer)
        only_closes = is_open is None and closer == _THINK and self.opener not in before
        return before + closer if is_open or only_closes or before.lstrip().startswith(self.opener) else ""

    def inside(self, opening: str) -> str:
        """The reasoning without its marks."""
        return self.without_opener(opening).removesuffix(self.closer).strip("\n")

    def without_opener(self, text: str) -> str:
        """The text as it follows a prompt that has begun the reasoning."""
        return re.sub(rf"\A\s*{re.escape(self.opener)}\n?", "", text)
