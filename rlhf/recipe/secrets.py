"""Finds the keys and passwords in a recipe, however they are written there."""

import copy
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rlhf.masking import HIDDEN, is_secret, looks_random, may_be_secret
from rlhf.recipe.variables import REFERENCE, variables_in

_FREE_FORM = {"options", "args", "env", "vllm", "url"}  # the keys under which a credential can stand
_USER_AND_PASSWORD = re.compile(r"://([^/\s]+)@")
_NAMED = re.compile(  # name=value, name: value and --name value
    r"""(?<![\w-])(-++[\w-]++(?= )|[\w-]++(?=["']?\s*+[=:]))["']?\s*+[=:]?\s*+["']?"""
    r"""(?=((?:Bearer |Basic |Token )?[^\s&"',;}]{1,2000}))"""
)
_LOGIN = re.compile(r"(?:\bBearer |(?<!\S)(?:-u|--user) [^\s:]++:)([^\s\"']+)")  # the second is curl's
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
        """Replaces the value in the recipe."""
        self.holder[self.path[-1]] = value

    @property
    def names(self) -> list[str]:
        """The free-form keys above it, and in a list the flag or the header's name before it."""
        start = next((n for n, key in enumerate(self.path) if key in _FREE_FORM), len(self.path))
        names = [key for key in self.path[start:] if isinstance(key, str)]
        before = self.holder[self.path[-1] - 1] if isinstance(self.holder, list) and self.path[-1] else None
        is_name = names and isinstance(before, str) and re.fullmatch(r"-[\w-]+|[A-Z][A-Za-z-]+", before)
        return [*names, str(before)] if is_name else names

    def is_secret(self, value: str) -> bool:
        """Only its own name makes a secret of ordinary words, since a section may hold other settings too."""
        own, above = self.names[-1:], self.names[:-1] if looks_random(value) else []
        return any(is_secret(name, value) for name in own + above)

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
        if place.path[-1] == "api_key_env":
            yield os.environ.get(str(place.value), "")
        for name in variables_in(str(place.value)):
            value = os.environ.get(name, "")
            if place.is_free_form and (looks_random(value) or place.is_secret(value)):
                yield value
            if place.is_free_form and value.startswith(("[", "{")):
                yield from filter(looks_random, re.split(r"""[\s"',\[\]{}]+""", value))


def without_secrets(values: dict[str, Any], if_in_doubt: bool = False) -> dict[str, Any]:
    """A copy in which they are hidden. Two recipes that differ only in their secrets give equal copies.

    `if_in_doubt` also hides an ordinary word under a name such as `judge_key`.
    """
    values = copy.deepcopy(values)
    for place in places(values):
        if isinstance(place.value, str):
            is_doubtful = if_in_doubt and any(map(may_be_secret, place.names[-1:]))
            text = _USER_AND_PASSWORD.sub(f"://{HIDDEN}@", REFERENCE.sub(HIDDEN, place.value))
            place.put(HIDDEN if is_doubtful else text)
        for secret in sorted(filter(None, _written_at(place)), key=len, reverse=True):
            place.put(str(place.value).replace(secret, HIDDEN))
    return values


def _written_at(place: Place) -> Iterator[str]:
    text = str(place.value)
    is_text = isinstance(place.value, str)
    if (is_text or type(place.value) is int) and place.is_secret(text if is_text else ""):  # not `key: 3`
        yield text
    elif place.is_free_form or re.match(r"\w+://", text):
        for both in _USER_AND_PASSWORD.findall(text):
            yield from (both, both.partition(":")[2])
        yield from (value for name, value in _NAMED.findall(text) if is_secret(name.lstrip("-"), value))
        yield from (*_ISSUED.findall(text), *filter(looks_random, _LOGIN.findall(text)))
