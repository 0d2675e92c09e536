"""Runs inside vLLM's workers: a back end for its weight transfer API.

vLLM's own back ends need CUDA. This one is the same code on gloo, on NCCL and with CUDA IPC, and reads
files where none of them works. Each worker cuts its own part from the whole weights, with the model's loader.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import safetensors.torch
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.base import WeightTransferInitInfo, WeightTransferUpdateInfo
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from rlhf.models.transfer.links import Link, LinkFailed
from rlhf.models.transfer.packing import Manifest
from rlhf.models.transfer.receiver import Receiver

BACKEND = "rlhf"


@dataclass
class Invitation(WeightTransferInitInfo):  # type: ignore[misc]
    """Carries the fields of a `Link` to vLLM's workers."""

    link: dict[str, Any]


@dataclass
class Bucket(WeightTransferUpdateInfo):  # type: ignore[misc]
    """One part of a weight sync: the fields of its `Manifest`, or the file that holds it."""

    manifest: dict[str, Any] | None = None
    is_last: bool = False
    file: str = ""


class Transfer(NCCLWeightTransferEngine):  # type: ignore[misc]
    """It inherits how an update opens and closes, which changes between vLLM's releases."""

    init_info_cls, update_info_cls = Invitation, Bucket

    def init_transfer_engine(self, init_info: Invitation) -> None:
        """Joins the link. An error would leave the other workers' answers unread, so it is kept instead."""
        # vLLM holds on to a layer's weights until it has all of them, which may be a bucket later.
        self.receiver = Receiver(self.device, reuses_memory=False)
        try:
            self.joined = self.receiver.connect(Link(**init_info.link), get_tensor_model_parallel_rank()), ""
        except LinkFailed as error:
            self.joined = "", str(error)

    def start_weight_update(self) -> None:
        """Begins an update, in which every weight is yet to be loaded."""
        self.unloaded = {name for name, _ in self.model.named_parameters()}
        super().start_weight_update()

    def receive_weights(self, update_info: Bucket) -> None:
        """Loads one bucket."""
        arrived: Iterable[dict[str, Tensor]]
        if update_info.manifest is not None:
            arrived = self.receiver.receive(Manifest(**update_info.manifest), update_info.is_last)
        else:
            arrived = [safetensors.torch.load_file(update_info.file, device=str(self.device))]
        for weights in arrived:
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


class WorkerExtension:
    """vLLM mixes this into its workers, which imports this module there."""

    def link_result(self: Any) -> tuple[str, str]:
        """The name by which the learners reach this worker, or else why they cannot."""
        return self.weight_transfer_engine.joined

    def unloaded_weights(self: Any, with_tower: bool) -> list[str]:
        """The weights that the last update left out. A frozen vision tower is not sent, and keeps its own."""
        transfer = self.weight_transfer_engine
        towers = () if with_tower else getattr(transfer.model, "_tower_model_names", ())
        frozen = tuple(f"{name}." for name in towers)
        return sorted(name for name in transfer.unloaded if not name.startswith(frozen))


WeightTransferEngineFactory.register_engine(BACKEND, Transfer)
