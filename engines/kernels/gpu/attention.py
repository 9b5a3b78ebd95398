"""One paged attention kernel for decodes and prompt chunks alike, with an online softmax.

A tile is some consecutive tokens of one request. Its rows are those tokens times the query heads that share a
KV head, so that head's keys and values are read once. When there are too few tiles to fill the GPU, each
context is split over several programs, and `combine` merges their parts.
"""

from typing import TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor


@triton.jit
def attend(
    qkv: Pointer,
    keys: Pointer,
    values: Pointer,
    tiles: Pointer,
    tables: Pointer,
    out: Pointer,
    parts: Pointer,
    log_totals: Pointer,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """One program for each KV head, tile and split. A tile is described as a batch's row is."""
    kv_head, tile, split = (
        tl.program_id(0) % KV_HEADS,
        tl.program_id(0) // KV_HEADS,
        tl.program_id(1),
    )
    first, count = tl.load(tiles + 4 * tile), tl.load(tiles + 4 * tile + 1)
    if count == 0:  # a graph's padding
        return
    start, table = tl.load(tiles + 4 * tile + 2), tables + tl.load(tiles + 4 * tile + 3)

    row, d = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    token, head = row // GROUP, kv_head * GROUP + row % GROUP
    real = (token < count)[:, None] & (d < DIM)
    queries = tl.load(
        qkv + ((first + token) * (GROUP + 2) * KV_HEADS + head)[:, None] * DIM + d, real, 0.0
    )

    length = start + count
    share = tl.cdiv(tl.cdiv(length, BLOCK_N), SPLITS) * BLOCK_N
    end = tl.minimum(length, (split + 1) * share)
    scale: tl.constexpr = 1.4426950408889634 / DIM**0.5  # log2(e), since exp2 is the cheaper
    # Finite, so that a row which sees nothing of this split gets zeros and not NaN.
    peak = tl.full([BLOCK_M], -1e30, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    mixed = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for offset in range(split * share, end, BLOCK_N):
        position = offset + tl.arange(0, BLOCK_N)
        block = tl.load(table + position // PAGE, position < end, 0).to(tl.int64)
        place = (((block * KV_HEADS + kv_head) * PAGE + position % PAGE) * DIM)[:, None] + d
        written = (position < end)[:, None] & (d < DIM)  # other slots may hold anything, NaN too
        scores = (
            tl.dot(queries, tl.trans(tl.load(keys + place, written, 0.0)), input_precision="ieee")
            * scale
        )
        scores = tl.where(position[None, :] <= (start + token)[:, None], scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total, peak = total * decay + tl.sum(weights, axis=1), new_peak
        block_values = tl.load(values + place, written, 0.0)
        mixed = tl.dot(
            weights.to(block_values.dtype),
            block_values,
            mixed * decay[:, None],
            input_precision="ieee",
        )

    total = tl.maximum(total, 1e-30)
    if SPLITS == 1:
        tl.store(
            out + ((first + token) * GROUP * KV_HEADS + head)[:, None] * DIM + d,
            mixed / total[:, None],
            real,
        )
    else:
        part = (tl.program_id(0) * BLOCK_M + row) * SPLITS + split
        tl.store(parts + part[:, None] * DIM + d, mixed / total[:, None], real)
        tl.store(log_totals + part, peak + tl.log2(total), token < count)


@triton.jit
def combine(
    tiles: Pointer,
    parts: Pointer,
    log_totals: Pointer,
    out: Pointer,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """One program for each KV head, tile and row: weighs each split's part by its share of the softmax."""
    kv_head, tile, row = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS, tl.program_id(1)
    if row // GROUP >= tl.load(tiles + 4 * tile + 1):
        return
    part, d = (
        (tl.program_id(0) * BLOCK_M + row) * SPLITS + tl.arange(0, SPLITS),
        tl.arange(0, BLOCK_D),
    )
    logs = tl.load(log_totals + part)
    weights = tl.exp2(logs - tl.max(logs))
    mixed = tl.sum(
        tl.load(parts + part[:, None] * DIM + d[None, :], d[None, :] < DIM) * weights[:, None],
        axis=0,
    )
    token, head = tl.load(tiles + 4 * tile) + row // GROUP, kv_head * GROUP + row % GROUP
    tl.store(out + (token * GROUP * KV_HEADS + head) * DIM + d, mixed / tl.sum(weights), d < DIM)
