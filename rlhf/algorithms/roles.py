"""Advantages for episodes whose turns have roles, such as the two players of a game.

Each role sees an episode of its own turns and its own reward, and is compared with the same role in the rest
of the group. Summed over both players, a zero-sum game would have no gradient at all.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rlhf.algorithms.shaping import Scores
from rlhf.episode import Episode

Estimate = Callable[[list[Episode]], Sequence[Scores | None]]
_BY_ACTION = ("old_logprobs", "reference_logprobs", "values", "shaping")


def by_role(estimate: Estimate, episodes: list[Episode]) -> Sequence[Scores | None]:
    """Runs an estimator once for each role, and gives each action its own role's advantage."""
    if not any(each.turn_roles for each in episodes):
        return estimate(episodes)
    found: dict[Episode, Scores] = {}
    for role in sorted({role for each in episodes for role in each.roles}):
        views = {each: _as_seen_by(role, each) for each in episodes if role in each.roles}
        for (episode, view), row in zip(views.items(), estimate(list(views.values())), strict=True):
            own = _actions_of(role, episode)
            if row is not None:
                found.setdefault(episode, np.zeros(len(own)))[own] = row
            if view.returns is not None:
                if episode.returns is None:
                    episode.returns = np.zeros(len(own), np.float32)
                episode.returns[own] = view.returns
    return [found.get(each) for each in episodes]


def _actions_of(role: str, episode: Episode) -> NDArray[np.bool_]:
    return np.repeat(np.array(episode.roles) == role, np.diff(episode.turn_ends, prepend=0))


def _as_seen_by(role: str, episode: Episode) -> Episode:
    """The episode with the other roles' turns as context, so that nothing bootstraps from their values."""
    own = _actions_of(role, episode)
    sequences = []
    start = 0
    for sequence in episode.sequences:
        stop = start + int(sequence.action_mask.sum())
        mask = sequence.action_mask.copy()
        mask[sequence.action_mask] = own[start:stop]
        sequences.append(replace(sequence, action_mask=mask))
        start = stop
    turns = [turn for turn, each in enumerate(episode.roles) if each == role]
    view = replace(episode, sequences=sequences, reward=episode.reward_of(role), returns=None, turn_roles={})
    view.turn_ends = np.cumsum(np.diff(episode.turn_ends, prepend=0)[turns]).tolist()
    view.turn_rewards = {n: episode.turn_rewards[t] for n, t in enumerate(turns) if t in episode.turn_rewards}
    view.baseline = episode.baseline and _as_seen_by(role, episode.baseline)
    for name in _BY_ACTION:
        setattr(view, name, None if (values := getattr(episode, name)) is None else values[own])
    return view
