"""One forward pass over a token tree, through attention, recurrent layers and images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from transformers import PreTrainedModel

from rlhf.device import to_device
from rlhf.episode import Identities, MediaSpan
from rlhf.errors import InputError
from rlhf.models.attention.decoder import AttendOnTree, States, packed_states
from rlhf.models.attention.interface import Attend
from rlhf.models.attention.sequence_parallel import SequenceParallel
from rlhf.models.attention.tree import Indices, TokenTree, build_tree
from rlhf.models.attention.tree_attention import TreeAttention
from rlhf.models.experts import Routing
from rlhf.models.recurrent.mixers import Mix
from rlhf.models.vision.pass_images import PassImages, Stretch
from rlhf.models.vision.tower import Tower


@dataclass(frozen=True)
class TreePass:
    """How a model runs on a token tree: with which attention, and which way through its mixers."""

    model: PreTrainedModel
    attention: Callable[[TokenTree, torch.device], AttendOnTree] = TreeAttention
    mixing: Callable[[TokenTree, torch.device], Mix] | None = None
    tower: Tower | None = None
    routing: Routing | None = None
    parallel: SequenceParallel | None = None

    def states(
        self,
        sequences: list[Identities],
        positions: list[Indices],
        media: Sequence[Sequence[MediaSpan]] = (),
        routes: Sequence[np.ndarray | None] = (),
    ) -> States:
        """The states at each sequence's `positions`, one sequence after the other. `routes` are replayed."""
        model, device = self.model, self.model.device
        tree = (causal := self.attention(build_tree(sequences), device)).tree
        attend: Attend = causal
        places, images, mix = tree.depth, None, self.mixing(tree, device) if self.mixing else None
        if any(media) and self.parallel is not None:
            raise InputError("Images cannot be split over ranks. Remove sequence_parallel.")
        if any(media):
            stretches = [Stretch(path, path, own) for path, own in zip(tree.paths, media, strict=True)]
            images = PassImages(need_tower(self.tower, model), stretches, tree.depth, {})
            places, attend = images.positions, images.attention(causal)
        own = np.asarray if self.parallel is None else self.parallel.own
        if self.parallel is not None:
            attend = self.parallel.attention(attend, len(tree.end))
        if self.routing is not None:
            replayed = _on_tree(tree, routes)
            self.routing.replayed = None if replayed is None else to_device(own(replayed), device, torch.long)
        hidden = packed_states(model, own(tree.token_ids), own(places), attend, mix=mix, images=images)
        rows = [path[where] for path, where in zip(tree.paths, positions, strict=True)]
        return States(hidden, np.concatenate(rows), self.parallel)


def need_tower(tower: Tower | None, model: PreTrainedModel) -> Tower:
    """Refuses an image for a model that has no tower, or that runs as plain rows."""
    if tower is None:
        raise InputError(f"'{model.name_or_path}' cannot be given images. Name a vision-language model.")
    return tower


def _on_tree(tree: TokenTree, routes: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """A token that several sequences share gets the route of the last that knows one."""
    if not (known := [(path, own) for path, own in zip(tree.paths, routes, strict=False) if own is not None]):
        return None
    found = np.zeros((len(tree.end), *known[0][1].shape[1:]), np.int16)
    for path, own in known:
        later = own[1 : len(path) + 1]
        places = np.flatnonzero(later[:, 0, 0])
        found[path[places]] = later[places]
    return found
