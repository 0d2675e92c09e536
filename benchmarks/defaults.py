"""The product's learner and engine at their default settings, for the roofline estimate and the GPU check."""

from typing import Any

import numpy as np
from torch import nn

from benchmarks.workload import Workload
from rlhf.algorithms.minibatches import policy_objective
from rlhf.algorithms.objective import Minibatch
from rlhf.episode import Episode, Reply
from rlhf.generation.generator import load_generator
from rlhf.generation.interface import Engine, EngineSpec
from rlhf.learning.learner import Learner
from rlhf.models.role import RoleSpec
from rlhf.recipe.schema import Recipe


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


def make_engine(recipe: Recipe, learner: Learner, workload: Workload) -> Engine:
    """With a copy of the model of its own, as in a run that colocates it with the learner."""
    policy, longest = learner.roles["policy"].spec, workload.prompt_tokens[1] + workload.max_new_tokens
    return load_generator(EngineSpec("native", policy, recipe.rollout, longest, shares_devices=True))._engine


async def wake_with_weights(engine: Engine, learner: Learner, version: int) -> None:
    await engine.wake()
    buckets = learner.buckets("policy", 2**40)
    await engine.load_weights(learner.weights("policy", version, buckets, 0))


def policy_minibatch(recipe: Recipe, workload: Workload) -> Minibatch:
    """Every episode has an advantage, so none is left out."""
    episodes, random = [], np.random.default_rng(2)
    for index, (context, length) in enumerate(zip(workload.contexts(), workload.reply_lengths, strict=True)):
        tokens, zeros = (
            random.integers(1, workload.vocabulary, length, dtype=np.int32),
            np.zeros(length, np.float32),
        )
        episode = Episode("task", *divmod(index, workload.samples))
        episode.add_turn(context, Reply(tokens, zeros, 0 * tokens, "stop"))
        episode.advantages, episode.reference_logprobs = zeros + 1, zeros
        episodes.append(episode)
    objective = policy_objective(episodes, recipe.algorithm, workload.max_new_tokens)
    assert objective is not None
    return Minibatch([objective])


def useful_flops(model: Any, workload: Workload) -> float:
    """The frozen matmuls, both ways, with each prompt once. Attention and adapters are not counted."""
    layers = (each for name, each in model.base_model.named_modules() if "lora_" not in name)
    body = sum(each.weight.numel() for each in layers if isinstance(each, nn.Linear))
    sampled = sum(workload.reply_lengths)
    prompts = sum(map(len, workload.contexts())) // workload.samples
    # No pass reads the last token of a reply.
    computed = prompts + sampled - len(workload.reply_lengths)
    return 4 * (body * computed + model.get_output_embeddings().weight.numel() * sampled)
