"""Puts images into one packed pass: their features, their positions, and attention within each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlhf.device import to_device
from rlhf.episode import MediaSpan
from rlhf.errors import InputError
from rlhf.models.attention.blocks import Block, attend_in_batches, in_batches
from rlhf.models.attention.interface import Attend, AttentionLayer
from rlhf.models.attention.tree import Indices
from rlhf.models.vision.tower import ImageFeatures, Tower

# From a layer and this pass's keys and values, to those that `Stretch.path` points into.
AllKeys = Callable[[AttentionLayer, Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Stretch:
    """The last tokens of a context, which a pass computes. It does not end within an image."""

    path: Indices  # where the keys of the whole context lie
    rows: Indices  # where its last tokens lie in the pass
    media: Sequence[MediaSpan]  # in the context


@dataclass(frozen=True)
class _Shown:
    """An image, or the rest of one whose beginning is cached, in a pass."""

    features: ImageFeatures
    rows: Indices
    path: Indices  # up to the image's end


class PassImages:
    """The images of one pass, and the positions of all its tokens."""

    def __init__(
        self, tower: Tower, stretches: list[Stretch], depth: Indices, current: dict[str, ImageFeatures]
    ) -> None:
        """`current` is as in `Tower.features`."""
        positions, shown = np.tile(depth, (3, 1)), dict[int, _Shown]()
        for stretch in stretches:
            first, shift = len(stretch.path) - len(stretch.rows), 0
            for span in (each for each in stretch.media if each.start < len(stretch.path)):
                if len(rows := stretch.rows[max(span.start - first, 0) : max(span.stop - first, 0)]):
                    features = tower.features(span.media, current)
                    if (own := features.positions.shape[1]) != span.stop - span.start:
                        raise InputError(
                            f"One of the run's models makes {own} tokens of an image, and the policy "
                            f"{span.stop - span.start}. Name models that have the same processor."
                        )
                    positions[:, rows] = span.start + shift + features.positions[:, -len(rows) :]
                    shown[int(rows[0])] = _Shown(features, rows, stretch.path[: span.stop])
                shift += tower.shift(span.media)
                later = stretch.rows[max(span.stop - first, 0) :]
                positions[:, later] = depth[later] + shift
        # One row of positions serves wherever time, height and width agree.
        self.positions: Indices = positions[0] if (positions == positions[0]).all() else positions
        self._shown = [shown[row] for row in sorted(shown)]

    def decoder_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        """What the stock model passes its decoder for text alone, with the images put in."""
        if not self._shown:
            return given
        embeds, rows, values = given["inputs_embeds"], [], []
        for each in self._shown:
            rows.append(patches := each.rows[each.features.is_patch[-len(each.rows) :]])
            values.append(each.features.values[:, -len(patches) :].to(embeds.device, non_blocking=True))
        places, (first, *later) = to_device(np.concatenate(rows), embeds.device), torch.cat(values, dim=1)
        given = given | {"inputs_embeds": embeds[0].index_copy(0, places, first.to(embeds.dtype))[None]}
        if later:
            is_patch = torch.zeros_like(embeds[..., 0], dtype=torch.bool).index_fill(1, places, True)
            given |= {"visual_pos_masks": is_patch, "deepstack_visual_embeds": later}
        return given

    def attention(self, causal: Attend, all_keys: AllKeys = lambda _, *own: own) -> Attend:
        """`causal`, with the patches computed again in the layers where they see later ones."""
        if not self._shown or not (two_way := self._shown[0].features.two_way_layers):
            return causal

        def attend(
            layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
        ) -> Tensor:
            output = causal(layer, query, key, value, sinks)
            if layer.index not in two_way:
                return output
            rows = to_device(np.concatenate([each.rows for each in self._shown]), query.device)
            blocks = (_two_way_block(each, layer.window, query.device) for each in self._shown)
            batches, (keys, values) = list(in_batches(blocks, query.dtype)), all_keys(layer, key, value)
            again = attend_in_batches(batches, layer, query.index_select(0, rows), keys, values, sinks)
            return output.index_copy(0, rows, again)

        return attend


def accept_images(decoder: nn.Module) -> None:
    """Makes a text decoder honour the argument `images`, which its model passes down unread."""

    def put_in(module: nn.Module, positional: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        images: PassImages | None = named.pop("images", None)
        return positional, named if images is None else images.decoder_arguments(named)

    decoder.register_forward_pre_hook(put_in, with_kwargs=True)


def _two_way_block(image: _Shown, window: int | None, device: torch.device) -> Block:
    """Each unbroken run of patches sees itself whole."""
    is_patch, depth = image.features.is_patch, np.arange(len(image.path))
    runs = np.zeros(len(depth), np.int64)
    runs[-len(is_patch) :] = np.where(is_patch, 1 + np.cumsum(~is_patch), 0)
    own = depth[-len(image.rows) :, None]
    mask = (depth <= own) | ((runs == runs[own]) & (runs > 0))
    if window is not None:
        mask &= own - depth < window
    seen = mask.any(0)
    return to_device(image.path[seen], device), to_device(mask[:, seen], device)
