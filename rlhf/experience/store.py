"""The experience store: records that are written, retrieved by similarity, updated and pruned."""

import io
import json
import zlib
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlhf.episode import Floats
from rlhf.experience.embedder import Embedder

Key = tuple[str, ...]  # the similarity of two keys is the mean over their parts
_DECIMALS = 5  # equal keys must tie, however their products were rounded


@dataclass(eq=False)
class Record:
    """One thing that was learnt: when it applies, what it says, and what it has been worth."""

    id: int
    key: Key
    text: str
    value: float = 0.0
    count: int = 0
    fields: dict[str, Any] = field(default_factory=dict)  # a preset's own, as JSON

    def update(self, target: float) -> None:
        """Makes `value` the mean of all its targets."""
        self.count += 1
        self.value += (target - self.value) / self.count


class ExperienceStore:
    """Holds records, oldest first, and the vectors of their keys. All keys have the same number of parts."""

    def __init__(self, embedder: Embedder, is_random: bool = False) -> None:
        """With `is_random`, retrieval ignores similarity."""
        self.embedder = embedder
        self.records: list[Record] = []
        self._is_random = is_random
        self._vectors: Floats = np.empty((0, 0), np.float32)  # a row for each record, and room to grow
        self._written = 0  # the records so far, pruned ones included, and so the newest id

    @property
    def vectors(self) -> Floats:
        return self._vectors[: len(self.records)]

    def write(self, key: Key, text: str, **fields: Any) -> Record:
        """Adds a record that has no value yet."""
        vector = self._vector(key)
        size = len(self.records)
        if size == len(self._vectors):
            self._vectors = np.resize(self._vectors, (max(2 * size, 64), len(vector)))
        self._vectors[size] = vector
        self._written += 1
        self.records.append(Record(self._written, key, text, fields=fields))
        return self.records[-1]

    def similarities(self, key: Key) -> Floats:
        """The cosine with each record's key."""
        if not self.records:
            return np.empty(0, np.float32)
        # A matmul would run on BLAS's threads, which then spin and slow down the embedder's.
        return np.einsum("ij,j->i", self.vectors, self._vector(key)).round(_DECIMALS)

    def retrieve(self, key: Key, count: int, by_value: bool = False) -> list[Record]:
        """The most similar first, and of equals the older, or with `by_value` the more valuable."""
        if self._is_random:
            seed = zlib.crc32(ascii(key).encode())
            return self.best(np.random.default_rng([seed, self._written]).random(len(self.records)), count)
        return self.best(self.similarities(key), count, by_value)

    def best(self, scores: np.ndarray, count: int, by_value: bool = False) -> list[Record]:
        """The records with the highest scores, without sorting them all."""
        bar = np.partition(scores, -count)[-count] if count < len(scores) else -np.inf
        places = np.flatnonzero(scores >= bar).tolist()
        places.sort(key=lambda each: (-scores[each], -self.records[each].value * by_value))
        return [self.records[each] for each in places[:count]]

    def with_ids(self, ids: set[int]) -> dict[int, Record]:
        """Those of these records that have not been pruned."""
        places = (bisect_left(self.records, number, key=lambda each: each.id) for number in ids)
        found = (self.records[place] for place in places if place < len(self.records))
        return {each.id: each for each in found if each.id in ids}

    def prune(self, is_dropped: Callable[[Record], bool]) -> None:
        """Removes the records for which `is_dropped` is true."""
        kept = [place for place, each in enumerate(self.records) if not is_dropped(each)]
        if len(kept) < len(self.records):
            self._vectors = self._vectors[kept]
            self.records = [self.records[each] for each in kept]

    def files(self) -> dict[str, bytes]:
        """All that it holds, as JSON and one NumPy array."""
        np.save(array := io.BytesIO(), self.vectors, allow_pickle=False)
        contents = {
            "embedder": self.embedder.path,
            "written": self._written,
            "records": list(map(vars, self.records)),
        }
        return {"records.json": json.dumps(contents).encode(), "vectors.npy": array.getvalue()}

    def restore(self, files: dict[str, bytes]) -> None:
        """Takes back what `files` gave. Keys that another embedder has embedded are embedded again."""
        contents = json.loads(files["records.json"])
        self.records = [Record(**each | {"key": tuple(each["key"])}) for each in contents["records"]]
        self._vectors = np.load(io.BytesIO(files["vectors.npy"]), allow_pickle=False)
        self._written = contents["written"]
        if len(self._vectors) != len(self.records):
            raise ValueError("the vectors are not those of the records")
        if self.records and contents["embedder"] != self.embedder.path:
            self._vectors = np.stack([self._vector(each.key) for each in self.records])

    def _vector(self, key: Key) -> Floats:
        return np.concatenate([self.embedder.embed(part) for part in key]) / np.float32(len(key) ** 0.5)
