"""Turns a few elementwise operations into one GPU kernel, with `torch.compile`."""

import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_MAX_VARIANTS = 64  # of one function: dtypes, widths, a single row, and with or without inference mode
_ONE_AT_A_TIME = threading.RLock()  # no compiled function may run while another thread traces one


@cache
def compile_whole(function: Callable[..., Any], dynamic: bool | None = None) -> Callable[..., Any]:
    """With a whole graph, a failure to compile is an error, and never a slow pass in silence."""
    compiled = torch.compile(function, dynamic=dynamic, fullgraph=True)

    def call(*args: Any, **kwargs: Any) -> Any:
        with _ONE_AT_A_TIME:
            config: Any = torch._dynamo.config
            if config.recompile_limit < _MAX_VARIANTS:
                config.recompile_limit = _MAX_VARIANTS  # each thread and each task has settings of its own
            return compiled(*args, **kwargs)

    return call


def compiled_on_gpu(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorates a function that needs no gradient, and whose first argument has a row for each token.

    The number of rows is a variable of the kernel. Every other size is compiled in.
    """

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not args[0].is_cuda:
            return function(*args, **kwargs)
        # A detached tensor hides whether it is a view or a parameter, each of which would be compiled anew.
        inputs = [each.detach() if isinstance(each, Tensor) else each for each in args]
        for each in inputs:
            if isinstance(each, Tensor) and each.dim() and len(each) == len(args[0]):
                torch._dynamo.maybe_mark_dynamic(each, 0)
        with torch.no_grad():
            return compile_whole(function, dynamic=False)(*inputs, **kwargs)

    return call
