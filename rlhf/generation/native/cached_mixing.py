"""Runs the stock mixers for one forward pass of the engine, from the states in the store and back into it."""

from itertools import accumulate

import torch
from torch import Tensor

from rlhf.device import to_device
from rlhf.generation.native.slot_store import SlotStore
from rlhf.generation.native.state_scheduler import StateSpan
from rlhf.models.recurrent.mixers import Mixer


class CachedMixing:
    """Gives each longer span a call of its own, and then all single tokens one call together."""

    def __init__(self, spans: list[StateSpan], store: SlotStore, device: torch.device) -> None:
        self._store = store
        ends = list(accumulate(len(span.token_ids) for span in spans))
        steps = [n for n, span in enumerate(spans) if len(span.token_ids) == 1 and span.source is not None]
        calls = [[n] for n in sorted(set(range(len(spans))) - set(steps))] + [steps] * bool(steps)
        self._calls = [
            (
                to_device([list(range(ends[n] - len(spans[n].token_ids), ends[n])) for n in call], device),
                None
                if spans[call[0]].source is None
                else to_device([spans[n].source or 0 for n in call], device),
                to_device([spans[n].target for n in call], device),
            )
            for call in calls
        ]

    def __call__(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        output = torch.empty_like(hidden)
        for tokens, sources, targets in self._calls:
            states = _States(self._store, sources, targets)
            output[tokens] = mixer.stock(hidden[tokens], cache=states).to(output.dtype)
        return output


class _States:
    """The part of transformers' `Cache` that mixers call, for some rows of the store."""

    def __init__(self, store: SlotStore, sources: Tensor | None, targets: Tensor) -> None:
        self._store, self._sources, self._targets = store, sources, targets

    def get_conv_state(self, layer: int, state_idx: int = 0) -> None:
        """Without one, a mixer goes through `update_conv_state` and changes nothing in place."""

    def update_conv_state(self, inputs: Tensor, layer: int, state_idx: int, conv_kernel_size: int) -> Tensor:
        earlier = self._read(name := f"convolution {layer} {state_idx}")
        if earlier is None:
            earlier = inputs.new_zeros(*inputs.shape[:2], conv_kernel_size - 1)
        whole = torch.cat([earlier, inputs], dim=-1)
        self._store.write(name, self._targets, whole[..., inputs.shape[-1] :])
        return whole

    def get_recurrent_state(self, layer: int, state_idx: int = 0) -> Tensor | None:
        return self._read(f"state {layer} {state_idx}")

    def get_recurrent_states_to_keep(self, layer: int) -> int:
        return 0

    def update_recurrent_state(self, state: Tensor, layer: int, state_idx: int = 0) -> None:
        self._store.write(f"state {layer} {state_idx}", self._targets, state.float())

    def _read(self, name: str) -> Tensor | None:
        return None if self._sources is None else self._store.tensors[name].index_select(0, self._sources)
