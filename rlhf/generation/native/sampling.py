"""Picks each sample's next token from its logits."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlhf.errors import RunError
from rlhf.generation.interface import Sampling

_RUN = 128
_ALMOST_ONE = 1 - 1e-15


def pick_tokens(
    logits: Tensor, settings: list[Sampling], rows: list[int], draws: list[float]
) -> tuple[list[int], list[float]]:
    """logits: [rows, vocabulary], with one setting a row. Each sample has a row and a draw from [0, 1).

    Returns each sample's token and its log-probability.
    """
    if any(sampling.temperature not in (0, 1) for sampling in settings):
        logits = logits / logits.new_tensor([[sampling.temperature or 1.0] for sampling in settings])
    odds = probabilities = logits.softmax(-1)
    for row, sampling in enumerate(settings):
        if sampling.temperature == 0 or sampling.top_k is not None or sampling.top_p < 1:
            odds = odds.clone() if odds is probabilities else odds
            odds[row] = _truncate(odds[row], sampling)
    # Inverting the cumulative sum is many times faster than torch.multinomial, and takes our own draw.
    # It is done twice, for a run of tokens and then within it, so that no long sum is made.
    spare = -odds.shape[1] % _RUN
    runs = (pad(odds, (0, spare)) if spare else odds).view(len(odds), -1, _RUN)
    chosen, totals = torch.tensor(rows, device=odds.device), runs.sum(-1)
    if not totals.isfinite().all():
        raise RunError("The model's logits are not finite. Lower train.learning_rate, or use float32.")
    run, remainders = _invert(totals[chosen], odds.new_tensor(draws, dtype=torch.float64))
    tokens = run * _RUN + _invert(runs[chosen, run], remainders)[0]
    return tokens.tolist(), probabilities[chosen, tokens].log().tolist()


def _invert(odds: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """The entry of each row that its draw falls in, and how far in: with odds 1 3, 0.5 is a third into 3."""
    edges = pad(odds.double().cumsum(-1), (1, 0))
    points = draws.clamp(max=_ALMOST_ONE)[:, None] * edges[:, -1:]
    after = torch.searchsorted(edges, points, right=True)
    low, high = edges.gather(1, after - 1), edges.gather(1, after)
    return after[:, 0] - 1, ((points - low) / (high - low))[:, 0]


def _truncate(probabilities: Tensor, sampling: Sampling) -> Tensor:
    """Keeps the top k tokens, then the fewest of those that hold top_p of their mass."""
    count = 1 if sampling.temperature == 0 else min(sampling.top_k or len(probabilities), len(probabilities))
    kept, tokens = probabilities.topk(count)
    if sampling.top_p < 1:
        kept = kept * (kept.cumsum(0) - kept < sampling.top_p * kept.sum())
    return torch.zeros_like(probabilities).scatter_(0, tokens, kept)
