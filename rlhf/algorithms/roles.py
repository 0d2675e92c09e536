"""Advantages for episodes whose turns have roles, such as the two players of a game.

Each role sees an episode with its own reward, and is compared with the same role in the rest of the group.
Summed over both players, a zero-sum game would have no gradient at all.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from rlhf.algorithms.shaping import Scores
from rlhf.episode import Episode

Estimate = Callable[[list[Episode]], Sequence[Scores | None]]


def by_role(estimate: Estimate, episodes: list[Episode]) -> Sequence[Scores | None]:
    """Runs an estimator once for each role, and gives each action its own role's advantage."""
    if not any(each.turn_roles for each in episodes):
        return estimate(episodes)
    found: dict[Episode, Scores] = {}
    for role in sorted({role for each in episodes for role in each.roles}):
        views = {each: _as_seen_by(role, each) for each in episodes if role in each.roles}
        for (episode, view), row in zip(views.items(), estimate(list(views.values())), strict=True):
            own = np.repeat(np.array(episode.roles) == role, np.diff(episode.turn_ends, prepend=0))
            if row is not None:
                found[episode] = np.where(own, row, found.get(episode, 0.0))
            if view.returns is not None:
                episode.returns = np.where(
                    own, view.returns, view.returns if episode.returns is None else episode.returns
                )
    return [found.get(each) for each in episodes]


def _as_seen_by(role: str, episode: Episode) -> Episode:
    own = {
        turn: reward
        for turn, reward in episode.turn_rewards.items()
        if episode.turn_roles.get(turn, "") == role
    }
    baseline = episode.baseline and _as_seen_by(role, episode.baseline)
    return replace(episode, reward=episode.reward_of(role), turn_rewards=own, baseline=baseline, returns=None)
