"""CURE (arXiv 2508.11016): more replies that leave a sampled one where the policy was uncertain.

What a branch keeps of its parent is context. The engine still has it cached, and the tree computes it once.
"""

import numpy as np
from numpy.random import Generator

from rlhf.algorithms.methods.base import Branch, Method
from rlhf.algorithms.methods.excerpts import line_ends
from rlhf.concurrency import all_of
from rlhf.episode import Episode, Floats
from rlhf.recipe.requirements import POLICY

_SHORTEST_WORD = 2


def uncertain_places(entropies: Floats, texts: list[str], count: int) -> list[int]:
    """The most uncertain words after the first token. With none, a branch starts afresh."""
    places = [n for n, text in enumerate(texts) if n > 0 and len(text.strip()) >= _SHORTEST_WORD]
    return sorted(places, key=lambda place: -entropies[place])[:count] or [0]


class Branching(Method):
    """Adds replies that begin as a sampled one did, as in CURE."""

    name = "branch"
    needs_whole_batch = True

    async def before_scoring(
        self, episodes: list[Episode], branch: Branch, random: Generator
    ) -> list[Episode]:
        settings, text_of = self.context.settings.branch, self.context.text_of
        assert settings is not None
        if settings.at == "lines":
            places = [sorted({*line_ends(e.action_ids, text_of)} - {e.action_count}) for e in episodes]
        else:
            rows = zip(episodes, await self.context.read(POLICY, episodes, "entropies"), strict=True)
            best = [
                uncertain_places(row, list(map(text_of, e.action_ids.tolist())), settings.candidates)
                for e, row in rows
            ]
            places = [[int(random.choice(np.array(each)))] for each in best]
        points = [(episode, place) for episode, own in zip(episodes, places, strict=True) for place in own]
        return episodes + await all_of(branch(*each) for each in points for _ in range(settings.count))
