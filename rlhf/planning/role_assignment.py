"""Which roles a recipe needs, and which of them share a backbone and so a worker group."""

from dataclasses import dataclass
from functools import cached_property

from rlhf.errors import InputError
from rlhf.models.adapters import SCALAR_HEADS, check_plain, check_targets, whole_modules
from rlhf.models.description import ModelDescription, build_skeleton, describe_model
from rlhf.models.loading import check_quantization
from rlhf.models.role import RoleSpec
from rlhf.models.source import Location, find_source
from rlhf.models.traits import Traits
from rlhf.planning.role_table import ROLES, main_role, reward_role, section_of
from rlhf.recipe.models import ModelSettings
from rlhf.recipe.requirements import REFERENCE
from rlhf.recipe.schema import Recipe
from rlhf.rewards.reward_model import RewardModel


@dataclass(frozen=True)
class RoleAssignment:
    """Which roles share the policy's backbone, and which get workers of their own."""

    shared: list[RoleSpec]  # on one backbone; the first is the role that the run is for
    separate: list[RoleSpec]  # each on a backbone of its own
    classifiers: list[RewardModel]
    context_length: int | None  # the shortest among the models that read the policy's tokens
    traits: Traits  # of the main role's model

    @property
    def main(self) -> RoleSpec:
        return self.shared[0]

    @property
    def backbones(self) -> dict[str, list[RoleSpec]]:
        """The roles on each backbone, by the name of the first."""
        return {specs[0].name: specs for specs in (self.shared, *([each] for each in self.separate))}

    @cached_property
    def reward_on_reference(self) -> str | None:
        """The reward role that is only another head on the reference, as after `hydra_sft`."""
        frozen = {
            spec.name: Location(spec.model.path, spec.model.revision or "main")
            for spec in self.shared
            if spec.training is None and spec.decay == 1
        }
        rewards = [name for name in frozen if section_of(name) == "reward" and REFERENCE in frozen]
        return next((name for name in rewards if frozen[name].same_as(frozen[REFERENCE])), None)

    def __str__(self) -> str:
        together = ", ".join(spec.name for spec in self.shared) + " on one backbone" * bool(self.shared[1:])
        alone = [spec.name for spec in self.separate] + [reward_role(each) for each in self.classifiers]
        return "; ".join([together, *(f"{name} in a worker of its own" for name in alone)])


def assign_roles(recipe: Recipe, model: ModelDescription, reward_models: list[RewardModel]) -> RoleAssignment:
    """Checks the model of each role in `ROLES`, and puts it on the policy's backbone where it can be."""
    check_quantization(recipe.model)
    main = main_role(recipe)
    _check_start(main, model, "model")
    _check_uses(recipe, traits := Traits.of(recipe.model, model))
    if main.head_from and not describe_model(main.head_from).source.base.same_as(model.source.base):
        raise InputError(
            f"critic: the head of '{main.head_from.path}' was made for another base. Remove 'path'."
        )
    shared, separate, contexts = [main], list[RoleSpec](), [model.context_length]
    for request in [each for requests in ROLES.values() for each in requests(recipe, reward_models)]:
        spec, section, asked = request.spec, request.key, request.placement
        own = model if spec.model == recipe.model else describe_model(spec.model)
        _check_start(spec, own, section, request.made_by)
        if spec.outputs != ("score",):  # it is given the policy's tokens
            contexts.append(own.context_length)
            if own.tokenizer.get_vocab() != model.tokenizer.get_vocab():
                raise InputError(
                    f"{section}: '{spec.model.path}' has another tokenizer. Name a model with the policy's."
                )
            if own.processor_kwargs != model.processor_kwargs:
                raise InputError(
                    f"{section}: '{spec.model.path}' was trained on images of other sizes than the policy's. "
                    f"Set model.processor_kwargs to one choice for both, such as {own.processor_kwargs}."
                )
        if asked == "auto" and getattr(recipe.cluster, section_of(spec.name), None):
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
    return RoleAssignment(shared, separate, classifiers, min(filter(None, contexts), default=None), traits)


def _check_uses(recipe: Recipe, traits: Traits) -> None:
    """Refuses a setting that would do nothing for this model."""
    model, on_tree = recipe.model, traits.plain_rows_reason is None
    for key, is_set, is_met, needed in (
        ("model.train_tower", model.train_tower, traits.takes_images, "takes images"),
        ("model.processor_kwargs", model.processor_kwargs, traits.takes_images, "takes images"),
        ("model.lora.experts", model.lora and model.lora.experts, traits.has_experts, "has fused experts"),
        (
            "rollout.routing_replay",
            recipe.rollout.routing_replay,
            traits.has_experts and on_tree,
            "has fused experts and runs on the token tree",
        ),
    ):
        if is_set and not is_met:
            raise InputError(f"{key} is for a model that {needed}, unlike '{model.path}'. Remove it.")


def _check_start(spec: RoleSpec, model: ModelDescription, section: str, made_by: str | None = None) -> None:
    source, path = model.source, spec.model.path
    trained_for = source.record.outputs if source.record else []
    if getattr(model.config, "is_encoder_decoder", False):
        raise InputError(f"{section}: '{path}' is an encoder-decoder. Name a causal language model.")
    if spec.predicts_tokens and trained_for and "logprobs" not in trained_for:
        raise InputError(
            f"{section}: '{path}' was trained to score text, not to write it. Name a language model."
        )
    if made_by and spec.outputs[0] not in trained_for:
        raise InputError(
            f"{section}: '{path}' has no trained value head. Name the final/ of a {made_by} run."
        )
    if source.adapter is not None:
        check_plain(source)
        asked = spec.model.lora.modules_to_save if spec.training and spec.model.lora else []
        if lacking := [
            e
            for e in asked
            if e not in SCALAR_HEADS and not any(f".{own}".endswith(f".{e}") for own in whole_modules(source))
        ]:
            raise InputError(
                f"{section}: '{path}' is an adapter, which goes on with its own layers, and has no whole "
                f"'{lacking[0]}'. Merge it with `rlhf export --merge` first, or remove modules_to_save."
            )
    elif spec.training and spec.model.lora:
        for key in ("target_modules", "modules_to_save"):
            if names := [each for each in getattr(spec.model.lora, key) or () if each not in SCALAR_HEADS]:
                check_targets(build_skeleton(spec.model, model), names, f"{section}.lora.{key}")


def _why_not_shared(
    spec: RoleSpec, own: ModelDescription, policy: ModelSettings, policy_model: ModelDescription
) -> str | None:
    if policy.lora is None or spec.model.lora is None:
        return "training all weights leaves no frozen backbone"
    if whole_modules(policy_model.source, policy.lora) or whole_modules(
        own.source, spec.model.lora if spec.training else None
    ):
        return "modules_to_save leaves no frozen backbone"
    if not own.source.base.same_as(policy_model.source.base):
        kind = "an adapter for another base" if own.source.adapter else "another model"
        return f"it is {kind}: '{own.source.base.path}', not '{policy_model.source.base.path}'"
    if own.processor_kwargs != policy_model.processor_kwargs:
        return "it was trained with other processor_kwargs"
    return None
