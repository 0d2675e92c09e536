"""GeRe (arXiv 2508.04676): on the text mix, each final activation also keeps to the band that it began in.

The bands of a dimension are below, within and above a standard deviation from its mean. Where the texts
began is read from the reference at each update, so that no activations are stored.
"""

import numpy as np
from torch import Tensor

from rlhf.algorithms.methods.base import MethodContext
from rlhf.algorithms.methods.text_mix import TextMix
from rlhf.algorithms.objective import Forward, Loss, Objective
from rlhf.episode import Episode, Floats
from rlhf.recipe.requirements import POLICY, REFERENCE

_TEXTS_AT_ONCE = 32


def band_limits(start: Floats, low: Floats, high: Floats) -> Floats:
    """The floor and the ceiling of the band that each activation began in. `start` is [actions, width]."""
    is_below, is_above = start <= low, start >= high
    floor = np.where(is_below, -np.inf, np.where(is_above, high, low))
    ceiling = np.where(is_below, low, np.where(is_above, np.inf, high))
    return np.stack([floor, ceiling], dtype=np.float32)


def margin_loss(forward: Forward) -> Loss:
    """How far the final activations lie outside their bands."""
    hidden: Tensor = forward.outputs["hidden"]
    bands = [each.notes["band"] for each in forward.episodes]
    floor, ceiling = forward.constant(np.concatenate(bands, axis=1))
    excess = (hidden - ceiling).relu() + (floor - hidden).relu()
    return Loss(forward.by_episode.sum(excess.sum(1)), {"strayed_share": (excess > 0).float().mean(1)})


class Gere(TextMix):
    """GeRe: a text mix that also anchors hidden states to the reference's."""

    def __init__(self, context: MethodContext) -> None:
        super().__init__(context)
        assert context.settings.text_mix is not None
        self._settings = context.settings.text_mix
        self._thresholds: list[Floats] = []

    async def objectives_for(self, texts: list[Episode], weight: float) -> list[Objective]:
        self._thresholds = self._thresholds or await self._find_thresholds()
        starts, present = [await self.context.read(role, texts, "hidden") for role in (REFERENCE, POLICY)]
        strayed = 0  # counted first, so that no split of the batch changes the gradient
        for text, start, hidden in zip(texts, starts, present, strict=True):
            floor, ceiling = text.notes["band"] = band_limits(start, *self._thresholds)
            strayed += int(((hidden < floor) | (hidden > ceiling)).sum())
        factor = weight * self._settings.anchor_weight / strayed if strayed else 0.0
        anchor = Objective(
            "anchor", frozenset({"hidden"}), margin_loss, {(each,): factor for each in texts}, is_written=True
        )
        return [*await super().objectives_for(texts, weight), anchor]

    async def _find_thresholds(self) -> list[Floats]:
        texts, sums = self.context.texts[: self._settings.anchor_texts], []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            rows = await self.context.read(REFERENCE, texts[start : start + _TEXTS_AT_ONCE], "hidden")
            hidden = np.concatenate(rows, dtype=float)
            sums.append([hidden.sum(0), np.square(hidden).sum(0)])
        mean, square = np.sum(sums, axis=0) / sum(each.action_count for each in texts)
        spread = np.sqrt(np.maximum(square - mean**2, 0))
        return [(mean + side * spread).astype(np.float32) for side in (-1, 1)]
