"""Matrix products in bf16, which a GPU sums in fp32, and which most CPUs compute very slowly."""

import torch

from tests.gpu_sim.memory import map_tensors, tensors_in

_PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "mv", "addmv"}
_HALVES = (torch.bfloat16, torch.float16)


def compute(operator, args, kwargs):
    """Runs an operator of the device. Products also take `out_dtype`, which the CPU's do not."""
    name = operator.overloadpacket.__name__
    if name not in _PRODUCTS:
        return operator(*args, **kwargs)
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
