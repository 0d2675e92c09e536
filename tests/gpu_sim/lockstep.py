"""Makes Triton's interpreter run many programs of a launch at once, since its cost is Python's for each line.

Every value gets a leading axis, with one entry for each program or one for all. Where the programs part ways,
in a branch or in the length of a loop, their stores are undone and each party starts again on its own.
"""

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import TensorHandle

_MAX_PROGRAMS = 256
_UNSUPPORTED = (
    *("create_cat", "create_gather", "create_histogram", "create_unsplat", "create_print"),
    *("create_atomic_cas", "create_atomic_rmw", "create_make_block_ptr", "create_make_tensor_descriptor"),
)
_REDUCTIONS = {
    "_sum_combine": np.add.reduce,
    "_elementwise_max": np.fmax.reduce,
    "_elementwise_min": np.fmin.reduce,
}


class _Parted(Exception):
    """Its argument has a key for each program. Those with the same key can go on together."""


class _Unsupported(Exception):
    pass


def run_in_lockstep(body, programs):
    """programs: [count, 3] ids. Returns those that it could not run, for the interpreter as it is."""
    parties = [programs[first : first + _MAX_PROGRAMS] for first in range(0, len(programs), _MAX_PROGRAMS)]
    while parties:
        party = _Party(parties.pop())
        try:
            party.run(body)
        except _Parted as parted:
            party.undo()
            (keys,) = parted.args
            parties += [party.programs[keys == key] for key in np.unique(keys)]
        except _Unsupported:
            party.undo()
            return np.concatenate([party.programs, *parties])
    return programs[:0]


def kernel_range(*bounds, **hints):
    """Stands for `range`. As in a compiled kernel, bounds that are tensors give tensors."""
    tensors = [each for each in bounds if isinstance(each, tl.tensor)]
    if not tensors:
        return range(*bounds)
    numbers = [each.handle.data if isinstance(each, tl.tensor) else int(each) for each in bounds]
    start, stop, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    widest = max(tensors, key=lambda each: each.dtype.int_bitwidth)
    count = _agreed(np.maximum(-((start - stop) // step), 0))
    values = (np.atleast_1d(start + n * step).astype(widest.handle.data.dtype) for n in range(count))
    return (tl.tensor(TensorHandle(each, widest.dtype), widest.dtype) for each in values)


def _agreed(values):
    if (values != values[0]).any():
        raise _Parted(values)
    return values[0].item()


def _refuse(*args, **kwargs):
    raise _Unsupported


def _reshaped(change):
    return lambda handle, *args: TensorHandle(change(handle.data, *args), handle.dtype.scalar)


def _splat(block, scalar):
    values = scalar.data.reshape(-1, *[1] * len(block.shape))
    return TensorHandle(np.broadcast_to(values, (len(values), *block.shape)), scalar.dtype.scalar)


def _reduce(input, axis, combine_fn, keep_dims=False, **options):
    if isinstance(input, tuple) or combine_fn.__name__ not in _REDUCTIONS or input.dtype == tl.bfloat16:
        raise _Unsupported
    values, rank = input.handle.data, len(input.shape)
    axes = tuple(range(1, rank + 1)) if axis is None else int(axis) % rank + 1
    reduced = _REDUCTIONS[combine_fn.__name__](values, axes, keepdims=bool(keep_dims)).astype(values.dtype)
    kind = tl.block_type(input.dtype, list(reduced.shape[1:])) if reduced.ndim > 1 else input.dtype
    return tl.tensor(TensorHandle(reduced, input.dtype), kind)


class _Party:
    """Programs that run together."""

    def __init__(self, programs):
        self.programs, self._overwritten = programs, []
        builder = stock.interpreter_builder
        self._plain_load, self._plain_store = builder.create_masked_load, builder.create_masked_store

    def run(self, body):
        builder = {
            "create_get_program_id": lambda axis: TensorHandle(self.programs[:, axis], tl.int32),
            "create_make_range": lambda _, *ends: TensorHandle(
                np.arange(*ends, dtype=np.int32)[None], tl.int32
            ),
            "create_splat": _splat,
            "create_broadcast": _reshaped(lambda data, shape: np.broadcast_to(data, (len(data), *shape))),
            "create_expand_dims": _reshaped(lambda data, axis: np.expand_dims(data, axis + 1)),
            "create_reshape": _reshaped(lambda data, shape, _: data.reshape(-1, *shape)),
            "create_trans": _reshaped(lambda data, order: data.transpose(0, *np.add(order, 1))),
            "create_masked_load": self._load,
            "create_masked_store": self._store,
            **dict.fromkeys(_UNSUPPORTED, _refuse),
        }
        tensor = {
            "__index__": lambda tensor: _agreed(tensor.handle.data),
            "__bool__": lambda tensor: tensor.type.is_block() or _agreed(tensor.handle.data != 0),
            "T": property(tl.trans),
        }
        language = {"reduce": _reduce, "associative_scan": _refuse, "range": kernel_range}
        owners = (
            (stock.interpreter_builder, builder),
            (tl.tensor, tensor),
            (tl, language),
            (tl.core, language),
        )
        scope = stock._LangPatchScope()
        try:
            for owner, changes in owners:
                for name, value in changes.items():
                    scope.set_attr(owner, name, value)
            body()
        finally:
            scope.restore()

    def undo(self):
        for pointers, values, mask in reversed(self._overwritten):
            self._plain_store(pointers, values, mask, None, None)

    def _load(self, pointers, mask, other, *hints):
        element = pointers.get_element_ty()
        fill = np.zeros(1, stock._get_np_dtype(element)) if other is None else other.data
        addresses, is_read, values = np.broadcast_arrays(pointers.data, mask.data.astype(bool), fill)
        values = values.copy()
        values[is_read] = self._read(addresses[is_read], pointers.dtype)[1].data
        return TensorHandle(values, element)

    def _store(self, pointers, values, mask, *hints):
        addresses, is_written, new = np.broadcast_arrays(pointers.data, mask.data.astype(bool), values.data)
        targets, old, every = self._read(addresses[is_written], pointers.dtype)
        self._overwritten.append((targets, old, every))
        self._plain_store(targets, TensorHandle(new[is_written], values.dtype), every, None, None)

    def _read(self, addresses, kind):
        pointers, every = TensorHandle(addresses, kind), TensorHandle(np.ones(len(addresses), bool), tl.int1)
        return pointers, self._plain_load(pointers, every, None, None, None, False), every
