"""Measurements in this process, on its device."""

import gc
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.gpu_check.invariants import imitation_of, make_learner
from rlhf.episode import Episode, Reply
from rlhf.models.attention.interface import AttentionLayer
from rlhf.models.attention.tree import build_tree
from rlhf.models.backbone import Backbone
from rlhf.models.flops import rated_flops


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """After one call to warm up."""
    ends = []
    for count in (1, repeats):
        for _ in range(count):
            work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        ends.append(time.perf_counter())
    return (ends[1] - ends[0]) / repeats


def peak_gpu_bytes() -> int:
    """Since the last call, which also frees what the work before it has left."""
    gc.collect()
    if not torch.cuda.is_available():
        return 0
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return peak


def peak_rate(dtype: torch.dtype, device: torch.device) -> tuple[float, str]:
    """FLOP/s, and where that figure is from."""
    if device.type == "cuda" and (rated := rated_flops(torch.cuda.get_device_name())):
        return rated, "rated"
    square = torch.randn((8192 if device.type == "cuda" else 512,) * 2, dtype=dtype, device=device)
    return 2 * len(square) ** 3 / seconds(partial(torch.mm, square, square), 10), "measured"


def long_update(model: str, tokens: int) -> tuple[float, Backbone]:
    """The seconds for two replies of that length, with activation checkpointing."""
    learner, random = make_learner(model, "auto", activation_checkpointing=True), np.random.default_rng(0)
    episodes = [Episode("task", 0, sample) for sample in range(2)]
    for episode in episodes:
        reply = random.integers(1, 500, size=tokens, dtype=np.int32)
        episode.add_turn(
            np.arange(64, dtype=np.int32), Reply(reply, np.zeros(tokens, np.float32), 0 * reply, "stop")
        )

    def update() -> None:
        if not np.isfinite(learner.update("policy", imitation_of(episodes), 1e-5).grad_norm):
            raise SystemExit("The gradient of the long replies is not finite.")

    return seconds(update), learner.backbone


def tree_over_rows(backbone: Backbone, rows: int, length: int) -> float:
    """Tree attention's time over that of torch's causal kernel, with gradients, on unrelated rows."""
    config, like = backbone.model.config, torch.empty(0, device=backbone.device, dtype=backbone.model.dtype)
    dim, tree = (
        config.hidden_size // config.num_attention_heads,
        build_tree(list(np.arange(rows * length, dtype=np.int32).reshape(rows, -1))),
    )
    heads = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
    parts = [like.new_empty(rows * length, count, dim).normal_().requires_grad_() for count in heads]
    attend, layer = (
        backbone.tree_pass.attention(tree, backbone.device),
        AttentionLayer(0, None, dim**-0.5, None),
    )

    def on_tree() -> None:
        attend(layer, parts[0], parts[1], parts[2], None).sum().backward()

    def on_rows() -> None:
        query, key, value = (part.unflatten(0, (rows, length)).transpose(1, 2) for part in parts)
        scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True).sum().backward()

    return seconds(on_tree, 5) / seconds(on_rows, 5)
