"""Runs any mixer on a token tree: each path from a root to a leaf becomes a row for the stock module.

The rest of the model computes a shared prefix once, and the mixer computes it once for each leaf.
"""

import numpy as np
import torch
from torch import Tensor

from rlhf.device import to_device
from rlhf.models.attention.tree import TokenTree
from rlhf.models.recurrent.mixers import Mixer


class MixAsRows:
    """Gathers a tree's paths into rows for a mixer, and takes each token's result from one of them."""

    def __init__(self, tree: TokenTree, device: torch.device) -> None:
        paths = {int(path[-1]): path for path in tree.paths if tree.end[path[-1]] == path[-1] + 1}.values()
        width = max(map(len, paths))
        rows, places = np.zeros((len(paths), width), np.int64), np.zeros(len(tree.end), np.int64)
        for row, path in enumerate(paths):  # padding on the right changes nothing before it
            rows[row, : len(path)], places[path] = path, row * width + np.arange(len(path))
        self._rows, self._places = to_device(rows, device), to_device(places, device)

    def __call__(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        rows = hidden.index_select(0, self._rows.flatten()).unflatten(0, self._rows.shape)
        return mixer.stock(rows).flatten(0, 1).index_select(0, self._places)
