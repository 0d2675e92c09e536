"""Which roles a recipe needs, and which of them share a backbone and so a worker group."""

from dataclasses import dataclass

from rlhf.algorithms.critics import critic_design
from rlhf.algorithms.methods.base import CRITIC, POLICY, REFERENCE
from rlhf.algorithms.objective import Output
from rlhf.errors import InputError
from rlhf.models.adapters import check_plain, check_targets
from rlhf.models.description import ModelDescription, build_skeleton, describe_model
from rlhf.models.loading import check_quantization
from rlhf.models.role import RoleSpec
from rlhf.models.source import find_source
from rlhf.recipe.models import CriticSettings, ModelSettings, ReferenceSettings
from rlhf.recipe.schema import Recipe
from rlhf.rewards.reward_model import RewardModel

# The role that a stage trains, where that is not a plain policy.
_TRAINED: dict[str, tuple[str, tuple[Output, ...]]] = {
    "reward_model": ("reward_model", ("score",)),
    "value_model": ("value_model", ("values",)),
    "success_model": ("success_model", ("head",)),
    "hydra_sft": (POLICY, ("logprobs", "score")),
}


@dataclass(frozen=True)
class RoleAssignment:
    """Which roles share the policy's backbone, and which get workers of their own."""

    shared: list[RoleSpec]  # on one backbone; the first is the role that the run is for
    separate: list[RoleSpec]  # each on a backbone of its own
    classifiers: list[RewardModel]
    context_length: int | None  # the shortest among the models that read the policy's tokens

    @property
    def main(self) -> RoleSpec:
        return self.shared[0]

    def __str__(self) -> str:
        together = ", ".join(spec.name for spec in self.shared) + (
            " on one backbone" if self.shared[1:] else ""
        )
        alone = [spec.name for spec in self.separate] + [reward_role(each) for each in self.classifiers]
        return "; ".join([together, *(f"{name} in a worker of its own" for name in alone)])


def reward_role(reward: RewardModel) -> str:
    return f"reward {reward.settings.title}"


def main_role(recipe: Recipe) -> RoleSpec:
    critic = recipe.critic
    if critic is not None and critic.placement == "joint":
        start, head = _start_of(critic, recipe.model), critic_design(recipe.algorithm, critic).head
        return RoleSpec(POLICY, recipe.model, ("logprobs", "values"), recipe.train, start, head)
    name, outputs = _TRAINED.get(recipe.algorithm.name, (POLICY, ("logprobs",)))
    # The policy's schedule begins when the critic has warmed up.
    steps = recipe.train.steps - (critic.warmup_steps if critic else 0)
    return RoleSpec(name, recipe.model, outputs, recipe.train.model_copy(update={"steps": steps}))


def assign_roles(recipe: Recipe, model: ModelDescription, reward_models: list[RewardModel]) -> RoleAssignment:
    check_quantization(recipe.model)
    main = main_role(recipe)
    _check_start(main, model, "model")
    if main.head_from and not describe_model(main.head_from).source.base.same_as(model.source.base):
        raise InputError(
            f"critic: the head of '{main.head_from.path}' was made for another base. Remove 'path'."
        )
    shared, separate, contexts = [main], list[RoleSpec](), [model.context_length]
    for spec, section, asked in _other_roles(recipe, reward_models):
        own = model if spec.model == recipe.model else describe_model(spec.model)
        _check_start(spec, own, section)
        if spec.outputs != ("score",):  # it is given the policy's tokens
            contexts.append(own.context_length)
            if own.tokenizer.get_vocab() != model.tokenizer.get_vocab():
                raise InputError(
                    f"{section}: '{spec.model.path}' has another tokenizer. Name a model with the policy's."
                )
        if asked == "auto" and getattr(recipe.cluster, spec.name.split()[0], None):
            asked = "separate"  # it has been given workers
        obstacle = _why_not_shared(spec, own, recipe.model, model)
        if obstacle and asked == "backbone":
            raise InputError(
                f"{section}: cannot share the policy's backbone, because {obstacle}. Remove its 'placement'."
            )
        (separate if obstacle or asked == "separate" else shared).append(spec)
    starts = [spec.model for spec in (*shared, *separate)] + [each.model for each in reward_models]
    for path, revision in {(each.path, each.revision) for each in [*starts, main.head_from] if each}:
        find_source(path, revision).verify()
    classifiers = [reward for reward in reward_models if not reward.trained_here]
    return RoleAssignment(shared, separate, classifiers, min(filter(None, contexts), default=None))


