"""Runs a model up to its final hidden states: as a token tree, or as plain rows on the stock attention."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.episode import Tokens
from rlhf.models.attention import Attend, layer_windows
from rlhf.models.tree import Indices, TokenTree, build_tree
from rlhf.models.tree_attention import TreeAttention


@dataclass(frozen=True)
class States:
    """Final hidden states for a list of tokens. Tokens with one prefix have the same row."""

    hidden: Tensor  # [rows, width]
    rows: Indices  # [tokens]

    def select(self, rows: Indices) -> Tensor:
        return self.hidden.index_select(0, torch.tensor(rows, device=self.hidden.device))


def packed_states(
    model: PreTrainedModel, token_ids: Indices | Tensor, depth: Indices | Tensor, attend: Attend
) -> Tensor:
    """token_ids, depth: [tokens]. Returns [tokens, width]."""
    output = model.base_model(
        input_ids=torch.as_tensor(token_ids, device=model.device)[None],
        position_ids=torch.as_tensor(depth, device=model.device)[None],
        use_cache=False,
        attend=attend,
        windows=layer_windows(model.config.get_text_config()),
    )
    return output.last_hidden_state[0]


def tree_states(
    model: PreTrainedModel,
    sequences: list[Tokens],
    positions: list[Indices],
    attention: Callable[[TokenTree, torch.device], Attend] = TreeAttention,
) -> States:
    """The states at each sequence's `positions`, one sequence after the other."""
    tree = build_tree(sequences)
    hidden = packed_states(model, tree.token_ids, tree.depth, attention(tree, model.device))
    rows = [path[where] for path, where in zip(tree.paths, positions, strict=True)]
    return States(hidden, np.concatenate(rows))


def row_states(model: PreTrainedModel, sequences: list[Tokens], positions: list[Indices]) -> States:
    """As `tree_states`, with nothing shared."""
    width = max(map(len, sequences))
    hidden = model.base_model(
        input_ids=padded_rows(sequences, model.device), use_cache=False
    ).last_hidden_state
    rows = [row * width + where for row, where in enumerate(positions)]
    return States(hidden.flatten(0, 1), np.concatenate(rows))


def padded_rows(sequences: list[Tokens], device: torch.device) -> Tensor:
    """Padding on the right needs no mask, since no real token comes after it."""
    width = max(map(len, sequences))
    rows = np.stack([np.pad(tokens, (0, width - len(tokens)), mode="edge") for tokens in sequences])
    return torch.tensor(rows, device=device).long()
