"""The recipe's `tracking`, `guards` and `recovery` sections: what a run reports, and when it gives up."""

from typing import Annotated, Literal

from pydantic import Field

from rlhf.recipe.section import Count, Positive, Section, Share, Text, Whole

Guard = Literal["gradient", "gap", "constant", "truncated", "entropy", "unscored"]


class GuardSettings(Section):
    """The recipe's settings for when an unhealthy run warns or stops."""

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
    """The recipe's settings for how many failures of workers a run outlives."""

    max_restarts: Whole = 3
    """How often each worker may fail between two checkpoints."""
    max_preemptions: Whole = 10
    """How often a node may be lost between two checkpoints."""
    hang_seconds: Positive = 300
    """A generator or agent worker that shows no sign of life for this long is replaced."""


class TrackingSettings(Section):
    """The recipe's settings for W&B and for the logged episodes."""

    wandb: Literal["auto", "offline", "disabled"] = "auto"
    """`auto` is online with a W&B login and offline without one, and honours `WANDB_MODE`."""
    project: Text = "rlhf"
    """The W&B project."""
    entity: Text | None = None
    """The W&B user or team. By default, that of your login."""
    name: Text | None = None
    """The run's name in W&B. By default, the name of `output_dir`."""
    group: Text | None = None
    """The W&B group, such as the experiment that several seeds belong to."""
    tags: list[Annotated[str, Field(min_length=1, max_length=64)]] = []
    """The run's tags in W&B."""
    tensorboard: bool = False
    """Also writes the metrics to the run's `tensorboard/`. Needs the extra `tensorboard`."""
    profile: bool = False
    """Writes [a trace of one step](tracking.md#profiling) to the run's `profile/`, as `--profile` does."""
    table_every: Whole = 10
    """W&B gets a table of episodes at the first step, and then every this many. 0 sends none."""
    episodes_per_step: Whole = 256
    """The most episodes of a step that are written to `episodes/`. 0 writes none."""
    tokens_per_step: Count = 131_072
    """The most tokens, prompts included, that those episodes may have. The first is kept in any case."""
    eval_episodes: Whole = 4096
    """The most episodes of an evaluation set that are written to `evaluations/` each time. 0 writes none."""
