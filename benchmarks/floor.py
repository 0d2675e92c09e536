"""The least time that a step could take here: its matrix arithmetic at this machine's best rate."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.shapes import Shape


def step_flops(model: str, shape: Shape) -> float:
    """One pass to generate and two to train, over distinct tokens; the head only where a token is sampled."""
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    body = sum(
        layer.weight.numel() for layer in skeleton.base_model.modules() if isinstance(layer, nn.Linear)
    )
    head = skeleton.get_output_embeddings().weight.numel()
    return 3 * 2 * (body * shape.distinct_tokens + head * shape.sampled_tokens)


def attention_flops(model: str, shape: Shape) -> float:
    """Two products for each token and ancestor, to generate and again to train, and four for the gradient."""
    config, prompt, reply = AutoConfig.from_pretrained(model), shape.prompt_tokens, shape.response_tokens
    pairs = shape.prompts * prompt**2 / 2 + shape.sampled_tokens * (prompt + reply / 2)
    return 8 * 2 * pairs * config.hidden_size * config.num_hidden_layers


def update_flops(model: str, shape: Shape) -> float:
    """Frozen weights have no gradient, and neither the adapters nor anything computed twice is counted."""
    return step_flops(model, shape) * 2 / 3 + attention_flops(model, shape) * 6 / 8


def best_flops_per_second() -> float:
    """The fastest fp32 product found, over several sizes and both of torch's CPU libraries."""
    rates = []
    for rows in (128, 512, 2048):
        inputs, weight = torch.randn(rows, 576), torch.randn(1536, 576)
        products = [partial(nn.functional.linear, inputs, weight)]
        if torch.backends.mkldnn.is_available():
            packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
            products.append(partial(torch.ops.mkldnn._linear_pointwise, inputs, packed, None, "none", [], ""))
        rates += [2 * rows * weight.numel() / _best_seconds(product) for product in products]
    return max(rates)


def _best_seconds(work: Callable[[], object], rounds: int = 5, repeats: int = 20) -> float:
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        times.append((time.perf_counter() - start) / repeats)
    return min(times)
