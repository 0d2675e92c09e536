"""What vLLM needs of a GPU, and what it has to leave there for the learners."""

import torch

from rlhf.cluster.group import THIS_MACHINE
from rlhf.generation.interface import VllmNeeds
from rlhf.models.sizes import value_bytes
from rlhf.planning.device_placement import GENERATOR, DevicePlacement
from rlhf.planning.memory.learners import CONTEXT_BYTES, GIB, LearnerMemory

_USUAL_GPU_GIB = 80
_MARGIN = 1.1  # on what the learners hold, for fragmentation and the estimate's error


def vllm_needs(placement: DevicePlacement, learners: list[LearnerMemory]) -> VllmNeeds:
    """`learners` begins with the policy's group."""
    model, sizes = learners[0].specs[0].model, learners[0].sizes
    on_gpu = gpu_size(placement, GENERATOR)[0] is not None
    devices = placement.resources[GENERATOR].devices
    neighbours = [each for each in learners if placement.shares_generators_pool(each.group)]
    held = [part for each in neighbours for part in each.held(on_gpu)]
    if placement.alternates:
        beside = sum(part.generating for part in held)
    else:
        least_pass = max((each.passing(free_gpu_bytes=0).learning for each in neighbours), default=0)
        beside = sum(part.learning for part in held) + least_pass
    return VllmNeeds(
        weights=(sizes.weight_bytes(model, on_gpu) + 4 * sizes.adapter) / devices,
        per_token=max(sizes.cached_per_token, 1) * value_bytes(model, on_gpu) / devices,
        learners=_MARGIN * beside + len(neighbours) * CONTEXT_BYTES,
    )


def gpu_size(placement: DevicePlacement, group: str) -> tuple[float | None, bool]:
    """The bytes of each of a group's GPUs, or None on a CPU, and whether that is known or only usual."""
    stated = placement.cluster.gpu_memory_gib
    is_here = placement.resources[group].pool == THIS_MACHINE
    if not (placement.has_gpus(group) or (stated and is_here)):
        return None, True
    if stated is None and is_here:
        return torch.cuda.get_device_properties(0).total_memory, True
    return (stated or _USUAL_GPU_GIB) * GIB, stated is not None
