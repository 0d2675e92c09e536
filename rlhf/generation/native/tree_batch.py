"""The engine's usual batch: any mix of prompts and single tokens in one pass, with prefixes shared."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.generation.native.cached_attention import CachedAttention
from rlhf.generation.native.graphs import GraphedDecoder
from rlhf.generation.native.scheduler import Scheduler, Span
from rlhf.generation.native.slot_store import SlotStore
from rlhf.generation.native.sparse_attention import sparse_is_exact
from rlhf.generation.sample import Sample
from rlhf.models.decoder import States, packed_states
from rlhf.models.fast_paths import agrees

GRAPH_DEVICES = ("cuda",)
_PROBE_SLOTS = 5


class TreeBatch(Scheduler):
    def __init__(self, model: PreTrainedModel, cache_tokens: int, max_running: int, fast_paths: bool) -> None:
        super().__init__(cache_tokens, max_running)
        self._model, self._store = model, SlotStore(max(cache_tokens, _PROBE_SLOTS))
        device = model.device.type
        self._sparse = fast_paths and (device, model.dtype) == ("cpu", torch.float32) and sparse_is_exact()
        self.graphs = self._try_graphs() if fast_paths and device in GRAPH_DEVICES else None

    def clear_cache(self) -> None:
        super().clear_cache()
        if self.graphs is None:  # the learner can use the memory meanwhile; graphs would be recorded again
            self._store.tensors.clear()

    def release_memory(self) -> None:
        super().clear_cache()
        self._free(self.graphs)

    def advance(self) -> tuple[list[Sample], States]:
        spans, ready = self.schedule()
        if spans:
            (self.graphs.run if self.graphs and self.graphs.takes(spans) else self._compute)(spans)
        return list(ready), States(self._store.tensors["hidden"], np.array(list(ready.values())))

    def _compute(self, spans: list[Span]) -> None:
        attention = CachedAttention(spans, self._store, self._model.device, self._sparse)
        hidden = packed_states(self._model, attention.token_ids, attention.depth, attention)
        # With final states cached too, a sample whose whole context is cached computes nothing.
        self._store.write("hidden", attention.slots, hidden)

    @torch.inference_mode()
    def _try_graphs(self) -> GraphedDecoder | None:
        graphs = GraphedDecoder(self._model, self._store)
        self._compute([Span(np.arange(3), [1, 2, 3])])

        def probe(run: Callable[[list[Span]], None]) -> list[Tensor]:
            """The second round has other tokens than a graph was recorded with."""
            found = []
            for token in (1, 2):
                run([Span(np.array([0, 1, 2, 3]), [token]), Span(np.array([0, 4]), [token + 2])])
                found.append(self._store.tensors["hidden"][3:_PROBE_SLOTS].clone())
            return found

        probes = partial(probe, graphs.run), partial(probe, self._compute)
        is_exact = agrees("CUDA graphs", *probes, self._model.dtype)
        self._free(graphs)
        return graphs if is_exact else None

    def _free(self, graphs: GraphedDecoder | None) -> None:
        if graphs is not None:
            graphs.forget()
        self._store.tensors.clear()
