"""The table of roles: when a recipe needs each, which model it starts from, and what it outputs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rlhf.algorithms.critics import critic_design
from rlhf.errors import InputError
from rlhf.models.role import RoleSpec
from rlhf.recipe.models import CriticSettings, ModelSettings, ReferenceSettings, TeacherSettings
from rlhf.recipe.requirements import CRITIC, OFFLINE_STAGES, POLICY, REFERENCE, TEACHER
from rlhf.recipe.schema import Recipe
from rlhf.rewards.reward_model import RewardModel


@dataclass(frozen=True)
class RoleRequest:
    """A role that the recipe needs beside the main one, before it is given a backbone."""

    spec: RoleSpec
    key: str  # where the recipe states it, for messages
    placement: str  # as the recipe asks
    made_by: str | None = None  # the stage that must have trained its head


def main_role(recipe: Recipe) -> RoleSpec:
    """The role that the run trains and saves, which is usually the policy."""
    critic, needs = recipe.critic, recipe.algorithm.requirements
    if critic is not None and critic.placement == "joint":
        start, head = _start_of(critic, recipe.model), critic_design(recipe.algorithm, critic).head
        return RoleSpec(POLICY, recipe.model, ("logprobs", "values"), recipe.train, start, head)
    # The policy's schedule begins when the critic has warmed up.
    steps = recipe.train.steps - (critic.warmup_steps if critic else 0)
    return RoleSpec(needs.role, recipe.model, needs.outputs, recipe.train.model_copy(update={"steps": steps}))


def _reference(recipe: Recipe, _: list[RewardModel]) -> Iterator[RoleRequest]:
    if recipe.algorithm.has_reference:
        start, decay = _start_of(recipe.reference, recipe.model), recipe.algorithm.reference_decay
        spec = RoleSpec(REFERENCE, start, ("logprobs",), decay=decay)
        yield RoleRequest(spec, REFERENCE, recipe.reference.placement)


def _teacher(recipe: Recipe, _: list[RewardModel]) -> Iterator[RoleRequest]:
    if recipe.teacher and (distill := recipe.algorithm.distill):
        spec = RoleSpec(TEACHER, _start_of(recipe.teacher, recipe.model), ("logprobs",), top_k=distill.top_k)
        yield RoleRequest(spec, TEACHER, recipe.teacher.placement)


def _critic(recipe: Recipe, _: list[RewardModel]) -> Iterator[RoleRequest]:
    if (critic := recipe.critic) is None or critic.placement == "joint":
        return
    model, needs = _start_of(critic, recipe.model), recipe.algorithm.requirements
    if needs.has_frozen_critic:
        spec = RoleSpec(CRITIC, model, OFFLINE_STAGES[needs.critic_from].outputs)
        yield RoleRequest(spec, CRITIC, critic.placement, needs.critic_from)
        return
    quantization = model.quantization if critic.lora else None
    model = model.model_copy(update={"lora": critic.lora, "quantization": quantization})
    rate = recipe.train.learning_rate if critic.learning_rate is None else critic.learning_rate
    training = recipe.train.model_copy(update={"learning_rate": rate, "max_grad_norm": critic.max_grad_norm})
    spec = RoleSpec(CRITIC, model, ("values",), training, head=critic_design(recipe.algorithm, critic).head)
    yield RoleRequest(spec, CRITIC, critic.placement)


def _rewards(_: Recipe, reward_models: list[RewardModel]) -> Iterator[RoleRequest]:
    for reward in reward_models:
        if reward.trained_here:
            spec = RoleSpec(reward_role(reward), reward.model, ("score",))
            yield RoleRequest(spec, f"rewards ('{reward.settings.title}')", reward.settings.placement)
        elif reward.settings.placement == "backbone":
            raise InputError(
                f"Only a reward model trained by rlhf can share the policy's backbone, unlike "
                f"'{reward.settings.model}'. Remove its 'placement'."
            )


# By the section of `cluster` that can give the role workers of its own. A role's name begins with that word.
ROLES: dict[str, Callable[[Recipe, list[RewardModel]], Iterator[RoleRequest]]] = {
    REFERENCE: _reference,
    TEACHER: _teacher,
    CRITIC: _critic,
    "reward": _rewards,
}


def section_of(role: str) -> str:
    """The key of `ROLES` that a role belongs to."""
    return role.split()[0]


def reward_role(reward: RewardModel) -> str:
    """The name of a reward model's role."""
    return f"reward {reward.settings.title}"


def _start_of(
    role: ReferenceSettings | TeacherSettings | CriticSettings, policy: ModelSettings
) -> ModelSettings:
    if role.path is None:
        return policy.model_copy(update={"revision": role.revision or policy.revision})
    return policy.model_copy(update={"path": role.path, "revision": role.revision})
