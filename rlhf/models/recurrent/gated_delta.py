"""The gated delta rule of Qwen3-Next and Qwen3.5 on a token tree, with nothing computed twice.

The projections see each token once, and the convolution reads a token's ancestors. The scan runs once for
each segment, a stretch of the tree without a branch, from the final state of the segment above it. Segments
of one level and a like length share a call: padding that neither decays nor writes leaves a state as it is.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from rlhf.device import to_device
from rlhf.models.attention.tree import Indices, TokenTree, parents_of
from rlhf.models.fast_paths import agrees, noise, with_gradients
from rlhf.models.recurrent.mixers import Mixer

# By name, since a relative may differ only where a probe would not look.
_KNOWN_MIXERS = ("Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")
_CHUNK = 64  # tokens that the scan solves together
Scan = Callable[..., tuple[Tensor, Tensor]]


def is_gated_delta(module: Any) -> bool:
    """Whether this is a stock mixer that `MixBySegments` reproduces."""
    return type(module).__name__ in _KNOWN_MIXERS and module.activation == "silu"


def choose_scan(module: Any, like: Tensor) -> Scan:
    """flash-linear-attention's kernel if it is installed and passes its probe, and otherwise plain torch."""
    preferred = sys.modules[type(module).__module__].torch_chunk_gated_delta_rule
    reference = inspect.unwrap(preferred)

    def plain(query: Tensor, *others: Any, **options: Any) -> tuple[Tensor, Tensor]:
        return reference(query, *others, chunk_size=min(_CHUNK, query.shape[1]), **options)

    if like.is_cpu or find_spec("fla") is None:
        return plain

    def probe(scan: Scan) -> list[Tensor]:
        heads, dims = module.num_v_heads, (module.head_k_dim, module.head_v_dim)
        key, gates = noise(like, 2, 70, heads, dims[0], seed=1), noise(like, 2, 70, heads, seed=2).sigmoid()
        state = noise(like, 2, heads, *dims, seed=3).float()

        def run(value: Tensor) -> Tensor:
            parts = _scan(scan, [key.flip(1), key, value, -gates.float(), gates], state, keeps_state=True)
            return torch.cat([each.flatten().float() for each in parts])

        return with_gradients(run, noise(like, 2, 70, heads, dims[1]))

    is_exact = agrees("flash-linear-attention", partial(probe, preferred), partial(probe, plain), like.dtype)
    return preferred if is_exact else plain


@dataclass(frozen=True)
class _Call:
    """Segments that one scan computes."""

    tokens: Tensor  # [segments, width]; padding is the row past the last token
    parents: list[int]  # the last token before each segment, or -1
    forks: dict[int, int]  # by row: the last token of a segment that others follow


