"""A whole recipe, by its sections, and what one section rules out in another."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from rlhf.episode import AGENT
from rlhf.errors import InputError
from rlhf.recipe.agent import AgentSettings
from rlhf.recipe.algorithm import AlgorithmSettings
from rlhf.recipe.cluster import ClusterSettings
from rlhf.recipe.data import DataSettings, EvalSettings
from rlhf.recipe.experience import ExperienceSettings, WriterSettings
from rlhf.recipe.from_python import plain_values
from rlhf.recipe.models import CriticSettings, ModelSettings, ReferenceSettings, TeacherSettings
from rlhf.recipe.monitoring import GuardSettings, RecoverySettings, TrackingSettings
from rlhf.recipe.presets import PRESETS, with_preset
from rlhf.recipe.rewards import RewardSettings
from rlhf.recipe.rollout import RolloutSettings
from rlhf.recipe.section import Section, Text
from rlhf.recipe.train import TrainSettings
from rlhf.storage import as_path

_OWN_GUIDE_TOKENS = 128  # for the guide of a user's own method
_MARKER_TOKENS = 16  # for what the template puts around each guide


class Recipe(Section):
    """All the settings of a run, validated."""

    model: ModelSettings
    """The policy that is trained."""
    data: DataSettings
    """What it is trained on, and how rows become tokens. See [Data](data.md)."""
    rewards: list[RewardSettings] = []
    """A list. An episode's reward is the weighted sum of the entries that apply to it."""
    algorithm: AlgorithmSettings
    """How episodes, or rows of data, become a loss."""
    reference: ReferenceSettings = ReferenceSettings()
    """The frozen model that the KL term, `dpo`, `ipo`, `kto` and some [methods](methods.md) compare the
    policy with."""
    teacher: TeacherSettings | None = None
    """The frozen model that the policy [learns to imitate](distillation.md) on its own samples."""
    critic: CriticSettings | None = None
    """The value model. The algorithms that have one get it unasked."""
    agent: list[AgentSettings] | None = None
    """What plays an episode of several turns: one section, or a list of them."""
    experience: ExperienceSettings | None = None
    """A [store of earlier episodes](experience.md) that advises the policy. Without an `algorithm`, the
    weights stay frozen."""
    writer: WriterSettings = WriterSettings()
    """The model that writes `reme`'s lessons and `inspo`'s instructions. By default it is the policy."""
    eval: EvalSettings = EvalSettings()
    """Every set is evaluated before the first step, after the last, and in between. Its replies are saved."""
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

    def with_output(self, folder: str) -> "Recipe":
        """The same run in another folder."""
        recipe = self.model_copy(update={"output_dir": folder})
        recipe._with_variables = self._with_variables and self._with_variables.with_output(folder)
        return recipe

    def for_rows(self, rows: int) -> "Recipe":
        """With the steps that `train.data_epochs` stands for, on data of that size."""
        if (epochs := self.train.data_epochs) is None:
            return self
        steps = math.ceil(round(epochs * rows / self.rollout.prompts_per_step, 6))
        if "steps" in self.train.model_fields_set and self.train.steps != steps:
            raise InputError(
                f"train.data_epochs gives {steps} steps, and train.steps is {self.train.steps}. Remove one."
            )
        recipe = self.model_copy(update={"train": self.train.model_copy(update={"steps": steps})})
        recipe._with_variables = self._with_variables and self._with_variables.for_rows(rows)
        if conflict := next(conflicts(recipe), None):
            raise InputError(f"With the {steps} steps of train.data_epochs, {conflict}")
        return recipe

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: Any) -> Any:
        return with_preset(plain_values(values)) if isinstance(values, dict) else values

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
        """The most tokens that the policy can sample in one episode."""
        turns = max((each.max_turns for each in self.agents), default=1)
        most = turns * self.rollout.max_new_tokens
        return min(most, self.rollout.max_episode_tokens or most) if turns > 1 else most

    @property
    def guide_tokens(self) -> int:
        """The room that a prompt leaves for advice and instructions."""
        room = [self.experience.max_tokens] if self.experience else []
        if inspo := self.algorithm.inspo:  # a token has at least two bytes, on average
            room.append(
                max(2 * self.writer.max_new_tokens, *(len(e.encode()) // 2 for e in inspo.instructions))
            )
        room += [_OWN_GUIDE_TOKENS] * bool(self.algorithm.methods)
        return sum(each + _MARKER_TOKENS for each in room)

    @property
    def needs_writer(self) -> bool:
        has_lessons = self.experience is not None and self.experience.name == "reme"
        return bool(has_lessons or self.algorithm.inspo or self.algorithm.methods)

    @property
    def output_path(self) -> Path:
        return as_path(self.output_dir)


def conflicts(recipe: Recipe) -> Iterator[str]:
    """Yields each conflict between the recipe's sections, with its fix."""
    for check in (_of_agents, _of_roles, _of_guides, _of_critic, _of_batches, _of_staleness, _of_reweighting):
        yield from check(recipe)


def _of_agents(recipe: Recipe) -> Iterator[str]:
    if recipe.algorithm.is_offline and recipe.data.mix:
        yield f"{recipe.algorithm.name} reads one file. Use data.train in place of data.mix."
    if any(each.sources is None for each in recipe.agents[:-1]):
        yield "an agent without 'sources' takes every task, so put it last."
    if recipe.cluster and recipe.cluster.agent and not recipe.agents:
        yield "cluster.agent has no agent to run. Remove it."
    if recipe.algorithm.replay == "imitate" and not recipe.agents:
        yield "only episodes that used a tool are imitated. Add an 'agent'."
    if recipe.algorithm.branch and recipe.agents:
        yield "an agent cannot be put back to the middle of an episode. Set algorithm.branch=null."


def _of_roles(recipe: Recipe) -> Iterator[str]:
    algorithm = recipe.algorithm
    use_of_rewards = algorithm.requirements.rewards
    remembers = recipe.experience or algorithm.inspo
    learns_otherwise = (algorithm.distill or algorithm.requirements.critic) and not remembers
    scores_episodes = (
        use_of_rewards != "optional"
        or not learns_otherwise
        or algorithm.dynamic_sampling
        or (recipe.eval.sets and not algorithm.distill)
    )
    has_rewards = recipe.rewards or any(each.may_give_rewards for each in recipe.agents)
    if not has_rewards and not algorithm.is_offline and scores_episodes:
        yield "'rewards' is missing. Add at least one, as in 'rewards: [{name: math}]'."
    if recipe.rewards and use_of_rewards == "refused":
        yield f"{algorithm.name} learns from preference pairs alone. Set 'rewards: []'."
    if algorithm.distill and recipe.teacher is None:
        yield "'teacher' is missing. Name the model to distil, as in 'teacher: PATH'."
    if recipe.teacher and not algorithm.distill:
        yield "nothing learns from the teacher. Remove it, or set algorithm=distill or algorithm.distill={}."
    if recipe.reference.path is not None and not algorithm.has_reference:
        yield "nothing is compared with the reference. Remove it, or set algorithm.kl_coef."
    if algorithm.reference_decay < 1 and algorithm.has_reference:
        lora = recipe.model.lora
        if recipe.reference.path or recipe.reference.revision:
            yield "a moving reference starts as the policy. Remove 'reference.path', or 'reference_decay'."
        if recipe.model.train_tower or (lora and (lora.experts or lora.modules_to_save)):
            yield "a moving reference cannot follow train_tower, experts or modules_to_save. Remove them."
    if recipe.reference.path is not None and algorithm.is_anchored:
        yield "the text mix's anchor holds the policy to its own start. Remove reference.path."


def _of_guides(recipe: Recipe) -> Iterator[str]:
    algorithm, experience = recipe.algorithm, recipe.experience
    if experience and algorithm.is_offline:
        yield f"{algorithm.name} plays no episodes to remember. Remove 'experience'."
    learners = algorithm.distill, algorithm.text_mix, algorithm.inspo, algorithm.methods, experience
    if algorithm.advantage in ("none", "frozen") and not any(learners):
        yield f"the advantage '{algorithm.advantage}' learns nothing. Add a teacher or 'experience'."
    if recipe.writer != WriterSettings() and not recipe.needs_writer:
        yield "nothing asks the writer for a text. Remove 'writer'."


def _of_critic(recipe: Recipe) -> Iterator[str]:
    if (critic := recipe.critic) is None:
        return
    algorithm, needs = recipe.algorithm, recipe.algorithm.requirements
    user = algorithm.name if algorithm.is_offline else algorithm.advantage
    if needs.critic is None:
        yield f"{algorithm.name} has no critic. Set 'critic: null'."
    knows_steps = recipe.train.data_epochs is None or "steps" in recipe.train.model_fields_set
    if knows_steps and critic.warmup_steps >= recipe.train.steps:
        yield "critic.warmup_steps leaves no step for the policy. Lower it, or raise train.steps."
    if needs.has_frozen_critic:
        if critic.path is None:
            yield f"{user} needs a value model. Set critic.path to a {needs.critic_from} run's final/."
        is_tuned = critic.warmup_steps or critic.learning_rate is not None or critic.max_grad_norm != 1
        if critic.placement == "joint" or is_tuned:
            yield f"{user}'s critic is frozen. Keep only its 'path' and 'placement', not 'joint'."
    uses_ppo_keys = critic.placement == "joint" or critic.loss != "squared" or critic.has_own_value_clip
    if needs.critic != "ppo" and uses_ppo_keys:
        yield f"{user} has a critic of its own kind. Remove its 'loss', 'value_clip' and 'joint'."
    if algorithm.is_offline and critic.warmup_steps:
        yield f"{user} trains its critic and the policy together. Remove critic.warmup_steps."


def _of_batches(recipe: Recipe) -> Iterator[str]:
    compares = recipe.algorithm.compares_samples or (
        recipe.algorithm.advantage == "grpo_if_scored" and recipe.rewards
    )
    if compares and recipe.rollout.samples_per_prompt < 2:
        yield (
            f"{recipe.algorithm.name} compares the samples of one prompt with each other, "
            "so rollout.samples_per_prompt must be at least 2."
        )
    splits_steps = recipe.train.epochs > 1 or recipe.train.minibatch_episodes
    if recipe.algorithm.is_offline and splits_steps:
        yield (
            f"{recipe.algorithm.name} makes one update from each step's rollout.prompts_per_step rows. "
            "Remove train.epochs and train.minibatch_episodes; set train.data_epochs for more passes."
        )
    if recipe.algorithm.requirements.own_updates and splits_steps:
        yield (
            f"{recipe.algorithm.advantage} draws its updates from the buffer. Remove train.epochs and "
            "train.minibatch_episodes; set algorithm.policy_updates and algorithm.turns_per_update."
        )
    size = recipe.train.minibatch_episodes
    preset = PRESETS[recipe.algorithm.name].get("train", {})
    is_too_large = (size or 0) > recipe.rollout.episodes_per_step and not recipe.algorithm.branch
    if is_too_large and size != preset.get("minibatch_episodes"):
        yield (
            f"train.minibatch_episodes is more than the {recipe.rollout.episodes_per_step} episodes "
            "of a step. Lower it, or leave it out for one update per epoch."
        )


def _of_staleness(recipe: Recipe) -> Iterator[str]:
    if recipe.rollout.max_staleness and recipe.algorithm.is_offline:
        yield f"{recipe.algorithm.name} samples nothing to learn from. Remove rollout.max_staleness."
    if recipe.rollout.max_staleness and recipe.algorithm.importance_correction == "none":
        yield "rollout.max_staleness above 0 needs importance correction. Remove 'importance_correction'."


def _of_reweighting(recipe: Recipe) -> Iterator[str]:
    if recipe.algorithm.reweight is None:
        return
    weights = [each.weight for each in recipe.rewards]
    others = any(each.gives_rewards for each in recipe.agents), recipe.algorithm.text_mix
    if min(weights, default=0) < 0:
        yield "algorithm.reweight needs rewards of 0 or more. Give a penalty as a reward for its absence."
    if sum(map(bool, [*weights, *others])) < 2:
        yield "algorithm.reweight has only one objective to weigh. Add a reward, or algorithm.text_mix."
