"""Direct Advantage Policy Optimization (arXiv 2412.18279), which is unrelated to the preset `dapo`.

Each line's log-ratio is regressed on its advantage over the other lines that followed the same text.
"""

from collections import defaultdict
from functools import partial
from itertools import pairwise

import numpy as np

from rlhf.algorithms.kl import reference_log_ratios
from rlhf.algorithms.methods.base import OfflineMethod
from rlhf.algorithms.methods.excerpts import as_episode, excerpt, line_ends
from rlhf.algorithms.objective import Forward, Loss, Objective
from rlhf.episode import Episode, identities
from rlhf.recipe.requirements import CRITIC


def line_loss(forward: Forward, beta: float) -> Loss:
    """The squared error between a line's log-ratio and its advantage over `beta`."""
    advantages = forward.constant([np.array(each.advantages)[0] for each in forward.episodes])
    return Loss((advantages / beta - forward.by_episode.sum(reference_log_ratios(forward))).square() / 2)


class DirectAdvantage(OfflineMethod):
    """Offline RL on the advantage that a success model gives each line of a reply."""

    selects = True
    if_none_selected = (
        "No text in the data is followed by several lines that differ in value by algorithm.min_spread. "
        "Make the data with `rlhf sample` and algorithm.branch.at=lines."
    )

    async def select(self, groups: list[list[Episode]]) -> list[list[Episode]]:
        episodes = [episode for (episode,) in groups]
        rivals = defaultdict[bytes, dict[Episode, float]](dict)  # by the text before them, with their values
        for episode, logits in zip(episodes, await self.context.read(CRITIC, episodes, "head"), strict=True):
            # Once the reply is over, its value is its score.
            values = np.array([*(1 + np.tanh(logits[:, 0] / 2)) / 2, episode.reward], float)
            ends = {0, *line_ends(episode.action_ids, self.context.text_of), *episode.turn_ends}
            for start, stop in pairwise(sorted(ends)):
                context, line = excerpt(episode, start, stop)
                rivals[identities(*context).tobytes()][as_episode(episode, (context, line))] = values[stop]
        min_spread = self.context.settings.min_spread
        kept = [each for each in rivals.values() if np.ptp([*each.values()]) >= min_spread]
        for lines in kept:
            mean = np.mean([*lines.values()])
            for candidate, value in lines.items():
                candidate.advantages = np.full(candidate.action_count, value - mean, np.float32)
        return [list(lines) for lines in kept]

    async def objectives(self, episodes: list[Episode]) -> tuple[list[Objective], list[Objective]]:
        loss = partial(line_loss, beta=self.context.settings.beta)
        return [
            Objective("lines", frozenset({"logprobs"}), loss, {(e,): 1 / len(episodes) for e in episodes})
        ], []
