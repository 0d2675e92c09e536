"""Once this is imported, `kernel[grid](...)` runs in Triton's interpreter, with correct bf16 arithmetic.

It does not set TRITON_INTERPRET, so the order of imports is free, and the same kernels can still be compiled.
"""

import inspect
import threading
from dataclasses import replace
from functools import cache, partial, wraps
from types import FunctionType, SimpleNamespace

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, ReduceOps, TensorHandle
from triton.runtime.jit import JITFunction

from tests.gpu_sim.lockstep import kernel_range, run_in_lockstep

_LAUNCH_OPTIONS = {"num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion", "launch_pdl"}
_ONE_AT_A_TIME = threading.Lock()  # the interpreter keeps its state in globals


def interpret(kernel, grid, args, kwargs, in_lockstep=False):
    """Runs every program of a launch, on the tensors' own memory."""
    signature = inspect.signature(kernel.fn)
    options = _LAUNCH_OPTIONS - set(signature.parameters)
    bound = signature.bind(*args, **{name: each for name, each in kwargs.items() if name not in options})
    bound.apply_defaults()
    sizes = (*(grid(bound.arguments) if callable(grid) else grid), 1, 1)[:3]
    with _ONE_AT_A_TIME, np.errstate(all="ignore"):
        scope = stock._LangPatchScope()
        try:
            for change in _language_changes():
                scope.set_attr(*change)
            arguments = {
                name: value if "constexpr" in str(signature.parameters[name].annotation) else _argument(value)
                for name, value in bound.arguments.items()
            }
            stock.interpreter_builder.set_grid_dim(*sizes)
            body = partial(_as_python(kernel.fn), **arguments)
            programs = np.indices(sizes, np.int32).reshape(3, -1).T
            for program in run_in_lockstep(body, programs) if in_lockstep else programs:
                stock.interpreter_builder.set_grid_idx(*program)
                body()
        finally:
            scope.restore()


@cache
def _language_changes():
    """What the interpreter replaces in `tl` during a launch. Finding it takes longer than a small kernel."""
    scope = stock._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    scope.set_attr(tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))
    for name, member in vars(tl.tensor).copy().items():
        if isinstance(member, JITFunction):  # such as `x.max()`, which the compiler would bind
            scope.set_attr(tl.tensor, name, _as_python(member.fn))
    changes = {(owner, name, vars(owner)[name]) for owner, name, _ in scope._changes}
    scope.restore()
    return changes


def _argument(value):
    if isinstance(value, bool | float):
        return stock.interpreter_semantic.to_tensor(value)
    return stock._implicit_cvt(value)


@cache
def _as_python(function):
    rewritten = InterpretedFunction(function).rewrite()
    names = rewritten.__globals__ | {"range": kernel_range}
    return FunctionType(rewritten.__code__, names, argdefs=rewritten.__defaults__)


def _widen(handle):
    """numpy has no bf16, so the interpreter holds its bits: the upper half of an fp32."""
    if not isinstance(handle, TensorHandle) or handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrow(values):
    """Rounds to the nearest bf16, and a tie to the even one."""
    values = np.asarray(values, np.float32)
    bits = values.view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)


def _in_fp32(method, rounds=True):
    @wraps(method)
    def mended(builder, first, *others):
        if first.dtype.scalar != tl.bfloat16:
            return method(builder, first, *others)
        result = method(builder, _widen(first), *map(_widen, others))
        return _narrow(result.data) if rounds and result.data.dtype == np.float32 else result

    return mended


def _cast(builder, source, wanted, cast=InterpreterBuilder.cast_impl):
    source = _widen(source)
    return _narrow(source.data) if wanted.scalar == tl.bfloat16 else cast(builder, source, wanted)


def _sum(reduction, tensor, add=ReduceOps.sum):
    if tensor.dtype != tl.bfloat16:
        return add(reduction, tensor)
    total = np.sum(_widen(tensor.handle).data, axis=reduction.axis, keepdims=reduction.keep_dims)
    return reduction.to_tensor(_narrow(total).data, tl.bfloat16)


# These checks take half of the time, and their results are dropped unless Triton is debugging.
stock.interpreter_builder.options = replace(stock.interpreter_builder.options, sanitize_overflow=False)
InterpreterBuilder.get_bf16 = lambda _, value: _narrow([value])
InterpreterBuilder.cast_impl = _cast
InterpreterBuilder.binary_op = _in_fp32(InterpreterBuilder.binary_op)
InterpreterBuilder.create_fma = _in_fp32(InterpreterBuilder.create_fma)
InterpreterBuilder.create_dot = _in_fp32(InterpreterBuilder.create_dot, rounds=False)
ReduceOps.sum = _sum
for kind in (JITFunction, InterpretedFunction):  # the second is what TRITON_INTERPRET=1 makes
    kind.run = lambda kernel, *args, grid, warmup, **kwargs: interpret(kernel, grid, args, kwargs)
    kind.__call__ = lambda kernel, *args, **kwargs: _as_python(kernel.fn)(*args, **kwargs)
