"""Finds tokens that a frozen output layer cannot tell from others, as in base models that never saw them."""

import torch
from torch import Tensor

from rlhf.models.shards import gathered

_NEAR = 0.02  # of a typical row's length
_CHUNK_ROWS = 8192


@torch.no_grad()
def count_twins(weight: Tensor, vocabulary_size: int, token_ids: list[int]) -> list[int]:
    """For each token, how many others have practically its row, and so always get its probability."""
    with gathered([weight]):
        own, chunks = weight[token_ids].float(), weight[:vocabulary_size].split(_CHUNK_ROWS)
        reach = _NEAR * chunks[0].float().norm(dim=1).median()
        near = [(torch.cdist(own, chunk.float()) <= reach).sum(1) for chunk in chunks]
    return (torch.stack(near).sum(0) - 1).clamp(min=0).tolist()
