"""What FlexAttention's kernel computes, as dense attention with a gradient."""

import torch
from torch.nn.attention.flex_attention import AuxOutput
from torch.utils.checkpoint import checkpoint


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
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError("Expect query and key/value to have the same number of heads.")
    lengths = query.shape[2], key.shape[2]
    if block_mask is not None and tuple(block_mask.seq_lengths) != lengths:
        raise ValueError(f"block_mask was created for {block_mask.seq_lengths}, and not for {lengths}.")
    if (kernel_options or {}).get("IS_DIVISIBLE") and any(length % 128 for length in lengths):
        raise ValueError(f"With IS_DIVISIBLE, the kernel would read beyond {lengths} tokens.")
    arguments = query, key, value, score_mod, block_mask, query.shape[-1] ** -0.5 if scale is None else scale
    # The kernel keeps no scores for the backward pass, and they would fill the card.
    output, lse = checkpoint(_attend, *arguments, use_reentrant=False, preserve_rng_state=False)
    if return_aux is not None:
        return output, AuxOutput(lse=lse if return_aux.lse else None)
    return (output, lse) if return_lse else output


def _attend(query, key, value, score_mod, block_mask, scale):
    group = query.shape[1] // key.shape[1]
    keys, values = (each.float().repeat_interleave(group, dim=1) for each in (key, value))
    scores = query.float() @ keys.mT * scale
    indices = [
        torch.arange(size, device=query.device).view(-1, *[1] * (3 - axis))
        for axis, size in enumerate(scores.shape)
    ]
    if score_mod is not None:
        scores = score_mod(scores, *indices)
    if block_mask is not None:
        scores = scores.masked_fill(~_seen(block_mask, indices), -torch.inf)
    # A query that sees no key gives zeros.
    is_blind = scores.amax(-1, keepdim=True) == -torch.inf
    scores = scores.masked_fill(is_blind, 0)
    output = (scores.softmax(-1) @ values).masked_fill(is_blind, 0)
    return output.to(query.dtype), scores.logsumexp(-1).masked_fill(is_blind[..., 0], -torch.inf)


def _seen(mask, indices):
    """The kernel visits only the tiles that are listed, and asks `mask_mod` only in the mixed ones."""
    rows, columns = (each.flatten() // size for each, size in zip(indices[2:], mask.BLOCK_SIZE, strict=True))

    def listed(counts, tiles):
        every = torch.arange(tiles.shape[-1], device=tiles.device)
        is_listed = (tiles[..., None] == every) & (every < counts[..., None])[..., None]
        return is_listed.any(-2)[:, :, rows][..., columns]

    seen = listed(mask.kv_num_blocks, mask.kv_indices) & mask.mask_mod(*indices)
    if mask.full_kv_num_blocks is None:
        return seen
    return seen | listed(mask.full_kv_num_blocks, mask.full_kv_indices)
