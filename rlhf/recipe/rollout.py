"""The recipe's `rollout` section: what is sampled in a step, and by which engine."""

from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import model_validator

from rlhf.recipe.section import Count, Positive, Section, Text, Whole

EngineName = Literal["native", "vllm"]
DEFAULT_CACHE_TOKENS = 32768  # on a CPU, and the longest native episode unless `cache_tokens` is set

# With any of these changed, vLLM would sample from something other than the policy, or say so wrongly.
_VLLM_OWN = {
    *("model", "revision", "tokenizer", "dtype", "quantization", "hf_overrides", "load_format", "seed"),
    *("logprobs_mode", "generation_config", "override_generation_config", "logits_processors"),
    *("speculative_config", "enable_lora", "max_lora_rank", "lora_target_modules", "enable_sleep_mode"),
    *("worker_extension_cls", "weight_transfer_config", "distributed_executor_backend"),
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "scheduling_policy"),
    "enable_lora_embedding_modules",
}
# These change what is sampled unless they are off (null, false, empty or `auto`), or have a value named here.
_VLLM_ALTERING: dict[str, tuple[str, ...]] = {
    # Other tokens: a draft's, a watermark's, or not all of the vocabulary.
    **dict.fromkeys(("spec_method", "spec_model", "spec_tokens", "diffusion_config"), ()),
    **dict.fromkeys(("watermark_config", "masked_token_ids"), ()),
    # Other weights, or other code.
    **dict.fromkeys(("model_weights", "hf_config_path", "model_share_config", "default_mm_loras"), ()),
    **dict.fromkeys(("code_revision", "model_class_overrides", "worker_cls"), ()),
    **dict.fromkeys(("disable_sliding_window", "attention_config.use_non_causal"), ()),
    "runner": ("generate",),
    "convert": ("none",),
    "config_format": ("hf",),
    # Rounding that the learner does not do.
    **dict.fromkeys(("quantization_config", "attention_config.use_prefill_query_quantization"), ()),
    **dict.fromkeys(("kv_cache_dtype", "lora_dtype"), ("bfloat16",)),
    **dict.fromkeys(("mamba_cache_dtype", "mamba_ssm_cache_dtype"), ("float32",)),
    # Keys and values that are kept outside the prefix cache, and so outlive a weight sync.
    **dict.fromkeys(("kv_transfer_config", "kv_offloading_size"), ()),
}


def _vllm_options(options: dict[str, Any], within: str = "") -> Iterator[tuple[str, Any]]:
    """Each option under its dotted name, also where it is nested or spelt as on vLLM's command line."""
    for key, value in options.items():
        name = within + str(key).lstrip("-").replace("-", "_")
        yield name, value
        if "." in name.removeprefix(within):
            yield name.partition(".")[0], {name: value}
        if isinstance(value, dict):
            yield from _vllm_options(value, f"{name}.")


class RolloutSettings(Section):
    """The recipe's settings for sampling."""

    engine: Literal["auto", EngineName] = "auto"
    """`auto` is [`vllm`](cluster.md#vllm) on GPUs, and otherwise `native`."""
    vllm: dict[str, Any] = {}
    """Passed to vLLM's engine, as in `{gpu_memory_utilization: 0.6}`. By default that one is 0.9, less
    what [learners on the same GPU](cluster.md#vllm) need. Options that would change what is sampled
    are refused."""
    routing_replay: bool = False
    """For a mixture of experts: the learner uses the [experts that the sampler chose](models.md#experts)."""
    one_copy: bool = False
    """The engine runs in the learner's process, on its weights. `loop` turns it on, unless the recipe has a
    `cluster` or a `max_staleness`, or names vLLM."""
    prompts_per_step: Count = 8
    """Rows of data in a step, in the offline stages too. The default is 32 there, and 40 in `loop`."""
    samples_per_prompt: Count = 8
    """The size of a group. At least 2 where samples are compared with each other."""
    max_new_tokens: Count = 256
    """For one turn. A prompt must leave this much of the model's context free."""
    max_prompt_tokens: Count | None = None
    """Measured after the template. `data.overlong` says what happens to a longer prompt."""
    max_episode_tokens: Count | None = None
    """A turn's context plus its reply. A long context gets a shorter reply. The model's context limits it
    too, and so does the native engine's `cache_tokens`. Offline, the limit on a row."""
    temperature: Positive = 1.0
    """For sampling. Training has no top-k or top-p, since they would bias the gradient."""
    stop: list[Text] = []
    """Strings that end a reply. The token that completes one stays in the reply."""
    stop_token_ids: list[Whole] = []
    """Added to the end ids of the model's tokenizer, config and generation config."""
    ignore_eos: bool = False
    """Every reply has `max_new_tokens` tokens. For benchmarks."""
    max_staleness: Whole = 0
    """By how many steps a token's weights may lag when it is trained on. Above 0, generation and learning
    [overlap](streaming.md)."""
    max_running: Count = 256
    """Samples that each generator advances at once."""
    cache_tokens: Count | None = None
    """The size of the native engine's KV cache. It must hold at least one whole episode. null is 32,768 on a
    CPU. On a GPU it is what the running samples can fill, as far as free memory allows."""

    @classmethod
    def _advice_for_unknown(cls, key: str) -> str:
        if key in ("top_k", "top_p"):
            return "Training has to sample from the whole distribution. Set it on an eval set instead."
        return super()._advice_for_unknown(key)

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        for name, value in _vllm_options(self.vllm):
            if name in _VLLM_OWN:
                raise ValueError(f"vllm.{name} is set by rlhf, to keep sampler and learner alike. Remove it.")
            if name in _VLLM_ALTERING and value and value not in ("auto", *_VLLM_ALTERING[name]):
                raise ValueError(f"vllm.{name} would sample from something other than the policy. Remove it.")
        if self.one_copy and self.max_staleness:
            raise ValueError("'one_copy' cannot sample while it learns. Remove it, or 'max_staleness'.")
        if self.one_copy and self.engine not in ("auto", "native"):
            raise ValueError("vLLM holds weights of its own. Remove 'one_copy', or use the native engine.")
        return self

    @model_validator(mode="after")
    def _check_stops(self) -> Self:
        if self.ignore_eos and (self.stop or self.stop_token_ids):
            raise ValueError("'ignore_eos' gives fixed lengths, so remove 'stop' and 'stop_token_ids'.")
        return self

    @property
    def longest_native_episode(self) -> int:
        return self.cache_tokens or DEFAULT_CACHE_TOKENS

    @property
    def episodes_per_step(self) -> int:
        return self.prompts_per_step * self.samples_per_prompt
