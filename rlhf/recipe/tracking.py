"""The recipe's `tracking` section."""

from typing import Literal

from rlhf.recipe.section import Count, Section, Text, Whole


class TrackingSettings(Section):
    wandb: Literal["auto", "offline", "disabled"] = "auto"
    """`auto` is online with a W&B login and offline without one, and honours `WANDB_MODE`."""
    project: Text = "rlhf"
    """The W&B project."""
    entity: Text | None = None
    """The W&B user or team. By default, that of your login."""
    name: Text | None = None
    """The run's name in W&B. By default, the name of `output_dir`."""
    table_every: Whole = 10
    """W&B gets a table of episodes at the first step, and then every this many. 0 sends none."""
    episodes_per_step: Whole = 256
    """The most episodes of a step that are written to `episodes/`. 0 writes none."""
    tokens_per_step: Count = 131_072
    """The most tokens, prompts included, that those episodes may have. The first is kept in any case."""
