"""Paged attention that reads each block where it lies.

A tile is a small matrix of queries: the heads that share a KV head, and in a prompt those of the
next tokens too. Keys are stored transposed, so scores and output are both plain matrix products.

Memory is kept busy one phase ahead: a tile fetches its values while it scores its keys, and the
next tile's keys while it mixes its values.
"""

import numpy as np
from numba import njit, prange

from engines.kernels.batch import COUNT, FIRST, START, TABLE, Ints
from engines.kernels.cpu.elementwise import FAST, Float32s, exp, f32
from engines.kernels.cpu.sharing import NO_ITEM, Shares, divide, take
from engines.kernels.cpu.simd import FLOAT_BYTES, KEY_WIDTH, PANEL, ROWS, key_product, value_product

MAGNITUDE_BITS = 0x7FFFFFFF  # all of a float32's but the sign
SOFTMAX_STEP = 32  # scores are taken in multiples of it, so that no scalar loop is left to finish


@njit(parallel=True, nogil=True, cache=True)
def attention(
    qkv: Float32s, cache: Float32s, rows: Ints, tables: Ints, out: Float32s, threads: int
) -> None:
    """Writes every token's attention to `out`. It and `qkv` are (tokens, heads, head size)."""
    kv_heads = cache.shape[2]
    tiles = _list_tiles(rows, kv_heads, out.shape[1] // kv_heads)
    shares = divide(len(tiles), threads)
    for thread in prange(threads):
        _attend_share(qkv, cache, rows, tables, out, tiles, shares, np.int64(thread))


@njit(cache=True)
def _list_tiles(rows: Ints, kv_heads: int, group: int) -> Ints:
    """Returns each tile's row of the batch, its KV head, and its top among that head's queries."""
    count = 0
    for row in range(len(rows)):
        count += kv_heads * ((rows[row, COUNT] * group + ROWS - 1) // ROWS)
    tiles = np.empty((count, 3), np.int32)
    tile = 0
    for row in range(len(rows)):
        for kv_head in range(kv_heads):
            for top in range(0, rows[row, COUNT] * group, ROWS):
                tiles[tile] = (row, kv_head, top)
                tile += 1
    return tiles


@njit(error_model="numpy", cache=True)
def _attend_share(
    qkv: Float32s,
    cache: Float32s,
    rows: Ints,
    tables: Ints,
    out: Float32s,
    tiles: Ints,
    shares: Shares,
    thread: int,
) -> None:
    """Does each tile that this thread can take."""
    _, _, kv_heads, block_size, head_dim = cache.shape
    group = out.shape[1] // kv_heads
    scale = f32(head_dim**-0.5)
    longest = 0
    for row in range(len(rows)):
        longest = max(longest, rows[row, COUNT] + rows[row, START])
    # Whole blocks and steps fit. The odd cache line keeps the rows out of each other's cache sets.
    score_columns = _whole_steps(longest + block_size) + 16

    queries = np.empty((ROWS, head_dim), f32)
    mixed = np.empty((ROWS, head_dim), f32)
    scores = np.empty((ROWS, score_columns), f32)
    totals = np.empty(ROWS, f32)

    while True:
        tile = take(shares, thread)
        if tile == NO_ITEM:
            return
        row, kv_head, top = tiles[tile]
        next_row, next_kv_head, _ = tiles[min(tile + 1, len(tiles) - 1)]
        first = rows[row, FIRST]
        start = rows[row, START]
        table = _table_of(rows[row], tables, block_size)
        next_table = _table_of(rows[next_row], tables, block_size)
        height = min(ROWS, rows[row, COUNT] * group - top)
        length = start + (top + height - 1) // group + 1  # what the tile's last row sees
        for r in range(height):
            token = first + (top + r) // group
            head = kv_head * group + (top + r) % group
            for i in range(head_dim):
                queries[r, i] = qkv[token, head, i] * scale

        _score(queries, height, cache, table, kv_head, length, scores)
        for r in range(height):
            visible = start + (top + r) // group + 1
            totals[r] = _exponentiate(scores[r], visible, length)
        _mix(scores, height, cache, table, kv_head, length, mixed, next_table, next_kv_head)

        for r in range(height):
            token = first + (top + r) // group
            head = kv_head * group + (top + r) % group
            inverse = f32(1) / totals[r]
            for i in range(head_dim):
                out[token, head, i] = mixed[r, i] * inverse


@njit(cache=True)
def _table_of(row: Ints, tables: Ints, block_size: int) -> Ints:
    """Returns the blocks that hold a row's context."""
    blocks = (row[START] + row[COUNT] + block_size - 1) // block_size
    return tables[row[TABLE] : row[TABLE] + blocks]


@njit(cache=True)
def _whole_steps(scores: int) -> int:
    return (scores + SOFTMAX_STEP - 1) // SOFTMAX_STEP * SOFTMAX_STEP


@njit(cache=True)
def _score(
    queries: Float32s,
    height: int,
    cache: Float32s,
    table: Ints,
    kv_head: int,
    length: int,
    scores: Float32s,
) -> None:
    """Sets `scores` to the first `height` queries times the context's keys, block by block."""
    _, key_blocks, kv_heads, block_size, head_dim = cache.shape  # the values lie after all the keys
    head_values = block_size * head_dim  # that one head has in one block
    for index in range((length + block_size - 1) // block_size):
        keys = (table[index] * kv_heads + kv_head) * head_values
        values = keys + key_blocks * kv_heads * head_values
        for column in range(0, block_size, KEY_WIDTH):
            a = (queries, 0, head_dim)
            b = (cache, keys + column, block_size)
            c = (scores, index * block_size + column, scores.shape[1])
            size = (height, head_dim, block_size - column)
            add = False
            fetched = np.int64(cache.ctypes.data) + FLOAT_BYTES * (values + column * head_dim)
            ahead = (fetched, FLOAT_BYTES * min(KEY_WIDTH, block_size - column))
            key_product(a, b, c, size, add, ahead)


@njit(fastmath=FAST | {"nnan"}, cache=True)
def _exponentiate(scores: Float32s, visible: int, length: int) -> np.float32:
    """Turns the first `visible` scores into the softmax's numerators, and returns their sum.

    Later positions, up to `length`, get no weight.
    """
    padded = _whole_steps(visible)
    scores[visible:padded] = scores[0]  # which leaves the maximum as it is

    # Floats order as integers do once the negative ones' other bits are flipped, and an integer
    # maximum vectorises.
    bits = scores.view(np.int32)
    top = np.int32(-(2**31))
    for i in range(padded):
        top = max(top, np.int32(bits[i] ^ ((bits[i] >> 31) & MAGNITUDE_BITS)))
    peak = np.int32(top ^ ((top >> 31) & MAGNITUDE_BITS)).view(np.float32)

    for i in range(padded):
        scores[i] = exp(scores[i] - peak)
    scores[visible : max(padded, length)] = 0
    total = f32(0)
    for i in range(padded):
        total += scores[i]
    return total


@njit(cache=True)
def _mix(
    weights: Float32s,
    height: int,
    cache: Float32s,
    table: Ints,
    kv_head: int,
    length: int,
    mixed: Float32s,
    next_table: Ints,
    next_kv_head: int,
) -> None:
    """Sets `mixed` to the first `height` rows of weights times the context's values."""
    _, key_blocks, kv_heads, block_size, head_dim = cache.shape
    head_values = block_size * head_dim
    for index in range((length + block_size - 1) // block_size):
        values = ((key_blocks + table[index]) * kv_heads + kv_head) * head_values
        next_block = next_table[min(index, len(next_table) - 1)]
        next_keys = (next_block * kv_heads + next_kv_head) * head_values
        # The rest of the block may hold anything, NaN too.
        written = min(block_size, length - index * block_size)
        for column in range(0, head_dim, PANEL):
            a = (weights, index * block_size, weights.shape[1])
            b = (cache, values + column, head_dim)
            c = (mixed, column, head_dim)
            size = (height, written, head_dim - column)
            add = index > 0
            fetched = np.int64(cache.ctypes.data) + FLOAT_BYTES * (next_keys + column * block_size)
            ahead = (fetched, FLOAT_BYTES * min(PANEL, head_dim - column))
            value_product(a, b, c, size, add, ahead)
