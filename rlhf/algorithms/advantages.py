"""Advantage estimators: how much better each action did than its baseline.

An estimator takes a step's episodes and gives one array for each, with a value per action,
or None for an episode that is not to be trained on.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from rlhf.algorithms.methods.archer import left_to_the_critic
from rlhf.algorithms.methods.macro_actions import macro_gae
from rlhf.algorithms.methods.oreal import oreal
from rlhf.algorithms.own_parts import own_estimator
from rlhf.algorithms.returns import discounted, gae, whiten
from rlhf.algorithms.roles import by_role
from rlhf.algorithms.shaping import (
    Score,
    Scores,
    kl_penalties,
    shaped_score,
    token_rewards,
    with_dense_rewards,
)
from rlhf.episode import Episode, by_group
from rlhf.errors import InputError
from rlhf.recipe.algorithm import AlgorithmSettings

Estimator = Callable[[list[Episode], Score, AlgorithmSettings], Sequence[Scores | None]]

GROUP_RULES: dict[str, Callable[[Scores], Scores]] = {
    "grpo": lambda scores: (scores - scores.mean()) / (scores.std(ddof=1) + 1e-6),
    "dr_grpo": lambda scores: scores - scores.mean(),
    "rloo": lambda scores: (scores - scores.mean()) * len(scores) / (len(scores) - 1),
}


def group_advantages(scores: Scores, rule: str) -> Scores:
    """Compares the scores of one group with each other, by a rule of `GROUP_RULES`."""
    # Equal scores would leave rounding noise, which GRPO's division blows up. This covers a lone score too.
    return np.zeros_like(scores) if scores.max() == scores.min() else GROUP_RULES[rule](scores)


def _against_own_group(episodes: list[Episode], score: Score, rule: str) -> dict[Episode, float]:
    found: dict[Episode, float] = {}
    for group in by_group(episodes):
        found |= zip(group, group_advantages(np.array([score(each) for each in group]), rule), strict=True)
    return found


def group_baseline(episodes: list[Episode], score: Score, settings: AlgorithmSettings) -> list[Scores]:
    """GRPO, Dr. GRPO and RLOO: every action takes its episode's advantage within its group."""
    advantages = _against_own_group(episodes, with_dense_rewards(score, settings), settings.advantage)
    return [np.full(episode.action_count, advantages[episode]) for episode in episodes]


def grpo_if_scored(episodes: list[Episode], score: Score, _: AlgorithmSettings) -> list[Scores]:
    """GRPO for a run that also learns without rewards. An episode that has none gets 0."""
    advantages = _against_own_group([each for each in episodes if each.reward is not None], score, "grpo")
    return [np.full(episode.action_count, advantages.get(episode, 0.0)) for episode in episodes]


def reinforce_pp(episodes: list[Episode], score: Score, settings: AlgorithmSettings) -> list[Scores]:
    """REINFORCE++: an action's advantage is its discounted return."""
    return [discounted(token_rewards(each, score(each), settings), settings.gamma) for each in episodes]


def reinforce_pp_baseline(episodes: list[Episode], score: Score, settings: AlgorithmSettings) -> list[Scores]:
    """REINFORCE++ on scores from which their group's mean has been taken."""
    return reinforce_pp(episodes, _against_own_group(episodes, score, "dr_grpo").__getitem__, settings)


def remax(episodes: list[Episode], score: Score, settings: AlgorithmSettings) -> list[Scores]:
    """ReMax: the advantage is the score's clipped lead over the greedy episode of the same prompt."""
    advantages = []
    for episode in episodes:
        assert episode.baseline is not None
        lead = np.clip(
            score(episode) - score(episode.baseline), -settings.baseline_clip, settings.baseline_clip
        )
        advantages.append(lead * settings.gamma ** np.arange(episode.action_count, 0, -1.0))
    return advantages


def critic_baseline(episodes: list[Episode], score: Score, settings: AlgorithmSettings) -> list[Scores]:
    """PPO: GAE on the critic's values. It also sets each episode's `returns`, before any whitening."""
    advantages = []
    for episode in episodes:
        rewards, values = token_rewards(episode, score(episode), settings), np.array(episode.values, float)
        advantages.append(gae(rewards, values, settings.gamma, settings.lam))
        episode.returns = (advantages[-1] + values).astype(np.float32)
    return advantages


def dvpo(episodes: list[Episode], _: Score, settings: AlgorithmSettings) -> list[Scores]:
    """DVPO: frozen values stand in for the score. A final value of 0 would punish ending a good reply."""
    advantages = []
    for episode, values in zip(episodes, whiten([np.array(e.values, float) for e in episodes]), strict=True):
        final_value = values[-1] if settings.final_value == "last" else 0.0
        penalties = kl_penalties(episode, settings)
        advantages.append(gae(penalties, values, settings.gamma, settings.lam, final_value))
    return advantages


ESTIMATORS: dict[str, Estimator] = {
    **dict.fromkeys(GROUP_RULES, group_baseline),
    "grpo_if_scored": grpo_if_scored,
    "frozen": lambda episodes, *_: [None] * len(episodes),
    "none": lambda episodes, *_: [np.zeros(each.action_count) for each in episodes],
    "reinforce_pp": reinforce_pp,
    "reinforce_pp_baseline": reinforce_pp_baseline,
    "remax": remax,
    "gae": critic_baseline,
    "dvpo": dvpo,
    "macro_gae": macro_gae,
    "oreal": oreal,
    "oreal_unweighted": oreal,
    "archer": left_to_the_critic,
}
_WITHOUT_ROLES = ("oreal", "oreal_unweighted", "archer", "dvpo", "macro_gae")


def can_be_estimated(episode: Episode, settings: AlgorithmSettings) -> bool:
    """Whether the episode has actions, and a reward if the estimator needs one."""
    needs_reward = settings.requirements.rewards != "optional"
    return episode.action_count > 0 and (episode.reward is not None or not needs_reward)


def assign_advantages(episodes: list[Episode], settings: AlgorithmSettings, max_length: int) -> None:
    """Sets `advantages` on episodes that pass `can_be_estimated`."""
    if not episodes:
        return
    if any(each.turn_roles for each in episodes) and (
        settings.replay or settings.advantage in _WITHOUT_ROLES
    ):
        raise InputError(
            f"{settings.name} reads one reward for a whole episode, so its agent can have no roles."
        )
    score = partial(shaped_score, settings=settings, max_length=max_length)
    estimator = ESTIMATORS.get(settings.advantage, own_estimator)
    estimates = by_role(lambda some: estimator(some, score, settings), episodes)
    found = {episode: row for episode, row in zip(episodes, estimates, strict=True) if row is not None}
    rows = whiten([*found.values()]) if settings.whiten else found.values()
    for episode, row in zip(found, rows, strict=True):
        episode.advantages = row.astype(np.float32)
