"""One vLLM replica behind the engine interface."""

import itertools
import secrets
import tempfile
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig
from vllm import AsyncEngineArgs, SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from rlhf.episode import Reply
from rlhf.errors import InputError, RunError, describe
from rlhf.generation.interface import EngineSpec, Request
from rlhf.generation.vllm.options import engine_options
from rlhf.generation.vllm.updates import AdapterUpdates, WholeUpdates
from rlhf.models.description import describe_model
from rlhf.models.weights import Weights

_BANNED, _MOST_BANNED = -100.0, 1024  # the lowest bias that vLLM takes, and on how many tokens


class VllmEngine:
    def __init__(self, spec: EngineSpec) -> None:
        model, lora = describe_model(spec.policy.model), spec.policy.model.lora
        adapter = (model.source.adapter or LoraConfig(r=lora.rank, lora_alpha=lora.alpha)) if lora else None
        self._padding = dict.fromkeys(range(model.vocabulary_size, model.embedding_count), _BANNED)
        if len(self._padding) > _MOST_BANNED:
            raise InputError(
                f"The model has {len(self._padding)} more ids than its tokenizer, and vLLM can rule out only "
                f"{_MOST_BANNED}. Set rollout.engine=native."
            )
        # On a CPU, vLLM fails on requests with seeds. Replicas must then not share one stream.
        self._seeds_requests = torch.cuda.is_available()
        try:
            options = AsyncEngineArgs(**engine_options(spec, model, adapter), seed=secrets.randbits(31))
            self._llm = AsyncLLM.from_engine_args(options)
        except (TypeError, ValueError) as error:
            raise InputError(f"vLLM refused the model or rollout.vllm. {describe(error)}") from None
        self._folder = tempfile.TemporaryDirectory(prefix="rlhf-weights-")
        folder = Path(self._folder.name)
        self._updates = (
            AdapterUpdates(self._llm, folder, adapter) if adapter else WholeUpdates(self._llm, folder)
        )
        self._ids, self._version = itertools.count(), 0

    async def generate(self, request: Request) -> Reply:
        sampling, version = request.sampling, self._version
        settings = SamplingParams(
            max_tokens=sampling.max_new_tokens,
            temperature=sampling.temperature,
            top_k=sampling.top_k or 0,
            top_p=sampling.top_p,
            seed=request.seed % 2**63 if self._seeds_requests else None,
            logit_bias=self._padding or None,
            ignore_eos=True,  # the request names every stop id
            stop_token_ids=sorted(sampling.stop_ids),
            stop=list(sampling.stop_strings),
            detokenize=bool(sampling.stop_strings),
            skip_special_tokens=False,
            spaces_between_special_tokens=False,
            logprobs=0,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        prompt, name = {"prompt_token_ids": request.context.tolist()}, str(next(self._ids))
        # Cancelling this iteration aborts the request.
        results = [
            each
            async for each in self._llm.generate(prompt, settings, name, lora_request=self._updates.adapter)
        ]
        output = results[-1].outputs[0]
        if output.finish_reason not in ("stop", "length"):
            raise RunError(f"vLLM ended a request with '{output.finish_reason}'. See its log above.")
        logprobs = [
            each[token].logprob for token, each in zip(output.token_ids, output.logprobs, strict=True)
        ]
        versions = np.full(len(logprobs), version, np.int32)
        return Reply(
            np.array(output.token_ids, np.int32),
            np.array(logprobs, np.float32),
            versions,
            output.finish_reason,
        )

    async def load_weights(self, bucket: Weights) -> None:
        await self._updates.load(bucket)
        if bucket.is_last:
            if not await self._llm.reset_prefix_cache():
                raise RunError("vLLM kept prefixes that were computed with older weights. Resume the run.")
            self._version = bucket.version

    async def clear_cache(self) -> None:
        """vLLM's results are not repeatable either way, so its prefixes stay until the weights change."""

    async def sleep(self) -> None:
        # Level 1 keeps the weights in the host's memory, so waking never depends on a transfer.
        await self._llm.sleep(level=1)

    async def wake(self) -> None:
        if await self._llm.is_sleeping():
            await self._llm.wake_up()

    def close(self) -> None:
        self._llm.shutdown()
        self._folder.cleanup()
