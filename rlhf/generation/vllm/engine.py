"""One vLLM replica behind the engine interface."""

import asyncio
import itertools
import re
import secrets
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from vllm import AsyncEngineArgs, SamplingParams
from vllm.distributed.weight_transfer.base import WeightTransferInitRequest
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from rlhf.episode import Reply
from rlhf.errors import InputError, RunError, Unsound, describe
from rlhf.generation.interface import EngineSpec, Request
from rlhf.generation.sample import Sample
from rlhf.generation.vllm.options import adapter_config, engine_options
from rlhf.generation.vllm.updates import AdapterUpdates, WholeUpdates
from rlhf.images import decode_image
from rlhf.models.description import build_skeleton, describe_model
from rlhf.models.experts import fused_experts
from rlhf.models.transfer.links import Link, LinkFailed
from rlhf.models.weights import Weights

_BANNED, _MAX_BANNED = -100.0, 1024  # the lowest bias that vLLM takes, and on how many tokens


class VllmEngine:
    """The engine that samples with vLLM."""

    def __init__(self, spec: EngineSpec) -> None:
        model = describe_model(spec.policy.model)
        adapter = adapter_config(spec.policy.model, model)
        self._padding = dict.fromkeys(range(model.vocabulary_size, model.embedding_count), _BANNED)
        if len(self._padding) > _MAX_BANNED:
            raise InputError(
                f"The model has {len(self._padding)} more ids than its tokenizer, and vLLM can rule out only "
                f"{_MAX_BANNED}. Set rollout.engine=native."
            )
        # On a CPU, vLLM fails on requests with seeds. Replicas must then not share one stream.
        self._seeds_requests = torch.cuda.is_available()
        try:
            options = AsyncEngineArgs(**engine_options(spec, model, adapter), seed=secrets.randbits(31))
            self._llm = AsyncLLM.from_engine_args(options)
        except (TypeError, ValueError) as error:
            raise InputError(f"vLLM refused the model or rollout.vllm. {describe(error)}") from None
        except RuntimeError as error:  # its own process failed, and only the log has the cause
            raise RunError(
                f"vLLM did not start, and its log above says why ({describe(error):.200}). If its KV cache "
                f"cannot hold one episode of {spec.longest_episode} tokens, set a lower "
                "rollout.max_episode_tokens."
            ) from None
        self._folder = tempfile.TemporaryDirectory(prefix="rlhf-weights-")
        folder = Path(self._folder.name)
        self._updates = (
            AdapterUpdates(self._llm, folder, adapter)
            if adapter
            else WholeUpdates(self._llm, folder, spec.policy.model.train_tower)
        )
        self._ids, self._version, self.tokenizer = itertools.count(), 0, model.tokenizer
        self._images, self._routed_layers = model.images, list[int]()
        if spec.rollout.routing_replay:
            names = fused_experts(build_skeleton(spec.policy.model, model))
            self._routed_layers = [int(re.findall(r"\.(\d+)\.", name)[-1]) for name in names]
        self._has_priorities = spec.rollout.max_staleness > 0
        self._open: set[str] = set()
        self._is_paused, self._has_weights = False, asyncio.Event()
        self._has_weights.set()

    async def generate(self, request: Request) -> Reply:
        """New weights interrupt a request. It is then sent again, with its tokens so far as context."""
        sample = Sample(request)
        while True:
            while not self._has_weights.is_set():
                await self._has_weights.wait()
            version, output = self._version, await self._go_on(request, sample.tokens)
            tokens = list(output.token_ids)
            logprobs = [at[token].logprob for token, at in zip(tokens, output.logprobs or (), strict=True)]
            # vLLM would miss a stop string that began before an interruption.
            reply = sample.extend(tokens, logprobs, version, self._decode)
            if reply is None and output.finish_reason in ("stop", "length"):
                reply = sample.reply(output.finish_reason)
            if reply is not None:
                return sample.with_routes(reply, self._experts(output)) if self._routed_layers else reply

    def _experts(self, output: Any) -> np.ndarray:
        if output.routed_experts is None:
            raise InputError("vLLM reports no experts for this model. Set rollout.engine=native.")
        return output.routed_experts[:, self._routed_layers].astype(np.int16)

    def _prompt(self, request: Request, tokens: list[int]) -> Any:
        """vLLM takes one placeholder for each image, and expands it itself."""
        if not request.media or self._images is None:
            return tokens_input(list(tokens))
        images = [decode_image(each.media) for each in request.media]
        return {
            "prompt_token_ids": self._images.collapsed(tokens, request.media, [each.size for each in images]),
            "multi_modal_data": {"image": images},
            "multi_modal_uuids": {"image": [each.media.hash for each in request.media]},
        }

    async def _go_on(self, request: Request, tokens: list[int]) -> Any:
        sampling, sampled = request.sampling, len(tokens) - len(request.context)
        settings = SamplingParams(
            max_tokens=sampling.max_new_tokens - sampled,
            temperature=sampling.temperature,
            top_k=sampling.top_k or 0,
            top_p=sampling.top_p,
            seed=(request.seed + sampled) % 2**63 if self._seeds_requests else None,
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
        prompt, name = self._prompt(request, tokens), str(next(self._ids))
        priority = 0 if not self._has_priorities else -2 if request.urgent else -bool(sampled)
        self._open.add(name)
        try:
            # Cancelling this iteration aborts the request.
            stream = self._llm.generate(
                prompt, settings, name, lora_request=self._updates.adapter, priority=priority
            )
            last = [each async for each in stream][-1]
        finally:
            self._open.discard(name)
        if (output := last.outputs[0]).token_ids and request.media and last.prompt_token_ids != tokens:
            raise Unsound("vLLM made other tokens of an image than the processor. Set rollout.engine=native.")
        if output.finish_reason not in ("stop", "length") and self._has_weights.is_set():
            raise Unsound(f"vLLM ended a request with '{output.finish_reason}'. See its log above.")
        return output

    async def connect(self, link: Link) -> list[str]:
        await self._llm.init_weight_transfer_engine(WeightTransferInitRequest({"link": asdict(link)}))
        results = await self._llm.collective_rpc("link_result")
        if problem := next((problem for _, problem in results if problem), None):
            raise LinkFailed(problem)
        return [name for name, _ in results]

    async def load_weights(self, bucket: Weights) -> None:
        self._has_weights.clear()
        if self._open:
            await self._interrupt()
        await self._updates.load(bucket)
        if bucket.is_last:
            if not await self._llm.reset_prefix_cache():
                raise Unsound("vLLM kept prefixes that were computed with older weights.")
            if self._is_paused:
                await self._llm.resume_generation()
            self._version, self._is_paused = bucket.version, False
            self._has_weights.set()

    async def _interrupt(self) -> None:
        while self._open:  # one that is still on its way in is not aborted at the first try
            await self._llm.abort(list(self._open))
            await asyncio.sleep(0.01)
        await self._llm.pause_generation()  # returns once the pass that was under way has ended
        self._is_paused = True

    def _decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    async def clear_cache(self) -> None:
        """vLLM's results are not repeatable either way, so its prefixes stay until the weights change."""

    async def sleep(self, keep_weights: bool = True) -> None:
        if not keep_weights:
            self._has_weights.clear()
        await self._llm.sleep(level=1 if keep_weights else 2)  # level 1 moves the weights to the host

    async def wake(self) -> None:
        if await self._llm.is_sleeping():
            await self._llm.wake_up()

    def close(self) -> None:
        self._llm.shutdown()
        self._folder.cleanup()
