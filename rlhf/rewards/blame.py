"""What a failure is worth. One that the reply caused never beats a scored reply; ours are left out.

A failure is ours if it is known to be: a connection, a server, the sandbox, a lost worker or a row without
tests. Any other is the reply's, since a policy can learn to cause it.
"""

import math
from collections import defaultdict

from rlhf.episode import AGENT, Episode, by_group


class Floors:
    """The lowest reward that each source has given so far, which stands for a wrong answer."""

    def __init__(self) -> None:
        self._lowest = defaultdict[str, float](lambda: math.inf)

    def apply(self, episodes: list[Episode]) -> None:
        """Keeps failed, late and repaired episodes from beating others. It takes whole, scored groups."""
        for episode, reward in _earned(episodes).items():
            self._lowest[episode.source] = min(self._lowest[episode.source], reward)
        for group in by_group(episodes):
            earned = _earned(group).values()
            for episode in group:
                lowest = self._lowest[episode.source]
                if episode.reward is None and episode.reply_failed:
                    episode.counts_as = min(lowest, 0.0)
                elif episode.reward is not None and _is_suspect(episode) and episode.turn_roles:
                    _lower_roles(episode, list(_earned(group)))
                elif episode.reward is not None and _is_suspect(episode):
                    _lower(episode, min(earned, default=lowest))


def _earned(episodes: list[Episode]) -> dict[Episode, float]:
    return {each: each.reward for each in episodes if each.reward is not None and not _is_suspect(each)}


def _is_suspect(episode: Episode) -> bool:
    """Whether its reward is not the policy's own: it ran out of time, or a reply was repaired."""
    return episode.finish == "time" or bool(episode.counts.get("repaired"))


def _lower(episode: Episode, floor: float) -> None:
    assert episode.reward is not None
    if (excess := episode.reward - floor) > 0:
        episode.reward = floor
        episode.components[AGENT] = episode.components.get(AGENT, 0.0) - excess


def _lower_roles(episode: Episode, others: list[Episode]) -> None:
    """Caps each role at its lowest reward in the others, if its reply was repaired or time ran out."""
    last_turns = {role: turn for turn, role in enumerate(episode.roles)}
    for role, turn in last_turns.items():
        earned = [each.reward_of(role) or 0.0 for each in others if role in each.roles]
        is_at_fault = episode.finish == "time" or episode.counts.get(f"repaired/{role}")
        if is_at_fault and earned and (excess := (episode.reward_of(role) or 0.0) - min(earned)) > 0:
            episode.turn_rewards[turn] = episode.turn_rewards.get(turn, 0.0) - excess
            _lower(episode, (episode.reward or 0.0) - excess)
