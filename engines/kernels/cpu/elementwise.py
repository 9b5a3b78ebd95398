"""The work between the matrix products, each part fused into one pass. LLVM vectorises these loops by itself."""

import numpy as np
from numba import njit, prange
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]
# Sums may be reordered, which vectorising them needs. NaN and infinity keep their meaning.
FAST = {"reassoc", "contract", "nsz"}
f32 = np.float32


@njit(fastmath={"contract"}, error_model="numpy", cache=True)
def exp(x: np.float32) -> np.float32:
    """As 2**n * e**r with |r| <= ln(2) / 2, to within 3e-7. Unlike the C library's, it vectorises."""
    x = min(max(x, f32(-87.0)), f32(87.0))
    n = np.floor(x * f32(1.4426950408889634) + f32(0.5))
    r = (
        x - n * f32(0.693359375) + n * f32(2.12194440e-4)
    )  # ln(2) in two parts, the first exact when multiplied
    series = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    return f32(series * np.int32((np.int32(n) + 127) << 23).view(np.float32))


@njit(fastmath=FAST, error_model="numpy", cache=True)
def _rms_norm(x: Floats, weight: Floats, eps: float, out: Floats) -> None:
    squares = f32(0)
    for i in range(len(x)):
        squares += x[i] * x[i]
    scale = f32(1 / np.sqrt(squares / len(x) + eps))
    for i in range(len(x)):
        out[i] = x[i] * scale * weight[i]


@njit(parallel=True, nogil=True, cache=True)
def add_norm(x: Floats, residual: Floats, weight: Floats, eps: float, out: Floats) -> None:
    for token in prange(len(x)):
        total, addend = residual[token], x[token]
        for i in range(len(total)):
            total[i] += addend[i]
        _rms_norm(total, weight, eps, out[token])


@njit(parallel=True, nogil=True, error_model="numpy", cache=True)
def silu_gate(x: Floats, out: Floats) -> None:
    width = out.shape[1]
    for token in prange(len(x)):
        gate, up, result = x[token, :width], x[token, width:], out[token]
        for i in range(width):
            result[i] = gate[i] / (f32(1) + exp(-gate[i])) * up[i]


@njit(nogil=True, cache=True)
def norm_heads(qkv: Floats, first: int, last: int, weight: Floats, eps: float) -> None:
    for token in range(len(qkv)):
        for head in range(first, last):
            _rms_norm(qkv[token, head], weight, eps, qkv[token, head])


@njit(parallel=True, nogil=True, cache=True)
def rotate_and_store(
    qkv: Floats, cache: Floats, positions: Ints, slots: Ints, rope: Floats
) -> None:
    """`qkv` is (tokens, heads, head size). An empty `rope` rotates nothing. A block's keys are stored transposed."""
    _, blocks, kv_heads, block_size, head_dim = cache.shape
    keys, values = cache[0].reshape(blocks, kv_heads, head_dim, block_size), cache[1]
    heads, half = qkv.shape[1] - 2 * kv_heads, head_dim // 2
    for token in prange(len(qkv)):
        if len(rope):
            cos, sin = rope[positions[token], :half], rope[positions[token], half:]
            for head in range(heads + kv_heads):
                low, high = qkv[token, head, :half], qkv[token, head, half:]
                for i in range(half):
                    low[i], high[i] = (
                        low[i] * cos[i] - high[i] * sin[i],
                        high[i] * cos[i] + low[i] * sin[i],
                    )
        block, offset = divmod(slots[token], block_size)
        for head in range(kv_heads):
            for i in range(head_dim):
                keys[block, head, i, offset] = qkv[token, heads + head, i]
                values[block, head, offset, i] = qkv[token, heads + kv_heads + head, i]
