"""What each advantage estimator and each offline stage needs of a run: its roles, samples, data and keys.

The plan and the controller read these declarations, so neither names a method.
"""

from dataclasses import dataclass, replace
from typing import Literal

from rlhf.episode import Output

POLICY, REFERENCE, CRITIC, TEACHER = "policy", "reference", "critic", "teacher"


@dataclass(frozen=True)
class DataSpec:
    """What an offline stage needs from each row of its data."""

    num_completions: int  # 2 is a chosen and a rejected one
    actions: bool = True  # the replies as tokens that carry loss
    transcripts: bool = False  # the whole conversation, for a score at its end
    scored: bool = False  # each reply has a score
    chances: bool = False  # the scores lie between 0 and 1
    verdicts: bool = False  # without pairs, one reply that is labelled good or bad will do


@dataclass(frozen=True)
class Requirements:
    """What one estimator or offline stage needs of the run. The defaults need only a policy and rewards."""

    keys: tuple[str, ...] = ()  # of `algorithm`: those that it reads, and that some others ignore
    role: str = POLICY  # the one that the run trains and saves
    outputs: tuple[Output, ...] = ("logprobs",)  # of that role
    reference: bool = False  # even without a KL term
    # A "ppo" critic is fitted to the `returns` that the estimator sets. A "custom" one is in `CRITICS`.
    critic: Literal["ppo", "custom", "frozen"] | None = None
    critic_from: str = "value_model"  # the offline stage that makes the frozen critic
    # `targets` replace the scores in the data. Otherwise an offline stage's rewards only score evaluations.
    rewards: Literal["needed", "optional", "targets", "refused"] = "needed"
    shapes_scores: bool = True  # it reads scores after the penalties and bonuses
    compares_samples: bool = False  # of one prompt
    replays: bool = False  # episodes of earlier steps can join its groups
    greedy_baseline: bool = False  # each prompt also gets a greedy episode
    own_updates: bool = False  # it draws its mini-batches itself, `policy_updates` of them
    changes_weights: bool = True
    data: DataSpec = DataSpec(num_completions=1)

    @property
    def has_frozen_critic(self) -> bool:
        return self.critic == "frozen"


_DENSE = ("process", "reweight")
_GROUP = Requirements(_DENSE, compares_samples=True, replays=True)
_OREAL = Requirements(("correct_above", "negative_weight"), compares_samples=True)
ADVANTAGES = {
    "grpo": _GROUP,
    "dr_grpo": _GROUP,
    "rloo": _GROUP,
    "grpo_if_scored": Requirements(rewards="optional"),
    "frozen": Requirements(shapes_scores=False, changes_weights=False),
    "none": Requirements(rewards="optional", shapes_scores=False),
    "reinforce_pp": Requirements(("gamma", *_DENSE)),
    "reinforce_pp_baseline": replace(_GROUP, keys=("gamma", *_DENSE)),
    "remax": Requirements(("gamma", "baseline_clip"), greedy_baseline=True),
    "gae": Requirements(("gamma", "lam", *_DENSE), critic="ppo"),
    "dvpo": Requirements(
        ("gamma", "lam", "final_value"), critic="frozen", rewards="optional", shapes_scores=False
    ),
    "macro_gae": Requirements(("gamma", "lam", "macro_tokens", "macro_pooling", *_DENSE), critic="ppo"),
    "oreal": replace(_OREAL, keys=(*_OREAL.keys, "oreal"), critic="custom"),
    "oreal_unweighted": _OREAL,
    "archer": Requirements(
        ("gamma", "critic_updates", "policy_updates", "turns_per_update"),
        critic="custom",
        shapes_scores=False,
        own_updates=True,
    ),
}
_OWN_ESTIMATOR = Requirements(("gamma", "lam", *_DENSE), replays=True)

SCORED_ROWS = DataSpec(num_completions=1, scored=True)
_PAIRS = DataSpec(num_completions=2)
_CHANCES = replace(SCORED_ROWS, chances=True)
_RANKING = ("margin", "center_coef")
OFFLINE_STAGES = {
    "sft": Requirements(("aggregation",)),
    "reward_model": Requirements(
        _RANKING, "reward_model", ("score",), rewards="refused", data=DataSpec(2, False, transcripts=True)
    ),
    "hydra_sft": Requirements(
        ("aggregation", "ranking_weight", *_RANKING),
        outputs=("logprobs", "score"),
        data=replace(_PAIRS, transcripts=True),
    ),
    "value_model": Requirements(
        ("aggregation", "gamma", "lam"), "value_model", ("values",), rewards="targets", data=_PAIRS
    ),
    "success_model": Requirements(("aggregation",), "success_model", ("head",), data=_CHANCES),
    "dpo": Requirements(("beta", "label_smoothing", "loss", "options"), reference=True, data=_PAIRS),
    "ipo": Requirements(("beta",), reference=True, data=_PAIRS),
    "simpo": Requirements(("beta", "label_smoothing", "margin"), data=_PAIRS),
    "orpo": Requirements(("beta", "orpo"), data=_PAIRS),
    "kto": Requirements(("beta", "kto"), reference=True, data=replace(_PAIRS, verdicts=True)),
    "alol": Requirements(
        ("importance_per", "importance_clip"), reference=True, critic="frozen", data=SCORED_ROWS
    ),
    "dqo": Requirements(("beta", "lam"), reference=True, critic="custom", data=SCORED_ROWS),
    "direct_advantage": Requirements(
        ("beta", "min_spread"), reference=True, critic="frozen", critic_from="success_model", data=_CHANCES
    ),
}


def requirements_of(name: str, advantage: str) -> Requirements:
    """Looks up an offline stage by its name, and any other algorithm by its advantage."""
    return OFFLINE_STAGES.get(name) or ADVANTAGES.get(advantage, _OWN_ESTIMATOR)
