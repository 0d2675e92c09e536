"""The engine's Triton kernels: one writes new keys and values into the KV cache, and one attends to it.

Both read the cache's addresses from device memory. A CUDA graph would keep an address that was passed as
an argument, and so could not outlive the cache, which is freed whenever the learner needs the room.
"""

import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def _pointer(address: tl.tensor, element: tl.constexpr) -> tl.tensor:
    """To the start of a torch allocation. Without the hint on its alignment, nothing is vectorised."""
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(element)), 16)


@triton.jit  # type: ignore[untyped-decorator]
def _copy_row(source: tl.tensor, target: tl.tensor, WIDTH: tl.constexpr) -> None:
    columns = tl.program_id(1) * 1024 + tl.arange(0, 1024)
    tl.store(target + columns, tl.load(source + columns, columns < WIDTH), columns < WIDTH)


@triton.jit  # type: ignore[untyped-decorator]
def write_cache(
    key: tl.tensor,  # [tokens, KEY_WIDTH]
    value: tl.tensor,  # [tokens, VALUE_WIDTH]
    slots: tl.tensor,  # [tokens]
    cache: tl.tensor,  # the addresses of the layer's keys and values
    key_stride: int,
    value_stride: int,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
) -> None:
    """The grid is tokens by runs of 1,024 columns."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token)
    keys, values = _pointer(cache, key.dtype.element_ty), _pointer(cache + 1, value.dtype.element_ty)
    _copy_row(key + token * key_stride, keys + slot * KEY_WIDTH, KEY_WIDTH)
    _copy_row(value + token * value_stride, values + slot * VALUE_WIDTH, VALUE_WIDTH)


@triton.jit  # type: ignore[untyped-decorator]
def attend_to_cache(
    query: tl.tensor,  # [tokens, KV_HEADS * GROUP, KEY_DIM]
    output: tl.tensor,  # [tokens, KV_HEADS * GROUP, SPLITS, VALUE_DIM]
    log_sums: tl.tensor,  # [tokens, KV_HEADS * GROUP, SPLITS], or None for one split
    sinks: tl.tensor,  # [KV_HEADS * GROUP], or None
    cache: tl.tensor,  # the addresses of the layer's keys and values
    tiles: tl.tensor,  # [4, tiles], as `kernel_attention.tile` makes them
    window: int,
    scale: float,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Flash attention along a path of slots. The grid is tiles, by KV heads and blocks of rows, by splits.

    A row is one token's query head. The heads that share a KV head lie in one block, so it is read once.
    Each split takes an equal part of the keys, and `log_sums` says how to weigh their outputs.
    """
    field, fields_apart = tiles + tl.program_id(0), tl.num_programs(0)
    first_token, count = tl.load(field), tl.load(field + fields_apart).to(tl.int32)
    kv_head, first_row = tl.program_id(1) % KV_HEADS, tl.program_id(1) // KV_HEADS * BLOCK_ROWS
    if first_row >= count * GROUP:
        return
    first_depth = tl.load(field + 2 * fields_apart).to(tl.int32)
    path = tl.load(field + 3 * fields_apart).to(tl.pointer_type(tl.int32))
    keys, values = _pointer(cache, query.dtype.element_ty), _pointer(cache + 1, query.dtype.element_ty)

    rows, split = first_row + tl.arange(0, BLOCK_ROWS), tl.program_id(2)
    is_real, depth, head = rows < count * GROUP, first_depth + rows // GROUP, kv_head * GROUP + rows % GROUP
    place = (first_token + rows // GROUP) * (KV_HEADS * GROUP) + head
    key_columns, value_columns = tl.arange(0, PADDED_KEY_DIM)[None], tl.arange(0, PADDED_VALUE_DIM)[None]
    in_key, in_value = key_columns < KEY_DIM, value_columns < VALUE_DIM
    queries = tl.load(query + place[:, None] * KEY_DIM + key_columns, is_real[:, None] & in_key, 0.0)

    start = tl.maximum(first_depth + first_row // GROUP - window + 1, 0)
    stop = first_depth + tl.minimum(count, tl.cdiv(first_row + BLOCK_ROWS, GROUP))
    part = tl.cdiv(stop - start, SPLITS * BLOCK_KEYS) * BLOCK_KEYS
    start, stop = start + split * part, tl.minimum(stop, start + (split + 1) * part)

    # The running maximum starts finite, so that a row that sees no key of a block gets no NaN.
    highest, total = tl.full([BLOCK_ROWS], -1e30, tl.float32), tl.zeros([BLOCK_ROWS], tl.float32)
    if sinks is not None:  # a sink is one more score, with no value
        highest = tl.where(split == 0, tl.load(sinks + head).to(tl.float32), highest)
        total = tl.where(split == 0, 1.0, total)
    weighted = tl.zeros([BLOCK_ROWS, PADDED_VALUE_DIM], tl.float32)
    for block in range(start, stop, BLOCK_KEYS):
        key_depth = block + tl.arange(0, BLOCK_KEYS)
        in_part = key_depth < stop
        cached = tl.load(path + key_depth, in_part, 0).to(tl.int64)[:, None] * KV_HEADS + kv_head
        key = tl.load(keys + cached * KEY_DIM + key_columns, in_part[:, None] & in_key, 0.0)
        scores = tl.dot(queries, tl.trans(key), input_precision="ieee") * scale
        if SOFTCAP is not None:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)  # tanh
        distance = depth[:, None] - key_depth[None]
        scores = tl.where(in_part[None] & (distance >= 0) & (distance < window), scores, float("-inf"))
        raised = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - raised[:, None]), tl.exp(highest - raised)
        value = tl.load(values + cached * VALUE_DIM + value_columns, in_part[:, None] & in_value, 0.0)
        weighted = tl.dot(weights.to(value.dtype), value, weighted * decay[:, None], input_precision="ieee")
        highest, total = raised, total * decay + tl.sum(weights, 1)

    total, place = tl.maximum(total, 1e-30), place * SPLITS + split
    result = (weighted / total[:, None]).to(output.dtype.element_ty)
    tl.store(output + place[:, None] * VALUE_DIM + value_columns, result, is_real[:, None] & in_value)
    if log_sums is not None:
        tl.store(log_sums + place, highest + tl.log(total), is_real)
