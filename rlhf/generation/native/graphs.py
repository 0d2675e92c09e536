"""Decoding steps as CUDA graphs, since a GPU would otherwise wait for Python.

    hidden states ──> head ──> sample ──> the model, one token for each sample ──> hidden states

One replay is all of that, so steps follow each other with no help from the host. A graph has fixed shapes
and addresses: the samples are padded to a few sizes, and a step only copies its inputs in. The weights
change in place and the KV cache is found through a table, so a graph lasts for the whole run.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.device import to_device
from rlhf.generation.native.kernel_attention import KernelAttention, tile, upload_paths
from rlhf.generation.native.sampling import Drawn, SamplingSteps, checked, sample_tokens, settings_table
from rlhf.generation.native.slot_store import AddressedStore
from rlhf.generation.sample import Sample
from rlhf.models.attention.decoder import packed_states
from rlhf.models.attention.tree import Indices
from rlhf.models.backbone import Backbone

_FEWEST_ROWS, _ROW_STEP = 8, 64
_DEPTH, _SLOT, _DRAW, _POSITION = 2, 4, 5, 6  # rows of a step's inputs; those before the slot are the tiles


@dataclass(frozen=True)
class _Buffers:
    """What one graph reads and writes."""

    hidden: Tensor  # [rows, width]
    settings: Tensor  # [rows, 4]
    inputs: Tensor  # [7, rows]
    drawn: Tensor  # [2, rows]: tokens and log-probabilities


class GraphedDecoder:
    """Decodes several tokens for each sample, and reads them back together."""

    def __init__(self, backbone: Backbone, store: AddressedStore) -> None:
        self._backbone, self._store = backbone, store
        self._graphs: dict[tuple[int, SamplingSteps], tuple[_Buffers, Callable[[], None]]] = {}
        self._pool: Any = None

    def run(self, paths: dict[Sample, Indices], graphed: bool = True) -> list[Drawn]:
        """A path holds a sample's computed slots, and then a reserved one for each token to draw."""
        samples, device, tower = list(paths), self._backbone.device, self._backbone.tower
        rows, spare = _padded(len(samples)), self._store.capacity - 1
        counts = [len(path) - len(sample.tokens) for sample, path in paths.items()]
        # The last path is the spare slot. Padding writes there, and so do samples that have run out.
        _slots, addresses = upload_paths([*paths.values(), np.array([spare])], device)
        idle = np.vstack(
            [tile(np.arange(rows), 1, 0, addresses[-1]), [[spare] * rows, [0] * rows, [0] * rows]]
        )
        inputs = np.tile(idle, (max(counts), 1, 1))
        for row, (sample, count) in enumerate(zip(samples, counts, strict=True)):
            own, depth = inputs[:count, :, row], len(sample.tokens)
            own[:, _DEPTH], own[:, _DEPTH + 1] = np.arange(depth, depth + count), addresses[row]
            own[:, _SLOT], own[:, _DRAW] = paths[sample][depth:], sample.random.random(count).view(np.int64)
            shifts = (tower.shift(each.media) for each in sample.media) if tower else ()
            own[:, _POSITION] = own[:, _DEPTH] + sum(shifts)

        padded = samples + samples[:1] * (rows - len(samples))
        last = to_device([paths[sample][len(sample.tokens) - 1] for sample in padded], device)
        settings, steps = [sample.sampling for sample in padded], to_device(inputs, device)
        first = _Buffers(
            self._store.tensors["hidden"][last],
            to_device(settings_table(settings), device),
            steps[0].clone(),
            torch.empty(2, rows, device=device, dtype=torch.float32),
        )
        # Scaling and taking the greedy token cost little, so every graph has them, and there are few graphs.
        needs = SamplingSteps(True, True, SamplingSteps.of(settings).candidates)
        buffers, step = self._graph(first, needs) if graphed else (first, partial(self._step, first, needs))
        drawn = first.drawn.new_empty(len(steps), 2, rows)
        for number, own_inputs in enumerate(steps):
            buffers.inputs.copy_(own_inputs)
            step()
            drawn[number].copy_(buffers.drawn)
            self._store.write("hidden", own_inputs[_SLOT], buffers.hidden)
        tokens, logprobs = drawn.cpu().numpy().transpose(1, 2, 0)
        return [
            (sample, tokens[row, :count].astype(int).tolist(), checked(logprobs[row, :count].tolist()))
            for row, (sample, count) in enumerate(zip(samples, counts, strict=True))
        ]

    def _step(self, buffers: _Buffers, needs: SamplingSteps) -> None:
        head, inputs = self._backbone.head, buffers.inputs
        logits, draws = head.padded_logits(buffers.hidden), inputs[_DRAW].view(torch.float64)
        tokens, logprobs = sample_tokens(logits, buffers.settings, draws, needs)
        tokens.clamp_(max=head.vocabulary_size - 1)  # logits that are not finite may give any column
        buffers.drawn[0].copy_(tokens)  # fp32 is exact up to 16 million
        buffers.drawn[1].copy_(logprobs)
        attend = KernelAttention(self._store, inputs[_SLOT], inputs[:_SLOT], tile_tokens=1)
        buffers.hidden.copy_(packed_states(self._backbone.model, tokens, inputs[_POSITION], attend))

    def _graph(self, first: _Buffers, needs: SamplingSteps) -> tuple[_Buffers, Callable[[], None]]:
        """The graph of that shape, with its buffers set to `first`."""
        if (shape := (len(first.hidden), needs)) not in self._graphs:
            own = _Buffers(*(each.clone() for each in vars(first).values()))
            self._graphs[shape] = own, self._record(partial(self._step, own, needs))
        buffers, replay = self._graphs[shape]
        buffers.hidden.copy_(first.hidden)
        buffers.settings.copy_(first.settings)
        return buffers, replay

    def _record(self, work: Callable[[], None]) -> Callable[[], None]:
        main, side, graph = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        side.wait_stream(main)
        with torch.cuda.stream(side):  # kernels are compiled and workspaces made, which cannot be recorded
            work()
        main.wait_stream(side)
        if not self._graphs:
            _refuse_waits(work)
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        # The outer block restores the stream even if the recording fails.
        with torch.cuda.stream(main), torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            work()
        return graph.replay


def _refuse_waits(work: Callable[[], None]) -> None:
    """Some models read from the device as they run. During a recording that would damage the allocator."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def _padded(rows: int) -> int:
    """The next power of two, or the next multiple of 64 if that is nearer."""
    return max(_FEWEST_ROWS, min(1 << (rows - 1).bit_length(), rows + -rows % _ROW_STEP))
