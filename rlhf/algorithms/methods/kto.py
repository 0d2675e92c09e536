"""KTO (arXiv 2402.01306): good replies should gain on the reference and bad ones lose. It needs no pairs."""

from functools import partial

import numpy as np

from rlhf.algorithms.methods.base import OfflineMethod
from rlhf.algorithms.objective import Example, Forward, Loss, Objective, Replies
from rlhf.device import to_device
from rlhf.episode import Episode, Reply, by_group
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.recipe.requirements import POLICY, REFERENCE


def kto(forward: Forward, settings: AlgorithmSettings, kl: float) -> Loss:
    """KTO's loss. A reply's log-ratio is measured from `kl`, which is that of unrelated replies."""
    replies = Replies.of(forward)
    is_good = np.array([each.side == "chosen" for each in forward.episodes])
    weights = forward.constant(
        np.where(is_good, settings.kto.desirable_weight, settings.kto.undesirable_weight)
    )
    gains = forward.constant(np.where(is_good, 1, -1)) * settings.beta * (replies.log_ratios - kl)
    statistics = {"kl": forward.constant([kl])}
    for side, own in (("chosen", is_good), ("rejected", ~is_good)):
        if own.any():
            places = to_device(np.flatnonzero(own), gains.device)
            statistics[f"{side}_reward"] = settings.beta * replies.log_ratios[places]
            statistics[f"{side}_logprob"] = replies.logprobs[places]
    return Loss(weights * (-gains).sigmoid(), statistics)


class Kto(OfflineMethod):
    """KTO. Its KL is estimated before the batch is split, on each prompt with the previous row's reply."""

    async def objectives(self, episodes: list[Episode]) -> tuple[list[Objective], list[Objective]]:
        rows, limit = by_group(episodes), self.context.context_length
        pairs = [pair for n, row in enumerate(rows) for pair in zip(row, rows[n - 1], strict=True)]
        crossed = [_crossed(own, other, limit) for own, other in pairs]
        kl = 0.0
        if len(rows) > 1:
            sums = [
                np.concatenate(await self.context.read(role, crossed, "logprobs"))
                for role in (POLICY, REFERENCE)
            ]
            kl = max(float((sums[0] - sums[1]).sum(dtype=np.float64)) / len(crossed), 0.0)
        weights: dict[Example, float] = {(each,): 1 / len(episodes) for each in episodes}
        loss = partial(kto, settings=self.context.settings, kl=kl)
        return [Objective("kto", frozenset({"logprobs"}), loss, weights)], []


def _crossed(own: Episode, other: Episode, limit: int | None) -> Episode:
    """One episode's prompt with the other's first reply, as far as the model's context allows."""
    prompt = own.sequences[0].before(int(own.sequences[0].action_mask.argmax()))
    ids = other.action_ids[: other.turn_ends[0]][: limit and limit - len(prompt.token_ids)]
    crossed = Episode(own.task, own.group, own.sample)
    crossed.add_turn(
        prompt.token_ids, Reply(ids, np.zeros(len(ids), np.float32), ids * 0, "stop"), prompt.media
    )
    return crossed
