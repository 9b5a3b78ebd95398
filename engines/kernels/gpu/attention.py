"""One paged attention kernel for decodes and prompt chunks alike, with an online softmax.

A tile is some consecutive tokens of one request. Its rows are those tokens times the query heads
that share a KV head, so that head's keys and values are read once. When there are too few tiles to
fill the GPU, each context is split over several programs, and `combine` merges their results.
"""

import triton
import triton.language as tl

from engines.kernels import batch
from engines.kernels.gpu.elementwise import Pointer

# A tile is described as a batch's row is. A kernel can read a global only if it is a constexpr.
TILE_FIELDS = tl.constexpr(batch.ROW_FIELDS)
FIRST = tl.constexpr(batch.FIRST)
COUNT = tl.constexpr(batch.COUNT)
START = tl.constexpr(batch.START)
TABLE = tl.constexpr(batch.TABLE)


@triton.jit
def attend(
    qkv: Pointer,
    keys: Pointer,
    values: Pointer,
    tiles: Pointer,
    tables: Pointer,
    out: Pointer,
    partials: Pointer,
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
    """One program for each KV head, tile and split.

    With one split it writes `out`. With more it writes `partials` and `log_totals`, for `combine`.
    """
    kv_head = tl.program_id(0) % KV_HEADS
    tile = tl.program_id(0) // KV_HEADS
    split = tl.program_id(1)
    fields = tiles + tile * TILE_FIELDS
    first = tl.load(fields + FIRST)
    count = tl.load(fields + COUNT)
    if count == 0:  # a graph's padding
        return
    start = tl.load(fields + START)
    table = tables + tl.load(fields + TABLE)

    row = tl.arange(0, BLOCK_M)
    d = tl.arange(0, BLOCK_D)[None, :]
    token = row // GROUP
    head = kv_head * GROUP + row % GROUP
    real = (token < count)[:, None] & (d < DIM)
    query_head = (first + token) * (GROUP + 2) * KV_HEADS + head  # counted through all of `qkv`
    queries = tl.load(qkv + query_head[:, None] * DIM + d, real, 0.0)

    length = start + count
    share = tl.cdiv(tl.cdiv(length, BLOCK_N), SPLITS) * BLOCK_N  # of the context, for each split
    begin = split * share
    end = tl.minimum(length, begin + share)
    # Most of a context is visible to all of the tile's tokens, and needs no mask.
    masked_from = tl.maximum(begin, tl.minimum(end, start + 1) // BLOCK_N * BLOCK_N)
    # The peak is finite, so that a row which sees nothing of this split gets zeros and not NaN.
    peak = tl.full([BLOCK_M], -1e30, tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    mixed = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    scale: tl.constexpr = 1.4426950408889634 / DIM**0.5  # log2(e), since exp2 is the cheaper
    for masked in tl.static_range(2):
        low = masked_from if masked else begin
        high = end if masked else masked_from
        for offset in range(low, high, BLOCK_N):
            position = offset + tl.arange(0, BLOCK_N)
            # Unwritten slots may hold anything, NaN too.
            written = position < end if masked else tl.full([BLOCK_N], True, tl.int1)
            block = tl.load(table + position // PAGE, written, 0).to(tl.int64)
            place = (((block * KV_HEADS + kv_head) * PAGE + position % PAGE) * DIM)[:, None] + d
            stored = written[:, None] & (d < DIM)
            block_keys = tl.load(keys + place, stored, 0.0)
            scores = tl.dot(queries, tl.trans(block_keys), input_precision="ieee")
            if masked:
                visible = position[None, :] <= (start + token)[:, None]
                scores = tl.where(visible, scores, float("-inf"))

            new_peak = tl.maximum(peak, tl.max(scores, axis=1) * scale)
            weights = tl.exp2(scores * scale - new_peak[:, None])
            decay = tl.exp2(peak - new_peak)  # rescales what was summed under the old peak
            total = total * decay + tl.sum(weights, axis=1)
            peak = new_peak
            block_values = tl.load(values + place, stored, 0.0)
            weights = weights.to(block_values.dtype)
            mixed = tl.dot(weights, block_values, mixed * decay[:, None], input_precision="ieee")

    total = tl.maximum(total, 1e-30)
    if SPLITS == 1:
        out_head = (first + token) * GROUP * KV_HEADS + head
        tl.store(out + out_head[:, None] * DIM + d, mixed / total[:, None], real)
    else:
        part = (tl.program_id(0) * BLOCK_M + row) * SPLITS + split
        tl.store(partials + part[:, None] * DIM + d, mixed / total[:, None], real)
        tl.store(log_totals + part, peak + tl.log2(total), token < count)


@triton.jit
def combine(
    tiles: Pointer,
    partials: Pointer,
    log_totals: Pointer,
    out: Pointer,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """One program for each KV head, tile and row. It weighs the splits by their softmax totals."""
    kv_head = tl.program_id(0) % KV_HEADS
    tile = tl.program_id(0) // KV_HEADS
    row = tl.program_id(1)
    fields = tiles + tile * TILE_FIELDS
    if row // GROUP >= tl.load(fields + COUNT):
        return
    part = (tl.program_id(0) * BLOCK_M + row) * SPLITS + tl.arange(0, SPLITS)
    d = tl.arange(0, BLOCK_D)
    logs = tl.load(log_totals + part)
    weights = tl.exp2(logs - tl.max(logs))
    by_split = tl.load(partials + part[:, None] * DIM + d[None, :], d[None, :] < DIM)
    mixed = tl.sum(by_split * weights[:, None], axis=0)

    token = tl.load(fields + FIRST) + row // GROUP
    head = kv_head * GROUP + row % GROUP
    tl.store(out + (token * GROUP * KV_HEADS + head) * DIM + d, mixed / tl.sum(weights), d < DIM)
