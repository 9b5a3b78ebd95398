"""Paged attention that reads each block where it lies.

A tile is a small matrix of queries: the heads that share a KV head, and in a prompt those of the
next tokens too. Keys are stored transposed, so scores and output are both plain matrix products.
"""

import numpy as np
from numba import njit, prange

from engines.kernels.batch import COUNT, FIRST, START, TABLE, Ints
from engines.kernels.cpu.elementwise import FAST, Float32s, exp, f32
from engines.kernels.cpu.simd import FLOAT_BYTES, KEY_WIDTH, PANEL, ROWS, key_product, value_product

MAGNITUDE_BITS = 0x7FFFFFFF  # all of a float32's but the sign


@njit(parallel=True, nogil=True, cache=True)
def attention(
    qkv: Float32s, cache: Float32s, rows: Ints, tables: Ints, out: Float32s, threads: int
) -> None:
    """Writes every token's attention to `out`. It and `qkv` are (tokens, heads, head size)."""
    for thread in prange(threads):
        _attend_share(qkv, cache, rows, tables, out, np.int64(thread), threads)


@njit(cache=True)
def _attend_share(
    qkv: Float32s,
    cache: Float32s,
    rows: Ints,
    tables: Ints,
    out: Float32s,
    thread: int,
    threads: int,
) -> None:
    """Does one thread's tiles. They are dealt like cards, to even out long and short contexts."""
    _, _, kv_heads, block_size, head_dim = cache.shape
    group = out.shape[1] // kv_heads
    scale = f32(head_dim**-0.5)
    longest = 0
    for row in range(len(rows)):
        longest = max(longest, rows[row, COUNT] + rows[row, START])
    score_columns = (longest + block_size) // 16 * 16 + 16  # whole blocks, in whole cache lines

    queries = np.empty((ROWS, head_dim), f32)
    mixed = np.empty((ROWS, head_dim), f32)
    scores = np.empty((ROWS, score_columns), f32)
    totals = np.empty(ROWS, f32)

    dealt = 0
    for row in range(len(rows)):
        first = rows[row, FIRST]
        count = rows[row, COUNT]
        start = rows[row, START]
        table = tables[rows[row, TABLE] :]
        for kv_head in range(kv_heads):
            for top in range(0, count * group, ROWS):
                dealt += 1
                if dealt % threads != thread:
                    continue
                height = min(ROWS, count * group - top)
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
                _mix(scores, height, cache, table, kv_head, length, mixed)

                for r in range(height):
                    token = first + (top + r) // group
                    head = kv_head * group + (top + r) % group
                    inverse = f32(1) / totals[r]
                    for i in range(head_dim):
                        out[token, head, i] = mixed[r, i] * inverse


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
    _, _, kv_heads, block_size, head_dim = cache.shape
    head_values = block_size * head_dim  # that one head has in one block
    blocks = (length + block_size - 1) // block_size
    for index in range(blocks):
        next_index = min(index + 1, blocks - 1)
        here = (table[index] * kv_heads + kv_head) * head_values
        following = (table[next_index] * kv_heads + kv_head) * head_values
        for column in range(0, block_size, KEY_WIDTH):
            a = (queries, 0, head_dim)
            b = (cache, here + column, block_size)
            c = (scores, index * block_size + column, scores.shape[1])
            size = (height, head_dim, block_size - column)
            next_keys = np.int64(cache.ctypes.data) + FLOAT_BYTES * (following + column)
            ahead = (next_keys, FLOAT_BYTES * block_size)
            add = False
            key_product(a, b, c, size, add, ahead)


@njit(fastmath=FAST | {"nnan"}, cache=True)
def _exponentiate(scores: Float32s, visible: int, length: int) -> np.float32:
    """Turns the first `visible` scores into the softmax's numerators, and returns their sum.

    Later positions, up to `length`, get no weight.
    """
    # Floats order as integers do once the negative ones' other bits are flipped, and an integer
    # maximum vectorises.
    bits = scores.view(np.int32)
    top = np.int32(-(2**31))
    for i in range(visible):
        top = max(top, np.int32(bits[i] ^ ((bits[i] >> 31) & MAGNITUDE_BITS)))
    peak = np.int32(top ^ ((top >> 31) & MAGNITUDE_BITS)).view(np.float32)

    for i in range(visible):
        scores[i] = exp(scores[i] - peak)
    total = f32(0)
    for i in range(visible):
        total += scores[i]
    scores[visible:length] = 0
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
) -> None:
    """Sets `mixed` to the first `height` rows of weights times the context's values."""
    _, key_blocks, kv_heads, block_size, head_dim = cache.shape  # the values lie after all the keys
    head_values = block_size * head_dim
    blocks = (length + block_size - 1) // block_size
    for index in range(blocks):
        next_index = min(index + 1, blocks - 1)
        here = ((key_blocks + table[index]) * kv_heads + kv_head) * head_values
        following = ((key_blocks + table[next_index]) * kv_heads + kv_head) * head_values
        # The rest of the block may hold anything, NaN too.
        written = min(block_size, length - index * block_size)
        for column in range(0, head_dim, PANEL):
            a = (weights, index * block_size, weights.shape[1])
            b = (cache, here + column, head_dim)
            c = (mixed, column, head_dim)
            size = (height, written, head_dim - column)
            next_values = np.int64(cache.ctypes.data) + FLOAT_BYTES * (following + column)
            ahead = (next_values, FLOAT_BYTES * head_dim)
            add = index > 0
            value_product(a, b, c, size, add, ahead)
