"""Stands for `torch.compile`: the function runs eagerly, and counts as one kernel in each direction."""

from functools import partial, wraps

import torch
from torch.nn.attention.flex_attention import flex_attention

from tests.gpu_sim.card import gpu, thread
from tests.gpu_sim.flex import dense_flex_attention
from tests.gpu_sim.memory import on_device, tensors_in


def compile_eagerly(function=None, **options):
    if function is None:
        return partial(compile_eagerly, **options)
    name = getattr(function, "__name__", type(function).__name__)
    body = dense_flex_attention if function is flex_attention else function
    has_run = False

    @wraps(function)
    def compiled(*args, **kwargs):
        nonlocal has_run
        if thread.compiled is not None or not any(map(on_device, tensors_in(args, kwargs))):
            return body(*args, **kwargs)
        if thread.graph is not None and not has_run:
            raise RuntimeError(f"{name} would be compiled and tuned while a graph is captured.")
        gpu.count_kernel(name)
        first_node, has_run = torch.autograd._get_sequence_nr(), True
        with thread.set("compiled", name):
            result = body(*args, **kwargs)
        _fuse_backward(result, first_node, f"{name} backward")
        return result

    return compiled


def count_operator(name):
    """Of the operators in a compiled function's backward pass, only the first is counted."""
    node = torch._C._current_autograd_node()
    uncounted = node.metadata.get("compiled") if node is not None else None
    if uncounted is None:
        gpu.count_kernel(name)
    elif uncounted:
        gpu.count_kernel(uncounted.pop())


def _fuse_backward(result, first_node, name):
    uncounted, nodes = [name], [each.grad_fn for each in tensors_in(result)]
    while nodes:
        node = nodes.pop()
        is_inside = node is not None and node.next_functions and node._sequence_nr() >= first_node
        if is_inside and "compiled" not in node.metadata:
            node.metadata["compiled"] = uncounted
            nodes += [earlier for earlier, _ in node.next_functions]