class MixBySegments:
    """Runs gated delta mixers on one tree."""

    def __init__(self, tree: TokenTree, device: torch.device, scan: Scan) -> None:
        self._scan, self._device, self._parents = scan, device, parents_of(tree)
        self._ancestors: list[Tensor] = []
        size, offset = len(tree.end), 0
        self._calls, places = list[_Call](), np.zeros(size, np.int64)
        for segments in _segments_by_call(tree, self._parents):
            tokens = np.full((len(segments), max(map(len, segments))), size)
            for row, each in enumerate(segments):
                tokens[row, : len(each)], places[each] = each, offset + np.arange(len(each))
                offset += tokens.shape[1]
            forks = {row: each[-1] for row, each in enumerate(segments) if tree.end[each[-1]] > each[-1] + 1}
            parents = [int(self._parents[each[0]]) for each in segments]
            self._calls.append(_Call(to_device(tokens, device), parents, forks))
        self._order = torch.cat([call.tokens.flatten() for call in self._calls])
        self._places = to_device(places, device)

    def __call__(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        module = mixer.module
        mixed, gate, write, decay = _project(module, hidden)
        mixed = silu(self._convolve(mixed, module.conv1d.weight[:, 0]))
        query, key, value = mixed.split([module.key_dim, module.key_dim, module.value_dim], dim=-1)
        query, key = (each.unflatten(1, (module.num_k_heads, -1)) for each in (query, key))
        if (sharing := module.num_v_heads // module.num_k_heads) > 1:
            query, key = (each.repeat_interleave(sharing, dim=1) for each in (query, key))
        decay = -module.A_log.float().exp() * softplus(decay.float() + module.dt_bias)
        value = value.unflatten(1, (module.num_v_heads, -1))
        scanned = self._scan_segments([query, key, value, decay, write.sigmoid()])
        normed = module.norm(scanned.flatten(0, 1), gate.reshape(-1, module.head_v_dim))
        return module.out_proj(normed.view(len(hidden), -1))

    def _convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """inputs: [tokens, channels]; weight: [channels, taps], whose last tap is for the token itself."""
        if not self._ancestors:
            above = parents = np.append(self._parents, -1) % (len(inputs) + 1)  # the last row is zeros
            for _ in range(weight.shape[1] - 1):
                self._ancestors.append(to_device(above[:-1], self._device))
                above = parents[above]
        own, *taps = weight.T.flip(0).contiguous().float()
        padded, total = pad(inputs, (0, 0, 0, 1)), inputs * own
        for ancestors, tap in zip(self._ancestors, taps, strict=True):
            total = total.addcmul(padded.index_select(0, ancestors), tap)
        return total.to(inputs.dtype)

    def _scan_segments(self, parts: list[Tensor]) -> Tensor:
        sizes = [call.tokens.numel() for call in self._calls]
        padded = [torch.cat([each, torch.zeros_like(each[:1])]) for each in parts]
        by_call = zip(*(each.index_select(0, self._order).split(sizes) for each in padded), strict=True)
        states, outputs = dict[int, Tensor](), []
        for call, own in zip(self._calls, by_call, strict=True):
            start = None if call.parents[0] < 0 else torch.stack([states[each] for each in call.parents])
            rows = [each.unflatten(0, call.tokens.shape) for each in own]
            output, final = _scan(self._scan, rows, start, keeps_state=bool(call.forks))
            outputs.append(output.flatten(0, 1))
            finals = final.unbind() if call.forks else ()
            states |= {token: finals[row] for row, token in call.forks.items()}
        return torch.cat(outputs).index_select(0, self._places)


def _scan(scan: Scan, parts: list[Tensor], start: Tensor | None, keeps_state: bool) -> tuple[Tensor, Tensor]:
    query, key, value, decay, write = parts
    options = {"initial_state": start, "output_final_state": keeps_state, "use_qk_l2norm_in_kernel": True}
    return scan(query, key, value, g=decay, beta=write, **options)


def _project(module: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The convolution's input, the output's gate, and the logits of how much to write and to decay."""
    if hasattr(module, "in_proj_qkv"):
        layers = module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a
        mixed, gate, write, decay = (layer(hidden) for layer in layers)
        return mixed, gate, write, decay
    joined = module.in_proj_qkvz(hidden[None]), module.in_proj_ba(hidden[None])
    *heads, gate, write, decay = (each[0] for each in module.fix_query_key_value_ordering(*joined))
    return torch.cat([each.flatten(1) for each in heads], dim=1), gate, write, decay


def _segments_by_call(tree: TokenTree, parents: Indices) -> list[list[range]]:
    """The segments of each level and power of two in length, from the roots down."""
    size = 1 + max(int(path[-1]) for path in tree.paths)  # what follows is padding
    parents = parents[:size]
    children = np.bincount(parents[parents >= 0], minlength=size)
    starts = np.flatnonzero((parents < 0) | (children[parents] > 1)).tolist()
    levels, calls = {-1: -1}, defaultdict[tuple[int, int], list[range]](list)
    for start, stop in zip(starts, [*starts[1:], size], strict=True):
        levels[stop - 1] = levels[int(parents[start])] + 1
        calls[levels[stop - 1], max(stop - start - 1, _CHUNK // 2 - 1).bit_length()].append(
            range(start, stop)
        )
    return [calls[key] for key in sorted(calls)]
