"""The engine's usual batch: any mix of prompts and single tokens in one pass, with prefixes shared."""

import numpy as np
import torch

from rlhf.device import to_device
from rlhf.generation.native.cached_attention import CachedAttention
from rlhf.generation.native.sampling import Drawn, draw_next_tokens
from rlhf.generation.native.scheduler import Scheduler, Span
from rlhf.generation.native.slot_store import SlotStore
from rlhf.generation.native.sparse_attention import sparse_is_exact
from rlhf.models.attention.decoder import States, packed_states
from rlhf.models.attention.interface import Attend
from rlhf.models.backbone import Backbone


class TreeBatch(Scheduler):
    """Draws one token for each sample after every pass."""

    def __init__(self, backbone: Backbone, max_running: int) -> None:
        super().__init__(max_running)
        self._backbone, self._store = backbone, SlotStore(0)
        is_cpu_fp32 = (backbone.device.type, backbone.model.dtype) == ("cpu", torch.float32)
        self._sparse = backbone.fast_paths and is_cpu_fp32 and sparse_is_exact()

    def resize_cache(self, tokens: int) -> None:
        super().resize_cache(tokens)
        self._store.capacity = tokens
        self._store.tensors.clear()  # the learner can use the memory meanwhile

    def advance(self) -> list[Drawn]:
        spans, ready = self.schedule()
        self._compute(spans)
        states = States(self._store.tensors["hidden"], np.array(list(ready.values())))
        return draw_next_tokens(self._backbone.head, list(ready), states)

    def _compute(self, spans: list[Span]) -> None:
        if not spans:
            return
        token_ids = np.array([token for span in spans for token in span.token_ids])
        depth, slots = np.hstack([(span.depth, span.slots) for span in spans])
        hidden = packed_states(self._backbone.model, token_ids, depth, self._attention(spans))
        # With final states cached too, a sample whose whole context is cached computes nothing.
        self._store.write("hidden", to_device(slots, hidden.device), hidden)

    def _attention(self, spans: list[Span]) -> Attend:
        return CachedAttention(spans, self._store, self._backbone.device, self._sparse)
