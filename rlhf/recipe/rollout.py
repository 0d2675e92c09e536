"""The recipe's `rollout` section: what is sampled in a step, and by which engine."""

from typing import Any, Literal, Self

from pydantic import model_validator

from rlhf.recipe.section import Count, Positive, Section, Text, Whole

# With any of these changed, vLLM would sample from something other than the policy, or say so wrongly.
_VLLM_OWN = {
    *("model", "revision", "tokenizer", "dtype", "quantization", "hf_overrides", "load_format", "seed"),
    *("logprobs_mode", "generation_config", "override_generation_config", "logits_processors"),
    *("speculative_config", "enable_lora", "max_lora_rank", "lora_target_modules", "enable_sleep_mode"),
    *("worker_extension_cls", "weight_transfer_config", "distributed_executor_backend"),
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "scheduling_policy"),
}


class RolloutSettings(Section):
    engine: Literal["auto", "native", "vllm"] = "auto"
    vllm: dict[str, Any] = {}
    one_copy: bool = False
    prompts_per_step: Count = 8
    samples_per_prompt: Count = 8
    max_new_tokens: Count = 256
    max_prompt_tokens: Count | None = None
    max_episode_tokens: Count | None = None
    temperature: Positive = 1.0
    stop: list[Text] = []
    stop_token_ids: list[Whole] = []
    ignore_eos: bool = False
    max_staleness: Whole = 0
    """By how many steps a token's weights may lag when it is trained on. Above 0, generation and learning
    [overlap](streaming.md)."""
    max_running: Count = 256
    cache_tokens: Count = 32768

    @classmethod
    def _advice_for_unknown(cls, key: str) -> str:
        if key in ("top_k", "top_p"):
            return "Training has to sample from the whole distribution. Set it on an eval set instead."
        return super()._advice_for_unknown(key)

    @model_validator(mode="after")
    def _check_engine(self) -> Self:
        if own := sorted(self.vllm.keys() & _VLLM_OWN):
            raise ValueError(f"vllm.{own[0]} is set by rlhf, to keep sampler and learner alike. Remove it.")
        if self.one_copy and self.max_staleness:
            raise ValueError("'one_copy' cannot sample while it learns. Remove it, or 'max_staleness'.")
        if self.one_copy and self.engine == "vllm":
            raise ValueError("vLLM holds weights of its own. Remove 'one_copy', or use the native engine.")
        return self

    @model_validator(mode="after")
    def _check_stops(self) -> Self:
        if self.ignore_eos and (self.stop or self.stop_token_ids):
            raise ValueError("'ignore_eos' gives fixed lengths, so remove 'stop' and 'stop_token_ids'.")
        return self

    @property
    def episodes_per_step(self) -> int:
        return self.prompts_per_step * self.samples_per_prompt
