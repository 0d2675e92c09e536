"""A-LoL (arXiv 2305.14718): an offline policy gradient on the replies that beat the reference's value."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from rlhf.algorithms.kl import bounded_exp, reference_log_ratios
from rlhf.algorithms.methods.base import OfflineMethod
from rlhf.algorithms.methods.excerpts import as_episode, excerpt
from rlhf.algorithms.objective import Example, Forward, Loss, Objective
from rlhf.episode import Episode
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.recipe.requirements import CRITIC


def alol_loss(forward: Forward, settings: AlgorithmSettings) -> Loss:
    """The log-likelihood of a reply, weighed by its advantage and by a clipped importance weight."""
    episodes, gains = forward.by_episode, reference_log_ratios(forward).detach()
    by_unit = {"episode": episodes.sum(gains), "token": gains, "none": torch.zeros_like(gains)}
    log_ratios = by_unit[settings.importance_per]
    weights = bounded_exp(log_ratios).clamp(1 - settings.importance_clip, 1 + settings.importance_clip)
    factors = episodes.spread(weights) if settings.importance_per == "episode" else weights
    losses = -forward.per_action(lambda each: each.advantages) * factors * forward.outputs["logprobs"]
    return Loss(episodes.sum(losses), {"weight": weights})


class LeftoverLunch(OfflineMethod):
    """A-LoL: offline RL on the replies that a frozen critic finds better than expected."""

    selects = True
    if_none_selected = "No reply scores above the critic's value of its prompt. Check the critic and rewards."

    async def select(self, groups: list[list[Episode]]) -> list[list[Episode]]:
        episodes = [episode for (episode,) in groups]
        prompts = [as_episode(each, excerpt(each, 0, 1)) for each in episodes]
        values = np.concatenate(await self.context.read(CRITIC, prompts, "values"))
        leads = np.array([each.reward for each in episodes], np.float32) - values
        pairs = zip(episodes, leads, strict=True)
        return [[replace(e, advantages=np.full(e.action_count, lead))] for e, lead in pairs if lead > 0]

    def odds(self, groups: list[list[Episode]]) -> np.ndarray:
        return np.array([np.array(episode.advantages)[0] for (episode,) in groups], float)

    async def objectives(self, episodes: list[Episode]) -> tuple[list[Objective], list[Objective]]:
        loss = partial(alol_loss, settings=self.context.settings)
        weights: dict[Example, float] = {(each,): 1 / len(episodes) for each in episodes}
        return [Objective("alol", frozenset({"logprobs"}), loss, weights)], []
