"""The recipe's `guards` and `recovery` sections: when a run gives up, and what it outlives."""

from typing import Literal

from rlhf.recipe.section import Count, Positive, Section, Share, Whole

Guard = Literal["gradient", "gap", "constant", "truncated", "entropy", "unscored"]


class GuardSettings(Section):
    stop_on: list[Guard] = ["unscored"]
    """The guards that save and stop the run. The others only warn."""
    patience: Count = 3
    """Steps in a row for which a guard must trip before it stops the run."""
    max_gap: Positive | None = None
    """The largest mean gap between the sampler's and the learner's log-probabilities. null is 1e-3 in fp32,
    and otherwise 0.1."""
    max_truncated_share: Share = 0.75
    """The largest share of a step's replies that may be cut off. 1 turns the guard off."""
    min_entropy_share: Share = 0.05
    """The entropy may fall to this share of that in the run's first steps. 0 turns the guard off."""
    max_unscored_share: Share = 0.9
    """The largest share of a step's episodes that may be unscored."""


class RecoverySettings(Section):
    max_restarts: Whole = 3
    """How often each worker may fail between two checkpoints."""
    max_preemptions: Whole = 10
    """How often a node may be lost between two checkpoints."""
    hang_seconds: Positive = 300
    """A generator or agent worker that shows no sign of life for this long is replaced."""
