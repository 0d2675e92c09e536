"""A whole recipe: its sections, and the combinations of them that are refused."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from rlhf.episode import AGENT
from rlhf.recipe.agent import AgentSettings
from rlhf.recipe.algorithm import CRITIC_KINDS, AlgorithmSettings
from rlhf.recipe.cluster import ClusterSettings
from rlhf.recipe.data import DataSettings, EvalSettings
from rlhf.recipe.models import CriticSettings, ModelSettings, ReferenceSettings
from rlhf.recipe.presets import OFFLINE, PRESETS, merge
from rlhf.recipe.rewards import RewardSettings
from rlhf.recipe.rollout import RolloutSettings
from rlhf.recipe.safety import GuardSettings, RecoverySettings
from rlhf.recipe.section import Section, Text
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

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        algorithm, model, rollout = (
            section if isinstance(section := values.get(name), dict) else {}
            for name in ("algorithm", "model", "rollout")
        )
        name, lora = str(algorithm.get("name")), model.get("lora", {})
        defaults = PRESETS.get(name, {})
        if lora is None:
            rate = round(OFFLINE[name]["train"]["learning_rate"] / 10, 12) if name in OFFLINE else 1e-6
            defaults = merge(defaults, {"train": {"learning_rate": rate}})
        needs_own_copy = (
            values.get("cluster") or rollout.get("max_staleness") or rollout.get("engine") == "vllm"
        )
        if name == "loop" and not needs_own_copy:
            defaults = merge(defaults, {"rollout": {"one_copy": True}})
        advantage = str((defaults.get("algorithm", {}) | algorithm).get("advantage"))
        if advantage == "macro_gae" and values.get("agent"):  # a mean would dilute a turn's reward
            defaults = merge(defaults, {"algorithm": {"macro_pooling": "sum"}})
        if (name if name in OFFLINE else advantage) not in CRITIC_KINDS:
            return merge({key: each for key, each in defaults.items() if key != "critic"}, values)
        return merge(
            merge(defaults, {"critic": {"lora": lora}}), values | {"critic": values.get("critic") or {}}
        )

    @field_validator(
        "agent", mode="before", json_schema_input_type=AgentSettings | list[AgentSettings] | None
    )
    @classmethod
    def _accept_one_agent(cls, value: Any) -> Any:
        if isinstance(value, str):
            raise ValueError("should be a section that says its kind, as in {function: FILE.py:NAME}.")
        return [value] if isinstance(value, dict) else value

    @model_validator(mode="after")
    def _check_agents(self) -> Self:
        if self.algorithm.is_offline and self.data.mix:
            raise ValueError(f"{self.algorithm.name} reads one file. Use data.train in place of data.mix.")
        if any(each.sources is None for each in self.agents[:-1]):
            raise ValueError("an agent without 'sources' takes every task, so put it last.")
        if self.cluster and self.cluster.agent and not self.agents:
            raise ValueError("cluster.agent has no agent to run. Remove it.")
        if self.algorithm.replay == "imitate" and not self.agents:
            raise ValueError("only episodes that used a tool are imitated. Add an 'agent'.")
        if self.algorithm.branch and self.agents:
            raise ValueError(
                "an agent cannot be put back to the middle of an episode. Set algorithm.branch=null."
            )
        return self

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        algorithm = self.algorithm
        scores_episodes = algorithm.advantage != "dvpo" or algorithm.dynamic_sampling or self.eval.sets
        has_rewards = self.rewards or any(each.gives_rewards for each in self.agents)
        if not has_rewards and not algorithm.is_offline and scores_episodes:
            raise ValueError("'rewards' is missing. Add at least one, as in 'rewards: [{name: math}]'.")
        if self.rewards and algorithm.name == "reward_model":
            raise ValueError("reward_model learns from preference pairs alone. Set 'rewards: []'.")
        if self.reference.path is not None and not algorithm.has_reference:
            raise ValueError("nothing is compared with the reference. Remove it, or set algorithm.kl_coef.")
        if self.reference.path is not None and algorithm.is_anchored:
            raise ValueError(
                "the text mix's anchor holds the policy to its own start. Remove reference.path."
            )
        return self

    @model_validator(mode="after")
    def _check_critic(self) -> Self:
        if (critic := self.critic) is None:
            return self
        algorithm = self.algorithm
        user = algorithm.name if algorithm.is_offline else algorithm.advantage
        is_ppos = user in ("gae", "macro_gae")
        if algorithm.critic_kind is None:
            raise ValueError(f"{algorithm.name} has no critic. Set 'critic: null'.")
        if critic.warmup_steps >= self.train.steps:
            raise ValueError(
                "critic.warmup_steps leaves no step for the policy. Lower it, or raise train.steps."
            )
        if algorithm.critic_kind == "frozen":
            stage = "success_model" if user == "direct_advantage" else "value_model"
            if critic.path is None:
                raise ValueError(f"{user} needs a value model. Set critic.path to a {stage} run's final/.")
            if critic.placement == "joint" or critic.warmup_steps or critic.learning_rate is not None:
                raise ValueError(
                    f"{user}'s critic is frozen. Keep only its 'path' and 'placement', not 'joint'."
                )
        if not is_ppos and (
            critic.placement == "joint" or critic.loss != "squared" or critic.clips_otherwise
        ):
            raise ValueError(
                f"{user} has a critic of its own kind. Remove its 'loss', 'value_clip' and 'joint'."
            )
        if algorithm.is_offline and critic.warmup_steps:
            raise ValueError(f"{user} trains its critic and the policy together. Remove critic.warmup_steps.")
        return self

    @model_validator(mode="after")
    def _check_batches(self) -> Self:
        if self.algorithm.compares_samples and self.rollout.samples_per_prompt < 2:
            raise ValueError(
                f"{self.algorithm.name} compares the samples of one prompt with each other, "
                "so rollout.samples_per_prompt must be at least 2."
            )
        if self.algorithm.is_offline and (self.train.epochs > 1 or self.train.minibatch_episodes):
            raise ValueError(
                f"{self.algorithm.name} makes one update from each step's rollout.prompts_per_step rows. "
                "Remove train.epochs and train.minibatch_episodes; raise train.steps for more passes."
            )
        if self.algorithm.advantage == "archer" and (self.train.epochs > 1 or self.train.minibatch_episodes):
            raise ValueError(
                "archer draws its updates from the buffer. Remove train.epochs and train.minibatch_episodes; "
                "set algorithm.policy_updates and algorithm.turns_per_update."
            )
        size, preset = self.train.minibatch_episodes, PRESETS[self.algorithm.name].get("train", {})
        if (size or 0) > self.rollout.episodes_per_step and size != preset.get("minibatch_episodes"):
            raise ValueError(
                f"train.minibatch_episodes is more than the {self.rollout.episodes_per_step} episodes "
                "of a step. Lower it, or leave it out for one update per epoch."
            )
        return self

    @model_validator(mode="after")
    def _check_staleness(self) -> Self:
        if self.rollout.max_staleness and self.algorithm.is_offline:
            raise ValueError(
                f"{self.algorithm.name} samples nothing to learn from. Remove rollout.max_staleness."
            )
        if self.rollout.max_staleness and self.algorithm.correction == "none":
            raise ValueError("stale tokens would be taken for fresh ones. Remove algorithm.correction.")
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
