"""Finds the keys and passwords in a recipe, however they are written there."""

import copy
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rlhf.masking import HIDDEN, is_secret, looks_random, may_be_secret
from rlhf.recipe.variables import REFERENCE, variables_in

_FREE_FORM = {"options", "args", "vllm", "url"}  # the keys under which a credential can stand
_USER_AND_PASSWORD = re.compile(r"://([^/\s]+)@")
_NAMED = re.compile(
    r"""(?<![\w-])([\w-]++)["']?\s*+[=:]\s*+["']?(?=((?:Bearer |Basic )?[^\s&"',;}]{1,2000}))"""
)
_ISSUED = re.compile(r"(?<![\w-])(?:sk-|hf_|ghp_|gsk_|xai-|AIza)[\w-]{12,}")  # by well-known services


@dataclass(frozen=True)
class Place:
    """Where one value stands in a recipe."""

    holder: Any
    path: tuple[Any, ...]

    def __str__(self) -> str:
        return ".".join(map(str, self.path))

    @property
    def value(self) -> Any:
        return self.holder[self.path[-1]]

    def put(self, value: Any) -> None:
        self.holder[self.path[-1]] = value

    @property
    def name(self) -> str:
        """Its key. In a list, the flag before it, or else the list's key."""
        if isinstance(self.holder, list) and (index := self.path[-1]):
            before = self.holder[index - 1]
            if isinstance(before, str) and re.fullmatch(r"--?[\w-]+", before):
                return before.lstrip("-")
        return next((each for each in reversed(self.path) if isinstance(each, str)), "")

    @property
    def is_free_form(self) -> bool:
        return not _FREE_FORM.isdisjoint(self.path)


def places(holder: Any, path: tuple[Any, ...] = ()) -> Iterator[Place]:
    """Every value that is neither a list nor a mapping."""
    for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
        if isinstance(value, dict | list):
            yield from places(value, (*path, key))
        else:
            yield Place(holder, (*path, key))


def secrets_in(values: dict[str, Any]) -> Iterator[str]:
    """Those that are written out, and the values of the variables that stand for one."""
    for place in places(values):
        yield from (each for each in _written_at(place) if "${" not in each)
        if place.name == "api_key_env":
            yield os.environ.get(str(place.value), "")
        for name in variables_in(str(place.value)):
            value = os.environ.get(name, "")
            if place.is_free_form and (looks_random(value) or is_secret(place.name, value)):
                yield value


def without_secrets(values: dict[str, Any], if_in_doubt: bool = False) -> dict[str, Any]:
    """A copy in which they are hidden. Two recipes that differ only in their secrets give equal copies.

    `if_in_doubt` also hides an ordinary word under a name such as `judge_key`.
    """
    values = copy.deepcopy(values)
    for place in places(values):
        if isinstance(place.value, str):
            is_doubtful = if_in_doubt and place.is_free_form and may_be_secret(place.name)
            text = _USER_AND_PASSWORD.sub(f"://{HIDDEN}@", REFERENCE.sub(HIDDEN, place.value))
            place.put(HIDDEN if is_doubtful else text)
        for secret in sorted(filter(None, _written_at(place)), key=len, reverse=True):
            place.put(str(place.value).replace(secret, HIDDEN))
    return values


def _written_at(place: Place) -> Iterator[str]:
    text = str(place.value)
    if place.is_free_form and type(place.value) in (str, int) and is_secret(place.name, text):
        if isinstance(place.value, str) or is_secret(place.name, ""):  # `key: 3` is no credential
            yield text
    elif place.is_free_form or re.match(r"\w+://", text):
        for both in _USER_AND_PASSWORD.findall(text):
            yield from (both, both.partition(":")[2])
        yield from (value for name, value in _NAMED.findall(text) if is_secret(name.lstrip("-"), value))
        yield from _ISSUED.findall(text)
