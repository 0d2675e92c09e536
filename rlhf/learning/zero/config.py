"""DeepSpeed's configuration, from a role's section of `cluster`."""

from typing import Any

import torch

from rlhf.models.backend import Trained
from rlhf.models.shards import full_shape
from rlhf.recipe.cluster import LearnerSettings
from rlhf.recipe.presets import merge

BUCKET_VALUES = 50_000_000  # DeepSpeed's own buffers are ten times this
_LEAST_KEPT_WHOLE = 100_000  # DeepSpeed's default
_MAX_KEPT_WHOLE = 2**21  # above it, a large base's own matrices would stay whole too


def deepspeed_config(settings: LearnerSettings, trained: list[Trained]) -> dict[str, Any]:
    """Its bf16 mode goes by the trained weights. Adapters are fp32 whatever their base is."""
    named = [pair for each in trained for pair in each.weights.items()]
    in_bf16 = any(weight.dtype == torch.bfloat16 for _, weight in named)
    trained_values = sum(full_shape(weight).numel() for _, weight in named)
    adapters = [full_shape(weight).numel() for name, weight in named if ".lora_" in name]
    bucket = min(BUCKET_VALUES, 2 * trained_values + 1024) // 4 * 4  # an adapter needs no large one
    zero: dict[str, Any] = {
        "stage": settings.zero_stage,
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": bucket,
        "sub_group_size": 2 * BUCKET_VALUES,
        # A weight that is kept for its next use would make a small model whole.
        "stage3_max_reuse_distance": 0,
        # Weights up to this size stay whole, so adapters are gathered once an update and not in every pass.
        "stage3_param_persistence_threshold": max(
            [_LEAST_KEPT_WHOLE, *(n for n in adapters if n <= _MAX_KEPT_WHOLE)]
        ),
    }
    if settings.offload_optimizer and trained_values:
        zero["offload_optimizer"] = {"device": "cpu"}
    if settings.offload_parameters:
        zero["offload_param"] = {"device": "cpu"}
    config = {
        # Losses arrive with their final weights, and we mark the last pass of an update ourselves.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "bf16": {"enabled": in_bf16, "check_grad_overflow": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler
    }
    return merge(config, settings.deepspeed)
