"""Passes of one new token for each sample, replayed as CUDA graphs, since a GPU would wait for Python.

A graph has fixed shapes and addresses. So the samples and their paths are padded to powers of two, each
such shape is recorded once, and a pass only copies its inputs in.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.generation.native.scheduler import Span, padded_paths
from rlhf.generation.native.slot_store import SlotStore
from rlhf.models.attention import AttentionLayer
from rlhf.models.blocks import BlockBatch, as_bias, attend_in_batches
from rlhf.models.decoder import packed_states

_FEWEST_ROWS, _SHORTEST_PATH = 8, 128
_MOST_GATHERED = 2**18  # slots in one layer; beyond that the blocks, which read a prefix once, do better
_WARM_UPS = 2


class GraphedDecoder:
    """Without a GPU it makes the same padded passes, unrecorded."""

    def __init__(self, model: PreTrainedModel, store: SlotStore) -> None:
        self._model, self._store = model, store
        self._graphs: dict[tuple[int, int], tuple[Tensor, Callable[[], None]]] = {}
        self._pool: Any = None

    def takes(self, spans: list[Span]) -> bool:
        rows, width = _shape(spans)
        return all(len(span.token_ids) == 1 for span in spans) and rows * width <= _MOST_GATHERED

    def run(self, spans: list[Span]) -> None:
        rows, width = shape = _shape(spans)
        spans = spans + spans[:1] * (rows - len(spans))  # a repeat writes the same values to the same slot
        heads = [(span.token_ids[0], len(span.path) - 1) for span in spans]
        table = torch.from_numpy(np.hstack([heads, padded_paths([each.path for each in spans], width)[0]]))
        if shape not in self._graphs:
            inputs = table.to(self._model.device)
            self._graphs[shape] = inputs, self._record(lambda: self._pass(inputs))
        inputs, replay = self._graphs[shape]
        inputs.copy_(table)
        replay()

    def forget(self) -> None:
        """Call it before the store's tensors are freed, since the graphs hold their addresses."""
        self._graphs, self._pool = {}, None

    def _pass(self, inputs: Tensor) -> None:
        """inputs: [rows, 2 + width], each a token id, its depth and its path."""
        token_ids, depth, paths = inputs[:, 0], inputs[:, 1], inputs[:, 2:].contiguous()
        slots = paths.gather(1, depth[:, None])[:, 0]
        distance = depth[:, None] - torch.arange(paths.shape[1], device=paths.device)
        batches: dict[int | None, list[BlockBatch]] = {}

        def attend(
            layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
        ) -> Tensor:
            keys, values = self._store.write_layer(layer.index, slots, key, value)
            if layer.window not in batches:
                mask = (distance >= 0) & (distance < (layer.window or paths.shape[1]))
                batches[layer.window] = [BlockBatch(paths, as_bias(mask[:, None], query.dtype))]
            return attend_in_batches(batches[layer.window], layer, query, keys, values, sinks)

        self._store.write("hidden", slots, packed_states(self._model, token_ids, depth, attend))

    def _record(self, work: Callable[[], None]) -> Callable[[], None]:
        if self._model.device.type != "cuda":
            return work
        main, side, graph = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(main)
        with torch.cuda.stream(side):  # libraries set up their workspaces, which cannot be recorded
            for _ in range(_WARM_UPS):
                work()
        main.wait_stream(side)
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        # The outer block restores the stream even if the recording fails.
        with torch.cuda.stream(main), torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            work()
        return graph.replay


def _shape(spans: list[Span]) -> tuple[int, int]:
    rows, width = max(len(spans), _FEWEST_ROWS), max(_SHORTEST_PATH, *(len(span.path) for span in spans))
    return 1 << (rows - 1).bit_length(), 1 << (width - 1).bit_length()
