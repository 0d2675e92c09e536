"""Encodes records by column, for Ray and for checkpoints. It is derived from their definitions.

All the values of one array field become one long array, since pickling thousands of episodes array by array
would take most of the controller's time. Each image or other medium is held once, however many show it.
"""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate, islice
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np

from rlhf.episode import Media

Record = TypeVar("Record")


@dataclass
class Encoded:
    """Records as columns. Both parts are keyed by a field's path, such as `sequences.token_ids`."""

    count: int
    columns: dict[str, Any] = field(default_factory=dict)  # plain values, and the lengths of the others
    arrays: dict[str, np.ndarray] = field(default_factory=dict)


def encode(kind: type[Record], records: list[Record], omit: Collection[str] = ()) -> Encoded:
    """Encodes every field but those whose path is in `omit`."""
    encoded = Encoded(len(records))
    _encode_records(kind, records, "", omit, encoded)
    return encoded


def decode(kind: type[Record], encoded: Encoded) -> list[Record]:
    """Rebuilds the records. A field that was omitted, or added since, has its default, or else None."""
    return _decode_records(kind, encoded.count, "", encoded)


def _encode_records(kind: Any, records: list[Any], prefix: str, omit: Collection[str], into: Encoded) -> None:
    for name, (form, inner) in _forms(kind).items():
        if (path := prefix + name) in omit:
            continue
        values = [getattr(each, name) for each in records]
        if form == "array":
            values = _join(values, path, into)
        elif form == "named arrays":
            names = sorted({key for each in values for key in each})
            into.columns[path] = {n: _join([e.get(n) for e in values], f"{path}.{n}", into) for n in names}
            continue
        elif form == "records":
            _encode_records(inner, [one for each in values for one in each], f"{path}.", omit, into)
            values = list(map(len, values))
        elif form == "media":
            into.arrays |= {f"media.{each.hash}": np.frombuffer(each.data, np.uint8) for each in values}
            values = [each.hash for each in values]
        elif form == "numbered":  # JSON would turn the keys into text
            values = [list(each.items()) for each in values]
        into.columns[path] = values


def _decode_records(kind: Any, count: int, prefix: str, encoded: Encoded) -> list[Any]:
    columns: dict[str, list[Any]] = {}
    for name, (form, inner) in _forms(kind).items():
        if (values := encoded.columns.get(path := prefix + name)) is None:
            continue
        if form == "array":
            values = _split(values, path, encoded)
        elif form == "named arrays":
            named = {key: _split(lengths, f"{path}.{key}", encoded) for key, lengths in values.items()}
            values = [{k: rows[n] for k, rows in named.items() if rows[n] is not None} for n in range(count)]
        elif form == "records":
            flat = iter(_decode_records(inner, sum(values), f"{path}.", encoded))
            values = [list(islice(flat, length)) for length in values]
        elif form == "media":
            distinct = {each: Media(encoded.arrays[f"media.{each}"].tobytes()) for each in set(values)}
            values = [distinct[each] for each in values]
        elif form == "numbered":
            values = list(map(dict, values))
        columns[name] = values
    required = [e.name for e in dataclasses.fields(kind) if e.default is e.default_factory]  # neither is set
    absent = dict.fromkeys(name for name in required if name not in columns)
    return [kind(**absent, **{name: values[n] for name, values in columns.items()}) for n in range(count)]


@cache
def _forms(kind: Any) -> dict[str, tuple[str, Any]]:
    """For each field, how it is encoded, and the type of its items."""
    return {name: _form_of(hint) for name, hint in get_type_hints(kind).items()}


def _form_of(hint: Any) -> tuple[str, Any]:
    origin, inner = get_origin(hint), [each for each in get_args(hint) if each is not NoneType]
    if origin in (Union, UnionType) and len(inner) == 1:
        return ("array" if _form_of(inner[0])[0] == "array" else "plain"), None
    if hint is Media:
        return "media", None
    if np.ndarray in (hint, origin):
        return "array", None
    if origin is list and dataclasses.is_dataclass(inner[0]):
        return "records", inner[0]
    if origin is dict and _form_of(inner[1])[0] == "array":
        return "named arrays", None
    return ("numbered" if origin is dict and inner[0] is int else "plain"), None


def _join(rows: list[np.ndarray | None], path: str, into: Encoded) -> list[int | None]:
    if present := [row for row in rows if row is not None]:
        into.arrays[path] = np.concatenate(present)
    return [None if row is None else len(row) for row in rows]


def _split(lengths: list[int | None], path: str, encoded: Encoded) -> list[np.ndarray | None]:
    ends = accumulate(length or 0 for length in lengths)
    spans = zip(lengths, ends, strict=True)
    return [None if n is None else encoded.arrays[path][end - n : end] for n, end in spans]
