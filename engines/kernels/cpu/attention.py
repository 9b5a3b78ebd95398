"""Paged attention that reads each block where it lies.

The query heads that share a KV head are rows of one small matrix, together with those of the next
tokens of a prompt. Keys are stored transposed, so scores and output are both plain matrix products.
"""

import numpy as np
from numba import njit, prange

from engines.kernels.cpu.elementwise import FAST, Floats, Ints, exp, f32
from engines.kernels.cpu.simd import KEY_WIDTH, PANEL, ROWS, key_product, value_product


@njit(parallel=True, nogil=True, cache=True)
def attention(
    qkv: Floats, cache: Floats, rows: Ints, tables: Ints, out: Floats, threads: int
) -> None:
    """`qkv` and `out` are (tokens, heads, head size)."""
    for thread in prange(threads):
        _attend_share(qkv, cache, rows, tables, out, np.int64(thread), threads)


@njit(cache=True)
def _attend_share(
    qkv: Floats, cache: Floats, rows: Ints, tables: Ints, out: Floats, thread: int, threads: int
) -> None:
    """Tiles are dealt round the threads like cards, which evens out long and short contexts."""
    _, _, kv_heads, block_size, head_dim = cache.shape
    group, scale = out.shape[1] // kv_heads, f32(head_dim**-0.5)
    longest = 0
    for row in range(len(rows)):
        longest = max(longest, rows[row, 1] + rows[row, 2])
    queries, mixed = np.empty((ROWS, head_dim), f32), np.empty((ROWS, head_dim), f32)
    scores, totals = (
        np.empty((ROWS, (longest + block_size) // 16 * 16 + 16), f32),
        np.empty(ROWS, f32),
    )

    dealt = 0
    for row in range(len(rows)):
        first, count, start, table = (
            rows[row, 0],
            rows[row, 1],
            rows[row, 2],
            tables[rows[row, 3] :],
        )
        for kv_head in range(kv_heads):
            for top in range(0, count * group, ROWS):
                dealt += 1
                if dealt % threads != thread:
                    continue
                height = min(ROWS, count * group - top)
                length = start + (top + height - 1) // group + 1  # what the tile's last row sees
                for r in range(height):
                    token, head = first + (top + r) // group, kv_head * group + (top + r) % group
                    for i in range(head_dim):
                        queries[r, i] = qkv[token, head, i] * scale
                _score(queries, height, cache, table, kv_head, length, scores)
                for r in range(height):
                    totals[r] = _exponentiate(scores[r], start + (top + r) // group + 1, length)
                _mix(scores, height, cache, table, kv_head, length, mixed)
                for r in range(height):
                    token, head = first + (top + r) // group, kv_head * group + (top + r) % group
                    inverse = f32(1) / totals[r]
                    for i in range(head_dim):
                        out[token, head, i] = mixed[r, i] * inverse


@njit(cache=True)
def _score(
    queries: Floats,
    height: int,
    cache: Floats,
    table: Ints,
    kv_head: int,
    length: int,
    scores: Floats,
) -> None:
    _, _, kv_heads, block_size, head_dim = cache.shape
    size, blocks = block_size * head_dim, (length + block_size - 1) // block_size
    for index in range(blocks):
        here = (table[index] * kv_heads + kv_head) * size
        following = (table[min(index + 1, blocks - 1)] * kv_heads + kv_head) * size
        for column in range(0, block_size, KEY_WIDTH):
            a, b = (queries, 0, head_dim), (cache, here + column, block_size)
            c = scores, index * block_size + column, scores.shape[1]
            ahead = np.int64(cache.ctypes.data) + 4 * (following + column), 4 * block_size
            key_product(a, b, c, (height, head_dim, block_size - column), False, ahead)


@njit(fastmath=FAST | {"nnan"}, cache=True)
def _exponentiate(scores: Floats, visible: int, length: int) -> np.float32:
    """The softmax's numerators, in place, and their sum. Later positions, up to `length`, get no weight."""
    # Floats order as integers do once the negative ones' other bits are flipped, and an integer maximum vectorises.
    bits, top = scores.view(np.int32), np.int32(-(2**31))
    for i in range(visible):
        top = max(top, np.int32(bits[i] ^ ((bits[i] >> 31) & 0x7FFFFFFF)))
    peak = np.int32(top ^ ((top >> 31) & 0x7FFFFFFF)).view(np.float32)
    for i in range(visible):
        scores[i] = exp(scores[i] - peak)
    total = f32(0)
    for i in range(visible):
        total += scores[i]
    scores[visible:length] = 0
    return total


@njit(cache=True)
def _mix(
    weights: Floats,
    height: int,
    cache: Floats,
    table: Ints,
    kv_head: int,
    length: int,
    mixed: Floats,
) -> None:
    _, pool, kv_heads, block_size, head_dim = cache.shape
    size, blocks = block_size * head_dim, (length + block_size - 1) // block_size
    for index in range(blocks):
        here = ((pool + table[index]) * kv_heads + kv_head) * size
        following = ((pool + table[min(index + 1, blocks - 1)]) * kv_heads + kv_head) * size
        written = min(
            block_size, length - index * block_size
        )  # the rest of the block may hold anything, NaN too
        for column in range(0, head_dim, PANEL):
            a, b = (weights, index * block_size, weights.shape[1]), (cache, here + column, head_dim)
            ahead = np.int64(cache.ctypes.data) + 4 * (following + column), 4 * head_dim
            value_product(
                a,
                b,
                (mixed, column, head_dim),
                (height, written, head_dim - column),
                index > 0,
                ahead,
            )