def _other_roles(recipe: Recipe, reward_models: list[RewardModel]) -> list[tuple[RoleSpec, str, str]]:
    """Each with its section of the recipe, and the placement that is asked for there."""
    others: list[tuple[RoleSpec, str, str]] = []
    if recipe.algorithm.has_reference:
        spec = RoleSpec(REFERENCE, _start_of(recipe.reference, recipe.model), ("logprobs",))
        others.append((spec, "reference", recipe.reference.placement))
    if recipe.critic is not None and recipe.critic.placement != "joint":
        others.append((_critic(recipe, recipe.critic), "critic", recipe.critic.placement))
    for reward in reward_models:
        if reward.trained_here:
            spec = RoleSpec(reward_role(reward), reward.model, ("score",))
            others.append((spec, f"rewards ('{reward.settings.title}')", reward.settings.placement))
        elif reward.settings.placement == "backbone":
            raise InputError(
                f"Only a reward model trained by rlhf can share the policy's backbone, unlike "
                f"'{reward.settings.model}'. Remove its 'placement'."
            )
    return others


def _start_of(role: ReferenceSettings | CriticSettings, policy: ModelSettings) -> ModelSettings:
    if role.path is None:
        return policy.model_copy(update={"revision": role.revision or policy.revision})
    return policy.model_copy(update={"path": role.path, "revision": role.revision})


def _critic(recipe: Recipe, critic: CriticSettings) -> RoleSpec:
    model = _start_of(critic, recipe.model)
    if recipe.algorithm.critic_kind == "frozen":
        return RoleSpec(CRITIC, model, ("head" if recipe.algorithm.name == "direct_advantage" else "values",))
    model = model.model_copy(
        update={"lora": critic.lora, "quantization": model.quantization if critic.lora else None}
    )
    rate = recipe.train.learning_rate if critic.learning_rate is None else critic.learning_rate
    training = recipe.train.model_copy(update={"learning_rate": rate, "max_grad_norm": critic.max_grad_norm})
    return RoleSpec(CRITIC, model, ("values",), training, head=critic_design(recipe.algorithm, critic).head)


def _check_start(spec: RoleSpec, model: ModelDescription, section: str) -> None:
    source, path = model.source, spec.model.path
    trained_for = source.record.outputs if source.record else []
    if getattr(model.config, "is_encoder_decoder", False):
        raise InputError(f"{section}: '{path}' is an encoder-decoder. Name a causal language model.")
    if spec.predicts_tokens and trained_for and "logprobs" not in trained_for:
        raise InputError(
            f"{section}: '{path}' was trained to score text, not to write it. Name a language model."
        )
    if spec.name == CRITIC and spec.training is None and spec.outputs[0] not in trained_for:
        stage = next(name for name, (_, outputs) in _TRAINED.items() if outputs == spec.outputs)
        raise InputError(f"{section}: '{path}' has no trained value head. Name the final/ of a {stage} run.")
    if source.adapter is not None:
        check_plain(source)
    elif spec.training and spec.model.lora and spec.model.lora.target_modules:
        check_targets(build_skeleton(spec.model, model), spec.model.lora.target_modules, section)


def _why_not_shared(
    spec: RoleSpec, own: ModelDescription, policy: ModelSettings, policy_model: ModelDescription
) -> str | None:
    if policy.lora is None or spec.model.lora is None:
        return "training all weights leaves no frozen backbone"
    if not own.source.base.same_as(policy_model.source.base):
        kind = "an adapter for another base" if own.source.adapter else "another model"
        return f"it is {kind}: '{own.source.base.path}', not '{policy_model.source.base.path}'"
    return None
