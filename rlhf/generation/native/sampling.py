"""Picks each sample's next token from its logits, for a whole batch at once."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from rlhf.device import to_device
from rlhf.errors import RunError
from rlhf.generation.interface import Sampling
from rlhf.generation.sample import Sample
from rlhf.models.attention.decoder import States
from rlhf.models.head import LanguageHead

Drawn = tuple[Sample, list[int], list[float]]  # a sample, its next tokens and their log-probabilities
_RUN = 128
_ALMOST_ONE = 1 - 1e-15
_ALL_TOKENS = 2**30


@dataclass(frozen=True)
class SamplingSteps:
    """The optional steps of sampling that some row of a batch needs."""

    scales: bool
    takes_greedy: bool
    candidates: int  # the likeliest tokens that truncation has to rank, or 0 if no row is truncated

    @classmethod
    def of(cls, settings: list[Sampling]) -> "SamplingSteps":
        """Finds which steps of sampling any of these settings needs."""
        sampled = [each for each in settings if each.temperature > 0]
        truncates = any(each.top_k is not None or each.top_p < 1 for each in sampled)
        return cls(
            any(each.temperature not in (0, 1) for each in settings),
            any(each.temperature == 0 for each in settings),
            max(each.top_k or _ALL_TOKENS for each in sampled) if truncates else 0,
        )


def settings_table(settings: list[Sampling]) -> NDArray[np.float32]:
    """[rows, 4]: what the logits are divided by, whether the row is greedy, top_k and top_p."""
    rows = [(s.temperature or 1, s.temperature == 0, s.top_k or _ALL_TOKENS, s.top_p) for s in settings]
    table = np.array(rows, np.float32)
    table[table[:, 3] == 1, 3] = np.inf  # or rounding would drop a row's least likely tokens
    return table


def sample_tokens(
    logits: Tensor, table: Tensor, draws: Tensor, steps: SamplingSteps, rows: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each sample's token and its log-probability, which is NaN if the logits are not finite.

    logits: [rows, vocabulary]; table: from `settings_table`; draws: [samples], fp64 from [0, 1).
    `rows` gives each sample's row, unless each has its own. The host never waits, so a graph can hold this.
    """
    temperature, is_greedy, top_k, top_p = table[:, :, None].unbind(1)
    probabilities = (logits / temperature if steps.scales else logits).softmax(-1)
    odds = _truncate(probabilities, top_k, top_p, steps.candidates) if steps.candidates else probabilities
    rows = torch.arange(len(logits), device=logits.device) if rows is None else rows
    # Inverting the cumulative sum is many times faster than torch.multinomial, and takes our own draw.
    # It is done twice, for a run of tokens and then within it, so that no long sum is made.
    spare = -odds.shape[1] % _RUN
    runs = (pad(odds, (0, spare)) if spare else odds).view(len(odds), -1, _RUN)
    totals = runs.sum(-1)[rows]
    run, edges, point = _invert(totals, draws[:, None])
    run = run.clamp_(max=runs.shape[1] - 1)
    remainder = 1 - (edges.gather(1, run) - point) / totals.gather(1, run)
    tokens = _invert(runs[rows, run[:, 0]], remainder)[0].add_(run, alpha=_RUN)[:, 0]
    if steps.takes_greedy:
        tokens = torch.where(is_greedy[rows, 0] > 0, logits.argmax(-1)[rows], tokens)
    tokens = tokens.clamp_(max=logits.shape[1] - 1)
    return tokens, probabilities[rows, tokens].log()


def pick_tokens(
    logits: Tensor, settings: list[Sampling], rows: list[int], draws: list[float]
) -> tuple[list[int], list[float]]:
    """`sample_tokens` for the host, with one setting for each row of the logits."""
    table, points, chosen = (to_device(e, logits.device) for e in (settings_table(settings), draws, rows))
    tokens, logprobs = sample_tokens(logits, table, points, SamplingSteps.of(settings), chosen)
    return tokens.tolist(), checked(logprobs.tolist())


def draw_next_tokens(head: LanguageHead, samples: list[Sample], states: States) -> list[Drawn]:
    """One token for each sample. Those that are still alike share a distribution, and differ in draws."""
    if not samples:
        return []
    alike: dict[tuple[int, Sampling], int] = {}
    choices = [
        alike.setdefault((row, sample.sampling), len(alike))
        for row, sample in zip(states.rows.tolist(), samples, strict=True)
    ]
    logits = head.logits(states.select(np.array([row for row, _ in alike])))
    draws = [sample.random.random() for sample in samples]
    picked = pick_tokens(logits, [sampling for _, sampling in alike], choices, draws)
    return [(sample, [token], [logprob]) for sample, token, logprob in zip(samples, *picked, strict=True)]


def checked(logprobs: list[float]) -> list[float]:
    """Returns the log-probabilities, or ends the run if any is not finite."""
    if not math.isfinite(sum(logprobs)):
        raise RunError("The model's logits are not finite. Lower train.learning_rate, or use float32.")
    return logprobs


def _invert(odds: Tensor, draws: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The entry of each row that its draw falls in, the entries' upper edges, and the draw on that scale."""
    edges = odds.cumsum(-1, dtype=torch.float64)
    point = draws.clamp(0, _ALMOST_ONE) * edges[:, -1:]
    return torch.searchsorted(edges, point, right=True), edges, point


def _truncate(probabilities: Tensor, top_k: Tensor, top_p: Tensor, candidates: int) -> Tensor:
    """Keeps each row's top k tokens, then the fewest of those that hold top_p of their mass."""
    ranks_all = candidates >= probabilities.shape[1]
    kept, tokens = probabilities.sort(descending=True) if ranks_all else probabilities.topk(candidates)
    kept.masked_fill_(torch.arange(kept.shape[1], device=kept.device) >= top_k, 0)
    mass = kept.cumsum(-1)
    kept.masked_fill_(mass - kept >= top_p * mass[:, -1:], 0)
    return torch.zeros_like(probabilities).scatter_(1, tokens, kept)
