"""Clip and Delta (arXiv 2410.15115): rewards for a reply's lines that padding the reply cannot raise."""

import numpy as np

from rlhf.algorithms.methods.base import Method
from rlhf.algorithms.methods.excerpts import line_ends
from rlhf.algorithms.shaping import Scores
from rlhf.episode import Episode, by_group
from rlhf.recipe.methods import ProcessSettings


def line_rewards(scores: Scores, threshold: float, settings: ProcessSettings) -> Scores:
    """Each line's reward. Delta turns a b c d into a-b, b-c, c, 0, whose sum is a for any length."""
    if settings.clip:
        scores = np.minimum(scores - threshold, 0)
    if settings.delta and len(scores):
        scores = np.append(-np.diff(scores[:-1], append=0), 0)
    return settings.weight * scores


class ProcessRewards(Method):
    """Turns a reward's scores for the lines of a reply into rewards on their last tokens."""

    name = "process"

    def after_scoring(self, episodes: list[Episode]) -> None:
        settings = self.context.settings.process
        assert settings is not None
        for group in by_group(episodes):
            ends = {each: found for each in group if (found := self._scored_lines(each)) is not None}
            scores = [score for each in ends for score in each.line_scores or ()]
            threshold = float(np.mean(scores or 0)) if settings.threshold is None else settings.threshold
            for episode, places in ends.items():
                rewards = line_rewards(np.array(episode.line_scores, float), threshold, settings)
                episode.add_shaping([end - 1 for end in places], rewards)

    def _scored_lines(self, episode: Episode) -> list[int] | None:
        """The ends of the last turn's lines. An episode without a score for each is left unscored."""
        if episode.reward is None:
            return None
        start = [0, *episode.turn_ends][-2]
        ends = [start + end for end in line_ends(episode.action_ids[start:], self.context.text_of)]
        if episode.line_scores is not None and len(episode.line_scores) == len(ends):
            return ends
        given = "no" if episode.line_scores is None else len(episode.line_scores)
        episode.reward, episode.components = None, {}
        episode.error = f"its rewards returned {given} 'lines' for a reply of {len(ends)} that are not blank"
        return None
