"""vLLM's engine options, from the recipe."""

from typing import Any, get_args

import torch
from peft import LoraConfig
from vllm.config.lora import MaxLoRARanks

from rlhf.errors import InputError
from rlhf.generation.interface import VLLM_CPU_CACHE_BYTES, EngineSpec
from rlhf.generation.vllm.receiver import BACKEND, Receiver
from rlhf.models.description import ModelDescription


def engine_options(spec: EngineSpec, model: ModelDescription, adapter: LoraConfig | None) -> dict[str, Any]:
    settings, source, on_gpu = spec.policy.model, model.source, torch.cuda.is_available()
    options: dict[str, Any] = {
        "model": source.base.path,
        "revision": source.base.revision,
        "tokenizer": source.tokenizer.path,
        "tokenizer_revision": source.tokenizer.revision,
        "trust_remote_code": settings.trust_remote_code,
        "dtype": settings.dtype if settings.dtype != "auto" else "bfloat16" if on_gpu else "float32",
        "generation_config": "vllm",  # nothing is inherited from the model's
        "logprobs_mode": "processed_logprobs",  # at the request's temperature
        "enable_prefix_caching": True,
        "max_model_len": spec.longest_episode,
        "max_num_seqs": spec.rollout.max_running,
        "tensor_parallel_size": spec.tensor_parallel,
        "distributed_executor_backend": "mp",
        "disable_log_stats": True,
    }
    if spec.rollout.max_staleness:
        options["scheduling_policy"] = "priority"
    if on_gpu:
        options |= {"enable_sleep_mode": spec.takes_turns, "gpu_memory_utilization": spec.memory_share}
    else:
        options |= {"enforce_eager": True, "kv_cache_memory_bytes": VLLM_CPU_CACHE_BYTES}
    if adapter is None:
        extension = f"{Receiver.__module__}.{Receiver.__name__}"
        options |= {"weight_transfer_config": {"backend": BACKEND}, "worker_extension_cls": extension}
    else:
        ranks = [rank for rank in get_args(MaxLoRARanks) if rank >= adapter.r]
        if not ranks or adapter.use_dora or adapter.rank_pattern or adapter.alpha_pattern:
            raise InputError(
                f"vLLM runs plain adapters with one rank, up to {max(get_args(MaxLoRARanks))}. "
                "Use such an adapter, or set rollout.engine=native."
            )
        options |= {"enable_lora": True, "max_lora_rank": min(ranks)}
    return options | spec.rollout.vllm
