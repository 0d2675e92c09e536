"""The engine's batch for a model with recurrent layers: the usual one, with a store of their states."""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from rlhf.generation.interface import Request, Sampling
from rlhf.generation.native.cached_mixing import CachedMixing
from rlhf.generation.native.scheduler import Span
from rlhf.generation.native.slot_store import SlotStore
from rlhf.generation.native.state_scheduler import StateScheduler, StateSpan
from rlhf.generation.native.tree_batch import TreeBatch
from rlhf.generation.sample import Sample
from rlhf.models.backbone import Backbone
from rlhf.models.fast_paths import agrees
from rlhf.models.recurrent.mixers import Mix

_PROBE_LENGTHS = (5, 6, 9)  # a prompt, a single token, and a further turn


class HybridBatch(TreeBatch, StateScheduler):
    """Batches a hybrid model's samples across prompts, and keeps their states from turn to turn."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone, max_running=1)
        self._states = SlotStore(self.state_rows)
        self.sample_bytes = 0  # of the store for each running sample, once the probe has shown its shapes

    def allow(self, max_running: int) -> None:
        """Sets how many samples may run. The cache must be resized after it."""
        self._max_running = max_running
        self._states.capacity = self.state_rows

    def resize_cache(self, tokens: int) -> None:
        super().resize_cache(tokens)
        self._states.tensors.clear()

    @torch.inference_mode()
    def is_exact(self) -> bool:
        """Whether this model's mixers can go on from saved states, with the result of a single pass."""
        tokens = np.arange(_PROBE_LENGTHS[-1], dtype=np.int32)

        def in_steps() -> list[Tensor]:
            self.resize_cache(len(tokens) + 1)
            for length in _PROBE_LENGTHS:
                self.add(sample := Sample(Request(tokens[:length], Sampling(1), seed=0)))
                try:
                    spans, ready = self.schedule()
                    self._compute(spans)
                finally:
                    self.remove(sample)
            self.sample_bytes = sum(each.nbytes for each in self._states.tensors.values())
            return [self._store.tensors["hidden"][[ready[sample]]]]

        def at_once() -> list[Tensor]:
            states = self._backbone.states([tokens], [np.array([len(tokens) - 1])])
            return [states.select(states.rows)]

        is_exact = agrees("saved recurrent states", in_steps, at_once, self._backbone.model.dtype)
        self.resize_cache(0)
        return is_exact

    def _mixing(self, spans: list[Span]) -> Mix:
        return CachedMixing(cast(list[StateSpan], spans), self._states, self._backbone.device)
