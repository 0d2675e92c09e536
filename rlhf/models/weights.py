"""The trained weights on their way from a learner to a generator. With LoRA that is only the adapter.

They travel in buckets, so that neither side holds a second copy of a whole model.
"""

import hashlib
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import safetensors.torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rlhf.errors import Unsound
from rlhf.models.shards import full_shape, gathered
from rlhf.models.transfer.packing import Manifest

_FINGERPRINT_VALUES = 1021
Form = Literal[
    "as_held",
    "as_saved",  # named and cut as in the model's files, which is how vLLM knows whole weights
    "rounded",  # to the model's dtype, in which vLLM keeps an adapter
    "in_place",  # the learner's own tensors, for a native engine in its process
]


@dataclass(frozen=True)
class Weights:
    """Bucket `index` of the `count` that make up one version."""

    version: int
    payload: NDArray[np.uint8]  # safetensors, as an array so that Ray shares it without pickling
    checksum: int
    index: int = 0
    count: int = 1
    shared: Mapping[str, Tensor] | None = None  # in place of a payload, within one process
    manifest: Manifest | None = None  # in place of a payload, where the bytes go directly

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], version: int, index: int = 0, count: int = 1) -> "Weights":
        """Packs tensors as one bucket."""
        payload = safetensors.torch.save({name: each.detach().contiguous() for name, each in tensors.items()})
        return cls(version, np.frombuffer(payload, dtype=np.uint8), zlib.crc32(payload), index, count)

    @classmethod
    def in_place(cls, tensors: Mapping[str, Tensor], version: int, index: int, count: int) -> "Weights":
        """The learner's own tensors, for a generator in its process to copy before the next update."""
        shared = {name: each.detach() for name, each in tensors.items()}
        return cls(version, np.empty(0, np.uint8), zlib.crc32(b""), index, count, shared)

    @classmethod
    def sent(cls, manifest: Manifest | None, version: int, index: int, count: int) -> "Weights":
        """One rank's word on a bucket that goes directly. A rank that sends nothing has no manifest."""
        return cls(version, np.empty(0, np.uint8), zlib.crc32(b""), index, count, manifest=manifest)

    @classmethod
    def merged(cls, by_rank: list["Weights"]) -> "Weights":
        """What the ranks say of one bucket, with the handles of all their devices."""
        manifests = [each.manifest for each in by_rank if each.manifest]
        handles = {device: handle for each in manifests for device, handle in each.handles.items()}
        return replace(by_rank[0], manifest=replace(manifests[0], handles=handles) if manifests else None)

    @property
    def is_last(self) -> bool:
        return self.index == self.count - 1

    def tensors(self) -> dict[str, Tensor]:
        """Unpacks the bucket."""
        return safetensors.torch.load(self.payload.tobytes()) if self.shared is None else dict(self.shared)


class Arrivals:
    """Sees to it that a generator gets each version's buckets undamaged, in order, and all of them."""

    def __init__(self) -> None:
        self._expected: tuple[int, int] | None = None
        self.complete: int | None = None  # the version that is held, unless one is on its way

    def admit(self, bucket: Weights) -> None:
        """Checks that a bucket is undamaged and in order."""
        if zlib.crc32(bucket.payload.data) != bucket.checksum:
            raise Unsound(f"The weights of version {bucket.version} were damaged on their way.")
        if bucket.index > 0 and (bucket.version, bucket.index) != self._expected:
            raise Unsound(f"A part of the weights of version {bucket.version} was lost.")
        self._expected = bucket.version, bucket.index + 1
        self.complete = bucket.version if bucket.is_last else None


def into_buckets(weights: Mapping[str, Tensor], max_bytes: int) -> list[list[str]]:
    """A weight that is larger than a bucket has one to itself."""
    buckets, room = list[list[str]](), 0
    for name, weight in weights.items():
        size = full_shape(weight).numel() * weight.element_size()
        if not buckets or size > room:
            buckets.append([])
            room = max_bytes
        buckets[-1].append(name)
        room -= size
    return buckets


def whole_copies(weights: Mapping[str, Tensor], keep: bool = True) -> dict[str, Tensor]:
    """In the host's memory. Every rank must call this, but only one needs to `keep` the result."""
    with gathered(weights.values()):
        return {name: each.detach().to("cpu", copy=True) for name, each in weights.items() if keep}


def fingerprint(weights: Iterable[nn.Parameter]) -> str:
    """Tells models apart by a few values of each weight, rounded so that the dtype does not matter."""
    digest = hashlib.blake2b(digest_size=16)
    for weight in weights:
        with gathered([weight]):
            values = weight.detach().flatten()[:: max(1, weight.numel() // _FINGERPRINT_VALUES)]
            digest.update(values.bfloat16().float().cpu().numpy().tobytes())
    return digest.hexdigest()
