"""In which form, and by which route, the policy's weights reach the generators."""

from dataclasses import dataclass
from typing import Literal

from rlhf.models.role import RoleSpec
from rlhf.models.weights import Form
from rlhf.planning.device_placement import GENERATOR, DevicePlacement


@dataclass(frozen=True)
class SyncRoute:
    """How the weight sync of a run with generators of its own is meant to work."""

    form: Form
    via: Literal["a copy", "a broadcast", "CUDA IPC", "Ray's object store"]
    is_complete: bool  # a sync holds every weight of the generator's model

    @classmethod
    def of(cls, policy: RoleSpec, placement: DevicePlacement, has_tower: bool, local: bool) -> "SyncRoute":
        """Chooses the fastest that the engine and the devices allow."""
        form: Form = "in_place" if local else "as_held"
        if placement.engine == "vllm":
            form = "rounded" if policy.model.lora else "as_saved"
        if form == "in_place" or GENERATOR not in placement.resources:
            return cls(form, "a copy", False)
        is_complete = form == "as_saved" and (policy.model.train_tower or not has_tower)
        on_gpus = placement.has_gpus(policy.name)
        # vLLM takes an adapter only from a file, and no collective joins a GPU with a CPU.
        can_link = form != "rounded" and on_gpus == placement.has_gpus(GENERATOR)
        if not can_link or placement.cluster.weight_sync != "direct":
            return cls(form, "Ray's object store", is_complete)
        shares = on_gpus and placement.shares_generators_pool(policy.name)
        return cls(form, "CUDA IPC" if shares else "a broadcast", is_complete)

    @property
    def is_direct(self) -> bool:
        return self.via in ("a broadcast", "CUDA IPC")
