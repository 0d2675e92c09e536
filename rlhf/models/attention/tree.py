"""The token tree: sequences packed so that a shared prefix appears once.

    sequences   a b c d     a b e     f g

    token_ids   a b c d e f g         depth first
    depth       0 1 2 3 2 0 1         a token's position id
    end         5 5 4 4 5 7 7         one past its last descendant

Token q attends to token k when k <= q < end[k]. Plain packing is the case without branches.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rlhf.episode import Identities, ids_of

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class TokenTree:
    """Sequences packed as a prefix tree, so that a shared prefix is computed once."""

    token_ids: Indices
    depth: Indices
    end: Indices
    paths: list[Indices]  # for each sequence, where its tokens lie in the tree


def pad_tree(tree: TokenTree, size: int) -> TokenTree:
    """Each token of padding is a tree of its own, which no sequence passes through."""
    spare = 0, size - len(tree.end)
    end = np.append(tree.end, np.arange(len(tree.end), size) + 1)
    return TokenTree(np.pad(tree.token_ids, spare), np.pad(tree.depth, spare), end, tree.paths)


def parents_of(tree: TokenTree) -> Indices:
    """For each token, where the one before it lies. A root has -1."""
    parents = np.full(len(tree.end), -1)
    for path in tree.paths:
        parents[path[1:]] = path[:-1]
    return parents


def common_prefix_length(first: Identities, second: Identities) -> int:
    """The number of leading tokens that two sequences share."""
    shorter = min(len(first), len(second))
    differences = np.flatnonzero(first[:shorter] != second[:shorter])
    return int(differences[0]) if len(differences) else shorter


def build_tree(sequences: list[Identities]) -> TokenTree:
    """Packs the sequences. Tokens are shared only if their identities are equal, media included."""
    rows = [each.astype(np.int64) for each in sequences]  # in one width, to be sorted as bytes
    capacity = sum(map(len, sequences))
    token_ids, depth, end = np.empty((3, capacity), dtype=np.int64)
    paths = [np.empty(0, dtype=np.int64)] * len(sequences)
    size, previous, path = 0, np.empty(0, dtype=np.int64), np.empty(0, dtype=np.int64)
    # In sorted order, no earlier sequence shares more with a sequence than the one just before it.
    for index in sorted(range(len(sequences)), key=lambda index: rows[index].tobytes()):
        sequence = rows[index]
        shared = common_prefix_length(previous, sequence)
        branch = np.arange(size, size + len(sequence) - shared)
        token_ids[branch], depth[branch] = sequence[shared:], np.arange(shared, len(sequence))
        size += len(branch)
        previous, path = sequence, np.concatenate([path[:shared], branch])
        end[path] = size
        paths[index] = path
    return TokenTree(ids_of(token_ids[:size]), depth[:size], end[:size], paths)
