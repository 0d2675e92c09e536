"""The engine's usual batch: any mix of prompts and single tokens in one pass, with prefixes shared."""

import numpy as np
from transformers import PreTrainedModel

from rlhf.generation.native.cached_attention import CachedAttention, SlotStore
from rlhf.generation.native.scheduler import Scheduler
from rlhf.generation.sample import Sample
from rlhf.models.decoder import States, packed_states


class TreeBatch(Scheduler):
    def __init__(self, model: PreTrainedModel, cache_tokens: int, max_running: int) -> None:
        super().__init__(cache_tokens, max_running)
        self._model = model
        self._store = SlotStore(cache_tokens)

    def clear_cache(self) -> None:
        super().clear_cache()
        self._store.tensors.clear()  # the learner can use the memory meanwhile

    def advance(self) -> tuple[list[Sample], States]:
        spans, ready = self.schedule()
        if spans:
            attention = CachedAttention(spans, self._store, self._model.device)
            hidden = packed_states(self._model, attention.token_ids, attention.depth, attention)
            # With final states cached too, a sample whose whole context is cached computes nothing.
            self._store.write("hidden", attention.slots, hidden)
        return list(ready), States(self._store.tensors["hidden"], np.array(list(ready.values())))
