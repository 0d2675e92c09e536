"""A whole recipe, by its sections."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from rlhf.episode import AGENT
from rlhf.recipe.agent import AgentSettings
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.recipe.cluster import ClusterSettings
from rlhf.recipe.data import DataSettings, EvalSettings
from rlhf.recipe.models import CriticSettings, ModelSettings, ReferenceSettings
from rlhf.recipe.presets import with_preset
from rlhf.recipe.rewards import RewardSettings
from rlhf.recipe.rollout import RolloutSettings
from rlhf.recipe.safety import GuardSettings, RecoverySettings
from rlhf.recipe.section import Section, Text
from rlhf.recipe.section_conflicts import conflicts
from rlhf.recipe.tracking import TrackingSettings
from rlhf.recipe.train import TrainSettings
from rlhf.storage import as_path


class Recipe(Section):
    model: ModelSettings
    """The policy that is trained."""
    data: DataSettings
    """What it is trained on, and how rows become tokens. See [Data](data.md)."""
    rewards: list[RewardSettings] = []
    """A list. An episode's reward is the weighted sum of the entries that apply to it."""
    algorithm: AlgorithmSettings
    """How episodes, or rows of data, become a loss."""
    reference: ReferenceSettings = ReferenceSettings()
    """The frozen model that the KL term, `dpo` and some [methods](methods.md) compare the policy with."""
    critic: CriticSettings | None = None
    """The value model. The algorithms that have one get it unasked."""
    agent: list[AgentSettings] | None = None
    """What plays an episode of several turns: one section, or a list of them."""
    eval: EvalSettings = EvalSettings()
    """Every set is evaluated before the first step, after the last, and in between."""
    rollout: RolloutSettings = RolloutSettings()
    """What is sampled in a step, and by which engine."""
    train: TrainSettings = TrainSettings()
    """The optimiser, its batches, and checkpoints."""
    guards: GuardSettings = GuardSettings()
    """When a run that has gone wrong warns or stops. See [Guards](recovery.md#guards)."""
    recovery: RecoverySettings = RecoverySettings()
    """Which failures of its workers a run outlives. See [Recovery](recovery.md)."""
    tracking: TrackingSettings = TrackingSettings()
    """What is sent to W&B and written to the [run's folder](runs.md)."""
    cluster: ClusterSettings | None = None
    """Pools of devices, and the workers that each role has in them."""
    # The loader puts the name of the recipe's file in place of `run`.
    output_dir: Annotated[Text, Field(json_schema_extra={"default": "runs/NAME"})] = "runs/run"
    """The [run's folder](runs.md): a path, or an [fsspec URL](cluster.md#submitting). The default lies in the
    current folder, and NAME is the recipe's name."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the adapter's start, the data order and every sample."""

    _with_variables: "Recipe | None" = None  # the same before its secrets were filled in

    def saved_form(self) -> dict[str, Any]:
        """What may be written down: a variable that may hold a secret stays a reference."""
        return (self._with_variables or self).model_dump(mode="json")

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: Any) -> Any:
        return with_preset(values) if isinstance(values, dict) else values

    @field_validator(
        "agent", mode="before", json_schema_input_type=AgentSettings | list[AgentSettings] | None
    )
    @classmethod
    def _accept_one_agent(cls, value: Any) -> Any:
        if isinstance(value, str):
            raise ValueError("should be a section that says its kind, as in {function: FILE.py:NAME}.")
        return [value] if isinstance(value, dict) else value

    @model_validator(mode="after")
    def _check_sections_together(self) -> Self:
        if conflict := next(conflicts(self), None):
            raise ValueError(conflict)
        return self

    @field_validator("rewards")
    @classmethod
    def _check_titles(cls, rewards: list[RewardSettings]) -> list[RewardSettings]:
        titles = [reward.title for reward in rewards]
        if AGENT in titles:
            raise ValueError(f"'{AGENT}' names the reward of the agent itself. Give this one another 'id'.")
        if repeated := [title for title in titles if titles.count(title) > 1]:
            raise ValueError(f"two are both called '{repeated[0]}'. Give each its own 'id'.")
        return rewards

    @property
    def agents(self) -> list[AgentSettings]:
        return self.agent or []

    @property
    def max_actions(self) -> int:
        """In one episode."""
        turns = max((each.max_turns for each in self.agents), default=1)
        most = turns * self.rollout.max_new_tokens
        return min(most, self.rollout.max_episode_tokens or most) if turns > 1 else most

    @property
    def output_path(self) -> Path:
        return as_path(self.output_dir)
