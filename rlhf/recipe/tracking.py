"""The recipe's `tracking` section."""

from typing import Literal

from rlhf.recipe.section import Section, Text, Whole


class TrackingSettings(Section):
    wandb: Literal["auto", "offline", "disabled"] = "auto"
    project: Text = "rlhf"
    entity: Text | None = None
    name: Text | None = None
    episodes_per_step: Whole = 256
