"""The trained weights on their way from a learner to a generator. With LoRA that is only the adapter."""

import hashlib
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import nn

from rlhf.errors import RunError

_FINGERPRINT_VALUES = 1021


@dataclass(frozen=True)
class Weights:
    version: int
    payload: NDArray[np.uint8]  # safetensors, as an array so that Ray shares it without pickling
    checksum: int

    @classmethod
    def of(cls, parameters: dict[str, nn.Parameter], version: int) -> "Weights":
        tensors = {name: parameter.detach().contiguous() for name, parameter in parameters.items()}
        payload = safetensors.torch.save(tensors)
        return cls(version, np.frombuffer(payload, dtype=np.uint8), zlib.crc32(payload))

    @torch.no_grad()
    def copy_into(self, parameters: dict[str, nn.Parameter]) -> None:
        payload = self.payload.tobytes()
        if zlib.crc32(payload) != self.checksum:
            raise RunError(
                f"The weights of version {self.version} were damaged on their way. Resume the run."
            )
        tensors = safetensors.torch.load(payload)
        if unmatched := sorted(tensors.keys() ^ parameters.keys()):
            raise RunError(f"Learner and generator train different weights, such as {unmatched[0]}.")
        for name, parameter in parameters.items():
            parameter.copy_(tensors[name])


def fingerprint(weights: Iterable[nn.Parameter]) -> str:
    """Tells models apart by a few values of each weight, rounded so that the dtype does not matter."""
    digest = hashlib.blake2b(digest_size=16)
    for weight in weights:
        values = weight.detach().flatten()[:: max(1, weight.numel() // _FINGERPRINT_VALUES)]
        digest.update(values.bfloat16().float().cpu().numpy().tobytes())
    return digest.hexdigest()
