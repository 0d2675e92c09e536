"""Attention for one block of queries with its gradient, written out as matrix products.

On a CPU this takes half the time of torch's fused kernel while the scores fit the cache. The query heads
that share a key-value head are folded into its rows, so each key is read once.
"""

import torch
from torch import Tensor

_MOST_KEYS = 1024


def fits(key: Tensor) -> bool:
    return key.is_cpu and key.dtype == torch.float32 and len(key) <= _MOST_KEYS


def forward(scale: float, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    """query: [queries, heads, dim]; key, value: [keys, kv_heads, dim]; bias: [queries, keys]."""
    weights = _weights(scale, _fold(query, key), key, bias)
    return _unfold(torch.bmm(weights, value.transpose(0, 1)), len(query))


def backward(
    scale: float, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, output_grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the query, the key and the value."""
    folded, output_grad = _fold(query, key), _fold(output_grad, key)
    weights = _weights(scale, folded, key, bias)
    value_grad = torch.bmm(weights.mT, output_grad)
    scores_grad = torch.bmm(output_grad.mul(scale), value.permute(1, 2, 0)).mul_(weights)
    scores_grad.addcmul_(weights, scores_grad.sum(-1, keepdim=True), value=-1)
    query_grad, key_grad = torch.bmm(scores_grad, key.transpose(0, 1)), torch.bmm(scores_grad.mT, folded)
    return _unfold(query_grad, len(query)), key_grad.transpose(0, 1), value_grad.transpose(0, 1)


def _weights(scale: float, folded: Tensor, key: Tensor, bias: Tensor) -> Tensor:
    scores = torch.bmm(folded, key.permute(1, 2, 0))
    by_query = scores.view(len(scores), len(bias), -1, len(key))
    torch.add(bias[:, None], by_query, alpha=scale, out=by_query)
    return torch.softmax(scores, -1, out=scores)


def _fold(query: Tensor, key: Tensor) -> Tensor:
    """To [kv_heads, queries * heads / kv_heads, dim]."""
    return query.unflatten(1, (key.shape[1], -1)).transpose(0, 1).flatten(1, 2)


def _unfold(folded: Tensor, queries: int) -> Tensor:
    return folded.unflatten(1, (queries, -1)).transpose(0, 1).flatten(1, 2)
