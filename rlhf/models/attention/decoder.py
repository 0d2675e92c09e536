"""Runs a model up to its final hidden states: as a token tree, or as plain rows on the stock attention."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.device import to_device
from rlhf.episode import Identities, ids_of
from rlhf.models.attention.interface import Attend, AttentionLayer, layer_windows
from rlhf.models.attention.sequence_parallel import SequenceParallel
from rlhf.models.attention.tree import Indices, TokenTree

AttentionCall = tuple[AttentionLayer, list[Tensor], Tensor | None]  # with query, key and value, and the sinks


class AttendOnTree(Attend, Protocol):
    """Attention for the tokens of one tree, which may have been padded."""

    tree: TokenTree


@dataclass(frozen=True)
class States:
    """Final hidden states for a list of tokens. Tokens with one prefix have the same row."""

    hidden: Tensor  # [rows, width]
    rows: Indices  # [tokens]
    parallel: SequenceParallel | None = None  # with it, `hidden` holds only this rank's slice of the rows

    def select(self, rows: Indices) -> Tensor:
        """The hidden states of those rows."""
        return self.compute(rows, lambda hidden, _: hidden)

    def compute(self, rows: Indices, function: Callable[[Tensor, Indices], Tensor]) -> Tensor:
        """A result for each of those rows. `function` gets some rows' states, and their places in `rows`."""
        if self.parallel is not None:
            return self.parallel.at_rows(self.hidden, rows, function)
        return function(
            self.hidden.index_select(0, to_device(rows, self.hidden.device)), np.arange(len(rows))
        )


def packed_states(
    model: PreTrainedModel,
    token_ids: Indices | Tensor,
    positions: Indices | Tensor,
    attend: Attend,
    **context: object,
) -> Tensor:
    """token_ids: [tokens]; positions: the same, or [3, tokens] for M-RoPE. Returns [tokens, width].

    `context` holds a hybrid model's `mix` and a vision model's `images`, where they are not None.
    """
    ids, places = (e if isinstance(e, Tensor) else to_device(e, model.device) for e in (token_ids, positions))
    output = model.base_model(
        input_ids=ids[None],
        position_ids=places.unsqueeze(-2),
        use_cache=False,
        attend=attend,
        windows=layer_windows(model.config.get_text_config()),
        **{name: each for name, each in context.items() if each is not None},
    )
    return output.last_hidden_state.squeeze(0)


@torch.no_grad()
def attention_calls(model: PreTrainedModel) -> list[AttentionCall]:
    """What each layer hands its attention function, in a pass over two tokens."""
    calls: list[AttentionCall] = []

    def record(
        layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
    ) -> Tensor:
        calls.append((layer, [query, key, value], None if sinks is None else sinks.detach().clone()))
        return query.new_zeros(*query.shape[:2], value.shape[-1])

    packed_states(model, np.arange(2), np.arange(2), record)
    return calls


def distinct_kinds(calls: list[AttentionCall]) -> list[AttentionCall]:
    """One call for each window and shape of heads."""
    return list({(call[0].window, *(part.shape for part in call[1])): call for call in calls}.values())


def row_states(model: PreTrainedModel, sequences: list[Identities], positions: list[Indices]) -> States:
    """The states at each sequence's `positions`, one sequence after the other, with nothing shared."""
    width = max(map(len, sequences))
    padded = padded_rows(sequences, model.device)
    hidden = model.base_model(input_ids=padded, use_cache=False).last_hidden_state
    rows = [row * width + where for row, where in enumerate(positions)]
    return States(hidden.flatten(0, 1), np.concatenate(rows))


def padded_rows(sequences: list[Identities], device: torch.device) -> Tensor:
    """Padding on the right needs no mask, since no real token comes after it."""
    width = max(map(len, sequences))
    rows = np.stack([np.pad(tokens, (0, width - len(tokens)), mode="edge") for tokens in sequences])
    return to_device(ids_of(rows), device, torch.long)
