"""Hands arriving weights to vLLM. An adapter, and a bucket with no direct route, go by a local file."""

import dataclasses
import shutil
from pathlib import Path

import safetensors.torch
from peft import LoraConfig
from torch import Tensor
from vllm.distributed.weight_transfer.base import WeightTransferUpdateRequest
from vllm.lora.request import LoRARequest
from vllm.v1.engine.async_llm import AsyncLLM

from rlhf.errors import RunError, Unsound, describe
from rlhf.models.source import ADAPTER_WEIGHTS
from rlhf.models.weights import Weights


class AdapterUpdates:
    """Each version is a new adapter to vLLM, so nothing that it cached for an old one is used."""

    def __init__(self, llm: AsyncLLM, folder: Path, config: LoraConfig) -> None:
        self._llm, self._folder, self._config = llm, folder, config
        self._tensors: dict[str, Tensor] = {}
        self.adapter: LoRARequest | None = None

    async def load(self, bucket: Weights) -> None:
        """Collects a bucket, and after the last one replaces vLLM's adapter."""
        self._tensors |= {f"base_model.model.{name}": each for name, each in bucket.tensors().items()}
        if not bucket.is_last:
            return
        old, number = self.adapter, self.adapter.lora_int_id + 1 if self.adapter else 1
        folder = self._folder / str(number)
        layers = {name.partition(".lora_")[0].rpartition(".")[2] for name in self._tensors}
        dataclasses.replace(self._config, target_modules=sorted(layers)).save_pretrained(str(folder))
        safetensors.torch.save_file(self._tensors, folder / ADAPTER_WEIGHTS)
        fused = bool(self._config.target_parameters)
        self.adapter = LoRARequest(f"policy-{number}", number, str(folder), is_3d_lora_weight=fused)
        self._tensors = {}
        if old is not None:
            await self._llm.remove_lora(old.lora_int_id)
            shutil.rmtree(old.lora_path)
        try:
            await self._llm.add_lora(self.adapter)
        except Exception as error:  # vLLM passes its worker's error on with no class
            raise RunError(
                "vLLM refused the adapter. Change lora.target_modules, or set rollout.engine=native. "
                f"{describe(error)}"
            ) from None
        if set(await self._llm.list_loras()) != {number}:
            raise Unsound(f"vLLM did not take the adapter of version {bucket.version}.")


class WholeUpdates:
    """Hands vLLM new versions of all the weights, a bucket at a time."""

    adapter = None

    def __init__(self, llm: AsyncLLM, folder: Path, with_tower: bool) -> None:
        self._llm, self._file, self._with_tower = llm, folder / "bucket.safetensors", with_tower

    async def load(self, bucket: Weights) -> None:
        """Passes a bucket of whole weights to vLLM's workers."""
        if bucket.index == 0:
            await self._llm.start_weight_update()
        if bucket.manifest is not None:
            described = {"manifest": dataclasses.asdict(bucket.manifest), "is_last": bucket.is_last}
            await self._llm.update_weights(WeightTransferUpdateRequest(described))
        else:
            self._file.write_bytes(bucket.payload.data)
            await self._llm.update_weights(WeightTransferUpdateRequest({"file": str(self._file)}))
            self._file.unlink()  # a worker may still have it mapped, so the next bucket must be a new file
        if bucket.is_last:
            await self._llm.finish_weight_update()
            if self._with_tower:
                await self._llm.reset_encoder_cache()
            by_worker = await self._llm.collective_rpc("unloaded_weights", args=(self._with_tower,))
            for unloaded in filter(None, by_worker):
                raise RunError(
                    f"vLLM has {len(unloaded)} weights that the learner lacks, such as {unloaded[0]}. "
                    "Train an adapter, or set rollout.engine=native."
                )
