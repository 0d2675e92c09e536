"""Picks each sample's next token from its logits."""

import torch
from torch import Tensor

from rlhf.errors import RunError
from rlhf.generation.interface import Sampling


def pick_tokens(
    logits: Tensor, settings: list[Sampling], rows: list[int], draws: list[float]
) -> tuple[list[int], list[float]]:
    """logits: [rows, vocabulary], with one setting a row. Each sample has a row and a draw from [0, 1).

    Returns each sample's token and its log-probability.
    """
    if any(sampling.temperature not in (0, 1) for sampling in settings):
        logits = logits / logits.new_tensor([[sampling.temperature or 1.0] for sampling in settings])
    logprobs = logits.log_softmax(-1)
    probabilities = logprobs.exp()
    for row, sampling in enumerate(settings):
        if sampling.temperature == 0 or sampling.top_k is not None or sampling.top_p < 1:
            probabilities[row] = _truncate(probabilities[row], sampling)
    # Inverting the cumulative sum is many times faster than torch.multinomial, and takes our own draw.
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    totals = cumulative[:, -1]
    if not totals.isfinite().all():
        raise RunError("The model's logits are not finite. Lower train.learning_rate, or use float32.")
    points = totals[rows] * totals.new_tensor(draws)
    tokens = torch.stack(
        [
            torch.searchsorted(cumulative[row], point, right=True)
            for row, point in zip(rows, points, strict=True)
        ]
    )
    return tokens.tolist(), logprobs[rows, tokens].tolist()


def _truncate(probabilities: Tensor, sampling: Sampling) -> Tensor:
    """Keeps the top k tokens, then the fewest of those that hold top_p of their mass."""
    count = 1 if sampling.temperature == 0 else min(sampling.top_k or len(probabilities), len(probabilities))
    kept, tokens = probabilities.topk(count)
    if sampling.top_p < 1:
        kept = kept * (kept.cumsum(0) - kept < sampling.top_p * kept.sum())
    return torch.zeros_like(probabilities).scatter_(0, tokens, kept)
