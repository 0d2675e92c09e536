"""Everything that can be read and checked before any weights load. `rlhf check` stops here."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path

from rlhf.data.chat import Renderer
from rlhf.data.prompts import LengthLimit, PromptSet, load_prompts
from rlhf.errors import InputError
from rlhf.generation.interface import Sampling
from rlhf.models.adapters import check_targets
from rlhf.models.description import ModelDescription, build_skeleton, describe_model
from rlhf.recipe.schema import Recipe, RolloutSettings
from rlhf.rewards.scorer import Reward, check_rewards


@dataclass(frozen=True)
class Workload:
    """Prompts, and how to sample for them."""

    prompts: PromptSet
    samples_per_prompt: int
    sampling: Sampling


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    renderer: Renderer
    rewards: list[Reward]
    training: Workload
    evaluations: dict[str, Workload]

    def describe(self) -> list[str]:
        recipe, rollout, train = self.recipe, self.recipe.rollout, self.recipe.train
        lora, episodes = recipe.model.lora, rollout.episodes_per_step
        updates = train.epochs * math.ceil(episodes / (train.minibatch_episodes or episodes))
        passes = train.steps * rollout.prompts_per_step / len(self.training.prompts.prompts)
        rewards = (f"{reward.settings.weight:g} x {reward.settings.label}" for reward in self.rewards)
        departures = " ".join(f"{k}={v}" for k, v in recipe.algorithm.departures_from_preset().items())
        rows = [
            ("model", f"{recipe.model.path}, " + (f"LoRA rank {lora.rank}" if lora else "all weights")),
            ("template", "none, prompts are raw text" if self.renderer.template is None else "chat"),
            ("train", _describe_prompts(self.training.prompts)),
            *((f"eval {name}", _describe_prompts(each.prompts)) for name, each in self.evaluations.items()),
            ("reward", " + ".join(rewards)),
            ("algorithm", recipe.algorithm.name + (f", but with {departures}" if departures else "")),
            ("rate", f"{train.learning_rate:g}, {train.schedule}"),
            (
                "each step",
                f"{rollout.prompts_per_step} prompts x {rollout.samples_per_prompt} samples = "
                f"{episodes} episodes of up to {rollout.max_new_tokens} new tokens",
            ),
            (
                "in all",
                f"{train.steps} steps, {train.steps * updates} optimiser updates, "
                f"{passes:.2g} passes over the data",
            ),
            ("output", recipe.output_dir),
        ]
        return [f"{name:<10} {text}" for name, text in rows]


def make_plan(recipe: Recipe) -> Plan:
    rewards = [Reward.load(settings) for settings in recipe.rewards]
    model = describe_model(recipe.model)
    renderer, rollout = Renderer(model.tokenizer, recipe.data), recipe.rollout
    if recipe.model.lora and recipe.model.lora.target_modules:
        check_targets(build_skeleton(recipe.model, model), recipe.model.lora.target_modules)
    stop_ids = _stop_ids(model, rollout)

    def load(path: str, sampling: Sampling, first: int | None = None) -> PromptSet:
        limit = _prompt_limit(model.context_length, rollout, sampling.max_new_tokens)
        prompts = load_prompts(Path(path), recipe.data, renderer, limit, first)
        for prompt in prompts.prompts:
            if prompt.token_ids.max() >= model.embedding_count:
                raise InputError(
                    f"{prompt.task.origin} has a token that the model lacks. Check its tokenizer."
                )
        return prompts

    sampling = Sampling(rollout.max_new_tokens, rollout.temperature, None, 1.0, stop_ids, tuple(rollout.stop))
    training = Workload(load(recipe.data.train, sampling), rollout.samples_per_prompt, sampling)
    evaluations = {}
    for name, settings in recipe.eval.sets.items():
        stated = settings.model_dump(
            include={"max_new_tokens", "temperature", "top_k", "top_p"}, exclude_none=True
        )
        own = dataclasses.replace(sampling, **stated)
        evaluations[name] = Workload(
            load(settings.path, own, settings.limit), settings.samples_per_prompt, own
        )
    workloads = [training, *evaluations.values()]
    check_rewards(rewards, [[prompt.task for prompt in each.prompts.prompts] for each in workloads])
    return Plan(recipe, renderer, rewards, training, evaluations)


def _stop_ids(model: ModelDescription, rollout: RolloutSettings) -> frozenset[int]:
    if unknown := [token for token in rollout.stop_token_ids if token >= model.vocabulary_size]:
        raise InputError(
            f"rollout.stop_token_ids: {unknown[0]} is past the model's {model.vocabulary_size} ids."
        )
    return frozenset() if rollout.ignore_eos else model.stop_ids | frozenset(rollout.stop_token_ids)


def _prompt_limit(context_length: int | None, rollout: RolloutSettings, max_new_tokens: int) -> LengthLimit:
    """The tightest of the limits on a prompt."""
    limits = []
    if rollout.max_prompt_tokens is not None:
        limits.append(LengthLimit(rollout.max_prompt_tokens, "Raise rollout.max_prompt_tokens"))
    if rollout.max_episode_tokens is not None:
        limits.append(LengthLimit(rollout.max_episode_tokens - 1, "Raise rollout.max_episode_tokens"))
    capacities = {
        "The model's context": (context_length, "Shorten the prompt, lower max_new_tokens"),
        "The generator's cache": (rollout.cache_tokens, "Raise rollout.cache_tokens"),
    }
    for name, (capacity, fix) in capacities.items():
        if capacity is not None and (rollout.max_episode_tokens or math.inf) > capacity:
            reason = (
                f"{name} holds {capacity} tokens, and max_new_tokens takes {max_new_tokens} of them. {fix}"
            )
            limits.append(LengthLimit(max(capacity - max_new_tokens, 0), reason))
    return min(limits, key=lambda limit: limit.tokens)


def _describe_prompts(prompts: PromptSet) -> str:
    longest = max(len(prompt.token_ids) for prompt in prompts.prompts)
    answer = f"answer from '{prompts.columns.answer}'" if prompts.columns.answer else "no answer column"
    dropped = f"; {prompts.dropped} left out as too long" if prompts.dropped else ""
    return (
        f"{prompts.path.name}: {len(prompts.prompts)} prompts of up to {longest} tokens "
        f"from '{prompts.columns.prompt}', {answer}{dropped}"
    )
