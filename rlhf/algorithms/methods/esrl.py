"""ESRL's dynamic sampling (arXiv 2308.02223): the replies that the policy is surest of are not scored."""

import math

import numpy as np
from numpy.random import Generator

from rlhf.algorithms.methods.base import Branch, Method
from rlhf.episode import Episode, Floats
from rlhf.recipe.requirements import POLICY


def confidence(top_probabilities: Floats) -> float:
    """How sure the policy was of a reply, from its largest probability at each token."""
    return float(np.mean(top_probabilities * np.exp(top_probabilities)))


class DropConfident(Method):
    """ESRL: leaves the replies that the policy is surest of unscored and untrained."""

    name = "drop_confident"
    needs_whole_batch = True

    async def before_scoring(
        self, episodes: list[Episode], branch: Branch, random: Generator
    ) -> list[Episode]:
        played = [each for each in episodes if each.action_count]
        probabilities = await self.context.read(POLICY, played, "top_probabilities")
        found = dict(zip(played, map(confidence, probabilities), strict=True))
        # Rounded, since 0.55 * 100 is a little over 55.
        count = min(math.ceil(round(self.context.settings.drop_confident * len(played), 9)), len(played) - 1)
        dropped = set(sorted(played, key=lambda each: -found[each])[:count])
        return [each for each in episodes if each not in dropped]
