"""The engine's batch on a GPU. Prompts go first, and then all samples decode a burst of tokens together.

The host learns a burst's tokens only at its end. So their slots are reserved beforehand and named afterwards,
and a sample that stops early decodes on until the burst ends.
"""

import numpy as np
import torch
from torch import Tensor

from rlhf.generation.interface import Request, Sampling
from rlhf.generation.native.graphs import GraphedDecoder
from rlhf.generation.native.kernel_attention import KernelAttention
from rlhf.generation.native.sampling import Drawn
from rlhf.generation.native.scheduler import Span
from rlhf.generation.native.slot_store import AddressedStore
from rlhf.generation.native.tree_batch import TreeBatch
from rlhf.generation.sample import Sample
from rlhf.models.attention.interface import Attend
from rlhf.models.backbone import Backbone
from rlhf.models.fast_paths import agrees

BURST_TOKENS = 16


class BurstBatch(TreeBatch):
    """Decodes in bursts on a GPU. The host waits once for each burst, and never for a prompt."""

    pass_tokens, lookahead = 8192, BURST_TOKENS
    _store: AddressedStore

    def __init__(self, backbone: Backbone, max_running: int) -> None:
        super().__init__(backbone, max_running)
        layers = backbone.model.config.get_text_config().num_hidden_layers
        self._store = AddressedStore(0, layers, backbone.device)
        self._decoder = GraphedDecoder(backbone, self._store)
        self.uses_graphs = self._graphs_are_exact()

    def resize_cache(self, tokens: int) -> None:
        super().resize_cache(tokens)
        self._store.capacity += 1  # the decoder's spare slot

    def advance(self) -> list[Drawn]:
        spans, ready = self.schedule()
        self._compute(spans)
        if len(ready) < len(self._running):
            return []
        paths = self.reserve()
        drawn = self._decoder.run(paths, self.uses_graphs)
        for sample, tokens, _ in drawn:
            self.commit(sample, tokens, paths[sample][len(sample.tokens) :].tolist())
        return drawn

    def _attention(self, spans: list[Span]) -> Attend:
        return KernelAttention.of_spans(spans, self._store, self._backbone.device)

    @torch.inference_mode()
    def _graphs_are_exact(self) -> bool:
        def probe(graphed: bool) -> list[Tensor]:
            """The second round has another prompt, and another cache, than a graph was recorded with."""
            found = []
            for prompt in ([1, 2, 3], [3, 1]):
                self.resize_cache(len(path := np.arange(len(prompt) + 2)))
                self._compute([Span(path[:-2], prompt)])
                # So small a top_p takes every step of sampling, and leaves rounding no choice of tokens.
                sample = Sample(Request(np.array(prompt, np.int32), Sampling(2, top_p=1e-9), seed=0))
                self._decoder.run({sample: path}, graphed)
                found.append(self._store.tensors["hidden"][: len(path)][-2:].clone())
            return found

        dtype = self._backbone.model.dtype
        is_exact = agrees("CUDA graphs", lambda: probe(True), lambda: probe(False), dtype)
        self.resize_cache(0)
        return is_exact
