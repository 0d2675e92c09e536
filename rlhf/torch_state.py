"""torch's global switches, which users' code may flip in the process that also trains."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

State = dict[str, Any]


@cache
def _switches() -> dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """How each is read and set."""
    import torch

    def matmul_precision() -> str:
        """torch's own getter raises once its older and its newer setting have both been used."""
        backends: Any = torch.backends
        if backends.mkldnn.matmul.fp32_precision == "bf16":
            return "medium"
        return "high" if backends.cuda.matmul.fp32_precision == "tf32" else "highest"

    def set_device(device: torch.device) -> None:
        torch.set_default_device(None if device.type == "cpu" else device)

    return {
        "gradients": (torch.is_grad_enabled, torch.set_grad_enabled),
        "dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "device": (torch.get_default_device, set_device),
        "matmul precision": (matmul_precision, torch.set_float32_matmul_precision),
        "determinism": (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
        "threads": (torch.get_num_threads, torch.set_num_threads),
        **{
            f"autocast on {kind}": (
                partial(torch.is_autocast_enabled, kind),
                partial(torch.set_autocast_enabled, kind),
            )
            for kind in ("cpu", "cuda")
        },
    }


def current_state() -> State:
    """The value of each switch. It is empty in a process that has not imported torch."""
    return {name: read() for name, (read, _) in _switches().items()} if "torch" in sys.modules else {}


def workers_state() -> State:
    """What a worker keeps from its start. Its threads are the runtime's to set."""
    return {name: value for name, value in current_state().items() if name != "threads"}


@contextmanager
def with_state(state: State) -> Iterator[None]:
    """Sets these switches for the body, and then all of them as they were."""
    before = current_state()
    _set({name: value for name, value in state.items() if before.get(name) != value})
    try:
        yield
    finally:
        _set(before)


def _set(state: State) -> None:
    for name, value in state.items():
        read, write = _switches()[name]
        if read() != value:
            write(value)
