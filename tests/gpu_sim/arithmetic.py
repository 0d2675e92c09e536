"""Computes the device's operators on the CPU, also where CUDA's kernels take more than the CPU's."""

import torch

from tests.gpu_sim.memory import map_tensors, tensors_in

_PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "mv", "addmv"}
_HALVES = (torch.bfloat16, torch.float16)


def compute(operator, args, kwargs):
    name = operator.overloadpacket.__name__
    if name in _PRODUCTS:
        return _product(name, args, kwargs)
    if name == "histc":  # CUDA's also counts integers
        return operator(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
    return operator(*args, **kwargs)


def _product(name, args, kwargs):
    """It is summed in fp32, as on a GPU, and takes `out_dtype`. Most CPUs would be very slow in bf16."""
    operands, options = tensors_in(args), dict(kwargs)
    target = args[0] if name.endswith("_") else options.pop("out", None)
    given = operands[-1].dtype
    wanted = next((each for each in args if isinstance(each, torch.dtype)), given)
    if wanted != given and (wanted != torch.float32 or given not in _HALVES):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    dtypes = [each.dtype for each in tensors_in(operands, target)]
    if operands[-2].dtype != given or set(dtypes) - {given, wanted}:
        raise RuntimeError(f"The tensors of {name} must have the same dtype, but got {dtypes}")
    wide = map_tensors(lambda each: each.float() if each.dtype in _HALVES else each, operands)
    result = getattr(torch, name.rstrip("_"))(*wide, **options)
    if target is None:
        return result.to(wanted)
    return (target if target.numel() else target.resize_(result.shape)).copy_(result)
