"""On-policy distillation: the policy samples, and lowers its reverse KL to a teacher on those tokens."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from rlhf.algorithms.kl import bounded_exp
from rlhf.algorithms.methods.base import Method, Step, Updates
from rlhf.algorithms.minibatches import weigh
from rlhf.algorithms.objective import Forward, Loss, Objective
from rlhf.episode import Episode, Output
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.recipe.requirements import TEACHER

_MIN_REST = 1e-6  # of the probability outside the top tokens, below which fp32 holds only rounding


def sampled_kl(forward: Forward, settings: AlgorithmSettings) -> Loss:
    """The reverse KL as estimated from each sampled token, with the policy gradient of that KL."""
    logprobs = forward.outputs["logprobs"]
    kl = logprobs.detach() - forward.per_action(lambda each: each.teacher_logprobs)
    # The tokens of a later update, or of a stale batch, were sampled by an earlier policy.
    ratio = bounded_exp(logprobs.detach() - forward.per_action(lambda each: each.sampler_logprobs))
    losses = ratio.clamp(max=settings.correction_cap) * kl * (logprobs - logprobs.detach()).exp()
    return Loss(forward.by_episode.sum(losses), {"kl": kl})


def top_k_kl(forward: Forward) -> Loss:
    """The exact KL over the teacher's top tokens, with all the others as one more."""
    own = _with_rest(forward.outputs["listed_logprobs"])
    kl = (own.exp() * (own - _with_rest(forward.per_action(lambda each: each.teacher_logprobs)))).sum(1)
    return Loss(forward.by_episode.sum(kl), {"kl": kl})


def _with_rest(logprobs: Tensor) -> Tensor:
    rest = (1 - logprobs.exp().sum(1, keepdim=True)).clamp(min=_MIN_REST)
    return torch.cat([logprobs, rest.log()], dim=1)


class Distillation(Method):
    """Adds the KL to the teacher to each of the policy's updates."""

    name = "distill"

    async def after_advantages(self, batch: list[Episode], replayed: list[Episode], step: Step) -> None:
        assert step.settings.distill is not None
        has_top = step.settings.distill.top_k is not None
        rows = await self.context.read(TEACHER, batch, "top_tokens" if has_top else "logprobs")
        for episode, row in zip(batch, rows, strict=True):
            episode.teacher_logprobs = row[:, 1] if has_top else row
            episode.listed_tokens = row[:, 0].astype(np.int32) if has_top else None

    async def policy_updates(self, planned: Updates, step: Step) -> Updates:
        for objectives, episodes in zip(planned, step.minibatches, strict=False):
            objectives.append(distillation_objective(episodes, step.settings, self.context.max_length))
        return planned

    async def evaluate(self, episodes: list[Episode]) -> dict[str, float]:
        if not (played := [each for each in episodes if each.action_count]):
            return {}
        rows = await self.context.read(TEACHER, played, "logprobs")
        return {"teacher_logprob": float(np.concatenate(rows).mean())}


def distillation_objective(
    episodes: list[Episode], settings: AlgorithmSettings, max_length: int
) -> Objective:
    """The KL to the teacher on these episodes, aggregated in the same way as the policy's loss."""
    distill = settings.distill
    assert distill is not None
    shares = weigh(episodes, settings.aggregation, max_length, settings.truncated == "mask")
    reads: list[Output] = ["logprobs", "listed_logprobs"] if distill.top_k else ["logprobs"]
    loss = top_k_kl if distill.top_k else partial(sampled_kl, settings=settings)
    return Objective("distill", frozenset(reads), loss, {(e,): distill.weight * w for e, w in shares.items()})
