"""Drives the product through its outer surface, at its default settings, on the device without memory."""

import asyncio
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from benchmarks.roofline.cuda import estimated_gpu
from benchmarks.roofline.layers import repeating_one_layer
from benchmarks.roofline.prices import Timeline
from benchmarks.workload import Workload
from rlhf.algorithms.minibatches import policy_objective
from rlhf.algorithms.objective import Minibatch
from rlhf.episode import Episode, Reply
from rlhf.generation.generator import load_generator
from rlhf.generation.interface import EngineSpec
from rlhf.learning.learner import Learner
from rlhf.models.role import RoleSpec
from rlhf.recipe.schema import Recipe

_VOCABULARY = 100_000


@dataclass(frozen=True)
class Estimate:
    """What some work would take."""

    timeline: Timeline
    peak_bytes: int
    work: float  # sampled tokens, or useful FLOPs

    @property
    def rate(self) -> float:
        return self.work / self.timeline.seconds


def default_recipe(model: str) -> Recipe:
    """GRPO, with only the keys that have no default."""
    return Recipe.model_validate(
        {
            "model": {"path": model},
            "algorithm": {"name": "grpo"},
            "data": {"train": "unread.jsonl"},
            "rewards": [{"function": "unread.py:reward"}],
            "output_dir": "unwritten",
        }
    )


def make_learner(recipe: Recipe) -> Learner:
    spec = RoleSpec("policy", recipe.model, ("logprobs",), recipe.train)
    return Learner([spec], recipe.train, recipe.rollout.temperature, seed=0)


def estimate_update(model: str, workload: Workload) -> Estimate:
    """Of one GRPO update, from the episodes to the optimiser's step."""
    recipe, episodes = default_recipe(model), _episodes(workload)
    objective = policy_objective(episodes, recipe.algorithm, workload.max_new_tokens)
    assert objective is not None
    with estimated_gpu() as device, repeating_one_layer(device):
        learner = make_learner(recipe)
        device.timeline, device.peak = Timeline(), device.allocated
        learner.update("policy", Minibatch([objective]), recipe.train.learning_rate)
        return Estimate(device.timeline, device.peak, _useful_flops(learner.backbone.model, workload))


def estimate_decoding(model: str, workload: Workload) -> Estimate:
    """Of a run's second step, prefill included, by an engine that takes turns with a learner on one GPU."""
    recipe = default_recipe(model)
    with estimated_gpu() as device, repeating_one_layer(device):
        learner = make_learner(recipe)
        longest = workload.prompt_tokens[1] + workload.max_new_tokens
        spec = EngineSpec(
            "native", learner.roles["policy"].spec, recipe.rollout, longest, shares_devices=True
        )
        engine = load_generator(spec)._engine

        async def step(version: int) -> int:
            await engine.wake()
            buckets = learner.buckets("policy", 2**40)
            await engine.load_weights(learner.weights("policy", version, buckets, 0, saved_form=False))
            device.timeline, device.peak = Timeline(), device.allocated
            tokens = await workload.generate(engine, _VOCABULARY, seed=version)
            await engine.sleep()
            return tokens

        tokens = [asyncio.run(step(version)) for version in (1, 2)][-1]
        return Estimate(device.timeline, device.peak, tokens)


def _episodes(workload: Workload) -> list[Episode]:
    episodes, random = [], np.random.default_rng(2)
    for index, (context, length) in enumerate(
        zip(workload.contexts(_VOCABULARY), workload.reply_lengths, strict=True)
    ):
        tokens, zeros = random.integers(1, _VOCABULARY, length, dtype=np.int32), np.zeros(length, np.float32)
        episode = Episode("task", *divmod(index, workload.samples))
        episode.add_turn(context, Reply(tokens, zeros, 0 * tokens, "stop"))
        episode.advantages, episode.reference_logprobs = zeros + 1, zeros
        episodes.append(episode)
    return episodes


def _useful_flops(model: Any, workload: Workload) -> float:
    """The frozen matmuls, both ways, with each prompt once. Attention and adapters are not counted."""
    layers = (each for name, each in model.base_model.named_modules() if "lora_" not in name)
    body = sum(each.weight.numel() for each in layers if isinstance(each, nn.Linear))
    sampled = sum(workload.reply_lengths)
    prompts = sum(map(len, workload.contexts(_VOCABULARY))) // workload.samples
    # No pass reads the last token of a reply.
    computed = prompts + sampled - len(workload.reply_lengths)
    return 4 * (body * computed + model.get_output_embeddings().weight.numel() * sampled)
