"""What FlexAttention's kernel computes, with a gradient, in plain torch on one row of tiles at a time."""

from functools import partial

import torch
from torch.nn.attention.flex_attention import AuxOutput

from tests.gpu_sim.card import gpu, thread
from tests.gpu_sim.memory import DEVICE, on_device, put, tensors_in, unsimulated


def dense_flex_attention(
    query,
    key,
    value,
    score_mod=None,
    block_mask=None,
    scale=None,
    enable_gqa=False,
    return_lse=False,
    kernel_options=None,
    *,
    return_aux=None,
):
    lengths, score_mod = (query.shape[2], key.shape[2]), score_mod or (lambda score, *_: score)
    if thread.graph is not None or block_mask.kv_num_blocks.shape[:2] != (1, 1):
        raise NotImplementedError("The simulated FlexAttention takes one mask for all heads, outside graphs.")
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError("Expect query and key/value to have the same number of heads.")
    if tuple(block_mask.seq_lengths) != lengths:
        raise ValueError(f"block_mask was created for {block_mask.seq_lengths}, and not for {lengths}.")
    if (kernel_options or {}).get("IS_DIVISIBLE") and any(length % 128 for length in lengths):
        raise ValueError(f"With IS_DIVISIBLE, the kernel would read beyond {lengths} tokens.")
    if not all(map(on_device, tensors_in(query, key, value, block_mask.as_tuple()))):
        raise RuntimeError("Expected all tensors of FlexAttention to be on the same device.")
    # One call on the device shows whether these two hold tensors of the host.
    origin = [torch.zeros(1, dtype=torch.int32, device=query.device)] * 4
    block_mask.mask_mod(*origin)
    if score_mod(query.new_zeros(1), *origin).requires_grad:
        raise NotImplementedError("The simulated FlexAttention has no gradient for a tensor in score_mod.")
    attend = partial(_attend, score_mod, block_mask, query.shape[-1] ** -0.5 if scale is None else scale)
    output, lse = _Kernel.apply(attend, block_mask.BLOCK_SIZE[0], query, key, value)
    if return_aux is not None:
        return output, AuxOutput(lse=lse if return_aux.lse else None)
    return (output, lse) if return_lse else output


class _Kernel(torch.autograd.Function):
    """Like the real one, it keeps no scores, and they take none of the card's memory."""

    @staticmethod
    def forward(context, attend, tile, query, key, value):
        context.attend, context.tile = attend, tile
        context.save_for_backward(query, key, value)
        with unsimulated():
            keys, values = key.float(), value.float()
            rows = [attend(row, part, keys, values) for row, part in enumerate(query.float().split(tile, 2))]
            output, lse = (torch.cat(parts, 2) for parts in zip(*rows, strict=True))
            return _on_device(output.to(query.dtype), lse)

    @staticmethod
    def backward(context, *gradients):
        gpu.count_kernel("flex_attention backward")
        with unsimulated(), torch.enable_grad():
            inputs = context.saved_tensors
            query, keys, values = leaves = [each.detach().float().requires_grad_() for each in inputs]
            parts = (each.float().split(context.tile, 2) for each in (query, *gradients))
            for row, (part, *directions) in enumerate(zip(*parts, strict=True)):
                results = context.attend(row, part, keys, values)
                torch.autograd.backward(results, directions)
            return None, None, *_on_device(*(each.grad.to(inputs[0].dtype) for each in leaves))


def _on_device(*tensors):
    for tensor in tensors:
        put(tensor, DEVICE)
    return tensors


def _attend(score_mod, mask, scale, row, queries, keys, values):
    """The kernel visits only the tiles that are listed, and asks `mask_mod` only in the mixed ones."""
    height, width = mask.BLOCK_SIZE

    def listed(counts, tiles):
        starts = (
            torch.zeros(0, dtype=torch.int32) if counts is None else tiles[0, 0, row, : counts[0, 0, row]]
        )
        positions = (starts[:, None] * width + torch.arange(width)).flatten()
        return positions[positions < keys.shape[2]]

    mixed = listed(mask.kv_num_blocks, mask.kv_indices)
    columns = torch.cat([mixed, listed(mask.full_kv_num_blocks, mask.full_kv_indices)])
    group = queries.shape[1] // keys.shape[1]
    keys, values = (each[:, :, columns].repeat_interleave(group, dim=1) for each in (keys, values))
    batch, head, query = (torch.arange(size) for size in queries.shape[:3])
    indices = batch[:, None, None, None], head[:, None, None], row * height + query[:, None], columns
    seen = mask.mask_mod(*indices) | (torch.arange(len(columns)) >= len(mixed))
    is_blind = ~seen.any(-1, keepdim=True)  # a query that sees no key gives zeros
    scores = score_mod(queries * scale @ keys.mT, *indices).masked_fill(~(seen | is_blind), -torch.inf)
    weights = scores.softmax(-1)
    # This is the log of the sum of the exponentials, which would be slow to compute from minus infinity.
    lse = scores.amax(-1) - weights.amax(-1).log() if len(columns) else scores.sum(-1)
    return (weights @ values).masked_fill(is_blind, 0), lse.masked_fill(is_blind[..., 0], -torch.inf)
