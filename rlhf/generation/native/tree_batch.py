"""The engine's usual batch: any mix of prompts and single tokens in one pass, with prefixes shared."""

import numpy as np
import torch

from rlhf.device import to_device
from rlhf.generation.native.cached_attention import CachedAttention
from rlhf.generation.native.sampling import Drawn, draw_next_tokens
from rlhf.generation.native.scheduler import Scheduler, Span
from rlhf.generation.native.slot_store import SlotStore
from rlhf.generation.native.sparse_attention import sparse_is_exact
from rlhf.generation.sample import Sample
from rlhf.models.attention.decoder import States, packed_states
from rlhf.models.attention.interface import Attend
from rlhf.models.backbone import Backbone
from rlhf.models.recurrent.mixers import Mix
from rlhf.models.tree_pass import need_tower
from rlhf.models.vision.pass_images import PassImages, Stretch
from rlhf.models.vision.tower import ImageFeatures


class TreeBatch(Scheduler):
    """Draws one token for each sample after every pass."""

    def __init__(self, backbone: Backbone, max_running: int) -> None:
        super().__init__(max_running)
        self._backbone, self._store = backbone, SlotStore(0)
        self.keeps_routes = False
        self._features: dict[str, ImageFeatures] = {}  # of a tower that is trained, at its present weights
        is_cpu_fp32 = (backbone.device.type, backbone.model.dtype) == ("cpu", torch.float32)
        self._sparse = backbone.fast_paths and is_cpu_fp32 and sparse_is_exact()

    def resize_cache(self, tokens: int) -> None:
        super().resize_cache(tokens)
        self._store.capacity = tokens
        self._features.clear()
        self._store.tensors.clear()  # the learner can use the memory meanwhile

    def advance(self) -> list[Drawn]:
        spans, ready = self.schedule()
        self._compute(spans)
        states = States(self._store.tensors["hidden"], np.array(list(ready.values())))
        return draw_next_tokens(self._backbone.head, list(ready), states)

    def experts_of(self, sample: Sample) -> np.ndarray:
        """[tokens, layers, chosen]: those that computed each of a running sample's tokens but the newest."""
        slots = to_device(self._running[sample].slots, self._backbone.device)
        return self._store.tensors["experts"][slots].cpu().numpy()

    def _compute(self, spans: list[Span]) -> None:
        if not spans:
            return
        token_ids = np.array([token for span in spans for token in span.token_ids])
        depth, slots = np.hstack([(span.depth, span.slots) for span in spans])
        backbone, positions, attend, images = self._backbone, depth, self._attention(spans), None
        if any(span.media for span in spans):
            rows = np.split(np.arange(len(depth)), np.cumsum([len(span.token_ids) for span in spans]))
            stretches = [Stretch(span.path, own, span.media) for span, own in zip(spans, rows, strict=False)]
            images = PassImages(need_tower(backbone.tower, backbone.model), stretches, depth, self._features)
            positions, attend = images.positions, images.attention(attend, self._store.read_layer)
        hidden = packed_states(
            backbone.model, token_ids, positions, attend, mix=self._mixing(spans), images=images
        )
        # With final states cached too, a sample whose whole context is cached computes nothing.
        self._store.write("hidden", places := to_device(slots, hidden.device), hidden)
        if self.keeps_routes and backbone.routing is not None:
            self._store.write("experts", places, backbone.routing.chosen.short())

    def _mixing(self, spans: list[Span]) -> Mix | None:
        return None

    def _attention(self, spans: list[Span]) -> Attend:
        return CachedAttention(spans, self._store, self._backbone.device, self._sparse)
