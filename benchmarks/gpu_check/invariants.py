"""The invariants on this machine's device, against the stock eager model in fp32."""

import asyncio
from pathlib import Path
from typing import Any, Literal

import numpy as np
import peft
import torch
import transformers
from torch import Tensor

from rlhf.algorithms.methods.supervised import cross_entropy
from rlhf.algorithms.objective import Minibatch, Objective
from rlhf.episode import Episode
from rlhf.generation.interface import Request, Sampling
from rlhf.generation.native.engine import NativeEngine
from rlhf.learning.learner import Learner
from rlhf.models.backbone import Backbone
from rlhf.models.fast_paths import noise, relative_error
from rlhf.models.role import Role, RoleSpec
from rlhf.recipe.models import ModelSettings
from rlhf.recipe.train import TrainSettings

Dtype = Literal["auto", "float32", "bfloat16"]
TEMPERATURE = 0.8
_BOUNDS = {"float32": (1e-3, 1e-3), "bfloat16": (0.1, 0.15)}  # on log-probabilities, and on gradients


def make_learner(model: str, dtype: Dtype, **train: Any) -> Learner:
    """Its adapter is not zero."""
    spec = RoleSpec("policy", ModelSettings(path=model, dtype=dtype), ("logprobs",), TrainSettings(**train))
    learner = Learner([spec], TrainSettings(**train), TEMPERATURE, seed=0)
    for seed, weight in enumerate(learner.roles["policy"].trainable.values()):
        weight.detach().add_(noise(weight, *weight.shape, seed=seed), alpha=0.02)
    return learner


def imitation_of(episodes: list[Episode]) -> Minibatch:
    weights = {(each,): 1.0 for each in episodes}
    return Minibatch([Objective("sft", frozenset({"logprobs"}), cross_entropy, dict(weights.items()))])


def check_invariants(
    model: str, dtype: Literal["float32", "bfloat16"], scratch: Path
) -> list[tuple[str, float, float]]:
    """Each with what was found, and its bound."""
    learner, (near, alike) = make_learner(model, dtype), _BOUNDS[dtype]
    episodes, stock = asyncio.run(_sample(learner)), _stock_twin(learner, model, scratch / dtype)
    expected = torch.cat([_stock_logprobs(stock, each) for each in episodes])
    (-expected.sum()).backward()
    gradient = torch.cat([weight.grad.flatten() for weight in stock.parameters() if weight.requires_grad])

    def gap(rows: list[Any]) -> float:
        return float(np.abs(np.concatenate(rows) - expected.detach().cpu().numpy()).mean())

    found = [
        ("sampler's log-probabilities", gap([each.sampler_logprobs for each in episodes]), near),
        ("learner's log-probabilities", gap(learner.forward_only("policy", episodes, "logprobs")), near),
    ]
    for tokens, checkpointing in ((10_000, False), (300, True)):
        split = make_learner(model, dtype, microbatch_tokens=tokens, activation_checkpointing=checkpointing)
        split.accumulate_gradient("policy", imitation_of(episodes))
        ours = torch.cat([each.flatten() for each in split.optimizers["policy"].gradients().values()])
        found.append((f"gradient in passes of {tokens} tokens", relative_error(ours, gradient), alike))
    frozen = {
        weight: weight.clone() for weight in learner.backbone.model.parameters() if not weight.requires_grad
    }
    learner.update("policy", imitation_of(episodes), learning_rate=0.01)
    return [
        *found,
        ("frozen weights that changed", sum(not torch.equal(*pair) for pair in frozen.items()), 0),
    ]


async def _sample(learner: Learner) -> list[Episode]:
    """The replies cross the first padded length of a graph, and end at different times."""
    spec, random = learner.roles["policy"].spec, np.random.default_rng(0)
    engine = NativeEngine(Role(Backbone(spec.model), spec, seed=0), cache_tokens=4096, max_running=64)
    buckets = learner.buckets("policy", 2**30)
    await engine.load_weights(learner.weights("policy", 1, buckets, 0))
    prompts = [random.integers(1, 500, size=length, dtype=np.int32) for length in (5, 120, 200)]
    requests = [Request(prompts[seed % 3], Sampling(4 + 3 * seed, TEMPERATURE), seed) for seed in range(12)]
    episodes = [Episode("task", seed % 3, seed) for seed in range(12)]
    replies = await asyncio.gather(*map(engine.generate, requests))
    for episode, request, reply in zip(episodes, requests, replies, strict=True):
        episode.add_turn(request.context, reply)
    return episodes


def _stock_twin(learner: Learner, model: str, folder: Path) -> Any:
    folder.mkdir()
    learner.save_model("policy", folder, False, {})
    base = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager"
    )
    return peft.PeftModel.from_pretrained(base, folder, is_trainable=True).eval().to(learner.backbone.device)


def _stock_logprobs(model: Any, episode: Episode) -> Tensor:
    tokens = torch.tensor(episode.sequences[0].token_ids, device=model.device).long()
    logprobs = (model(input_ids=tokens[None]).logits[0, :-1] / TEMPERATURE).log_softmax(-1)
    return logprobs.gather(-1, tokens[1:, None])[-episode.action_count :, 0]
