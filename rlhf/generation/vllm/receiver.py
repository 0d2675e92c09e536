"""Runs inside vLLM's workers: a back end for its weight transfer API that reads buckets from files.

vLLM's own back ends need CUDA, and NCCL cannot send within one GPU. This one serves any device and
placement. Each worker cuts its own part from the whole weights, with the model's own loader.
"""

from dataclasses import dataclass
from typing import Any

import safetensors.torch
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.base import WeightTransferUpdateInfo
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

BACKEND = "rlhf_file"


@dataclass
class Bucket(WeightTransferUpdateInfo):  # type: ignore[misc]
    """Names the file that holds one part of a weight sync."""

    file: str


class FileTransfer(NCCLWeightTransferEngine):  # type: ignore[misc]
    """It inherits how an update opens and closes, which changes between vLLM's releases."""

    update_info_cls = Bucket

    def start_weight_update(self) -> None:
        """Begins an update, in which every weight is yet to be loaded."""
        self.unloaded = {name for name, _ in self.model.named_parameters()}
        super().start_weight_update()

    def receive_weights(self, update_info: Bucket) -> None:
        """Loads one bucket from its file."""
        weights = safetensors.torch.load_file(update_info.file, device=str(self.device))
        self.unloaded -= self.model.load_weights(weights.items())

    def finish_weight_update(self) -> None:
        """Ends an update, after its last bucket."""
        super().finish_weight_update()
        # A tied head is sent no weights, so vLLM would leave the copy that it packs on a CPU as it was.
        named = dict(self.model.named_parameters())
        for name, layer in self.model.named_modules():
            if isinstance(layer, ParallelLMHead) and f"{name}.weight" not in named:
                layer.quant_method.process_weights_after_loading(layer)
            # On a CPU, vLLM packs the experts' weights for its kernel only when it first loads them.
            kernel = getattr(getattr(layer, "quant_method", None), "moe_kernel", None)
            if kernel is not None and self.device.type == "cpu":
                kernel.fused_experts.process_weights_after_loading(layer)


class Receiver:
    """vLLM mixes this into its workers, which imports this module there."""

    def unloaded_weights(self: Any, with_tower: bool) -> list[str]:
        """The weights that the last update left out. A frozen vision tower is not sent, and keeps its own."""
        transfer = self.weight_transfer_engine
        towers = () if with_tower else getattr(transfer.model, "_tower_model_names", ())
        frozen = tuple(f"{name}." for name in towers)
        return sorted(name for name in transfer.unloaded if not name.startswith(frozen))


WeightTransferEngineFactory.register_engine(BACKEND, FileTransfer)
