"""vLLM's engine options, from the recipe."""

from typing import Any, get_args

import torch
from peft import LoraConfig
from peft.tuners.tuners_utils import check_target_module_exists
from torch import nn
from vllm import AsyncEngineArgs
from vllm.config.lora import MaxLoRARanks
from vllm.platforms import current_platform

from rlhf.errors import InputError
from rlhf.generation.interface import VLLM_CPU_CACHE_BYTES, EngineSpec
from rlhf.generation.vllm.receiver import BACKEND, WorkerExtension
from rlhf.models.description import ModelDescription, build_skeleton, has_tower
from rlhf.models.experts import expert_weights, fused_experts
from rlhf.recipe.models import ModelSettings

_EMBEDDING_ADAPTERS = "enable_lora_embedding_modules"


def adapter_config(settings: ModelSettings, model: ModelDescription) -> LoraConfig | None:
    """The policy's adapter, or None where all weights are trained."""
    if (lora := settings.lora) is None:
        return None
    experts = expert_weights(build_skeleton(settings, model)) if lora.experts else None
    return model.source.adapter or LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.target_modules, target_parameters=experts
    )


def engine_options(spec: EngineSpec, model: ModelDescription, adapter: LoraConfig | None) -> dict[str, Any]:
    """The keyword arguments for vLLM's engine."""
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
        "distributed_executor_backend": "mp" if spec.tensor_parallel > 1 else "uni",  # never Ray's
        "disable_log_stats": True,
    }
    if has_tower(model.config):
        options |= {
            "mm_processor_kwargs": model.processor_kwargs,
            "limit_mm_per_prompt": {"video": 0, "audio": 0},
        }
    needs_triton = spec.rollout.routing_replay or (adapter and fused_experts(build_skeleton(settings, model)))
    if needs_triton and not on_gpu:
        raise InputError(
            "vLLM runs a mixture of experts with an adapter or with routing replay only on a GPU. "
            "Set rollout.engine=native."
        )
    if spec.rollout.routing_replay:
        options["enable_return_routed_experts"] = True
    if spec.rollout.max_staleness:
        options["scheduling_policy"] = "priority"
    if on_gpu:
        share = spec.memory_share(current_platform.get_device_total_memory())  # with no CUDA context here
        options |= {"enable_sleep_mode": spec.alternates, "gpu_memory_utilization": share}
    else:
        options |= {"enforce_eager": True, "kv_cache_memory_bytes": VLLM_CPU_CACHE_BYTES}
    if adapter is None:
        extension = f"{WorkerExtension.__module__}.{WorkerExtension.__name__}"
        options |= {"weight_transfer_config": {"backend": BACKEND}, "worker_extension_cls": extension}
    else:
        ranks = [rank for rank in get_args(MaxLoRARanks) if rank >= adapter.r]
        if not ranks or adapter.use_dora or adapter.rank_pattern or adapter.alpha_pattern:
            raise InputError(
                f"vLLM runs plain adapters with one rank, up to {max(get_args(MaxLoRARanks))}. "
                "Use such an adapter, or set rollout.engine=native."
            )
        if settings.train_tower:
            raise InputError("vLLM would ignore an adapter on the vision tower. Set rollout.engine=native.")
        options |= {"enable_lora": True, "max_lora_rank": min(ranks)}
        if adapter.target_parameters:  # peft's layout for fused experts, which only some models take unasked
            options["enable_mixed_moe_lora_format"] = True
        # From 0.35, vLLM passes over such adapters unless asked. Asking limits the size of the vocabulary.
        if hasattr(AsyncEngineArgs, _EMBEDDING_ADAPTERS):
            options[_EMBEDDING_ADAPTERS] = _adapts_embeddings(settings, model, adapter)
    return options | spec.rollout.vllm


def _adapts_embeddings(settings: ModelSettings, model: ModelDescription, adapter: LoraConfig) -> bool:
    """Whether the adapter is on the input embeddings or the output layer, whatever their names are."""
    if not adapter.target_modules:
        return False
    skeleton = build_skeleton(settings, model)
    return any(
        check_target_module_exists(adapter, name)
        for name, module in skeleton.named_modules()
        if isinstance(module, nn.Embedding) or module is skeleton.get_output_embeddings()
    )
