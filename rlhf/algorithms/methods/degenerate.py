"""T1 (arXiv 2501.11651) gives a fixed reward to replies that are cut off, undecodable or repetitive."""

from collections import Counter

import numpy as np

from rlhf.algorithms.methods.base import Method
from rlhf.episode import Episode
from rlhf.recipe.methods import DegenerateSettings


def is_degenerate(episode: Episode, settings: DegenerateSettings) -> bool:
    """Whether a reply is cut off, undecodable or repetitive.

    Each turn is judged alone, since an agent's calls begin alike. Undecodable bytes have become U+FFFD.
    """
    own = [each for each in episode.messages if each["role"] == "assistant"][-len(episode.turn_ends) :]
    is_garbled = any("\ufffd" in (each.get("content") or "") for each in own)
    spans = Counter(
        (turn, ids[start : start + settings.span].tobytes())
        for turn, ids in enumerate(np.split(episode.action_ids, episode.turn_ends[:-1]))
        for start in range(len(ids) - settings.span + 1)
    )
    return episode.finish != "stop" or is_garbled or max(spans.values(), default=0) >= settings.repeats


class Degenerate(Method):
    """Replaces the rewards of degenerate replies. Their components stay as they were scored."""

    name = "degenerate"

    def after_scoring(self, episodes: list[Episode]) -> None:
        settings = self.context.settings.degenerate
        assert settings is not None
        for episode in {*episodes, *(each.baseline for each in episodes if each.baseline)}:
            if episode.reward is not None and episode.action_count and is_degenerate(episode, settings):
                episode.reward, episode.turn_rewards = settings.reward, {}
