"""The work between the matrix products, each part fused into one pass.

LLVM vectorises these loops by itself. `reference.py` says what the operations are.
"""

import numpy as np
from numba import njit, prange
from numpy.typing import NDArray

from engines.kernels.batch import Ints

Float32s = NDArray[np.float32]
f32 = np.float32

# Sums may be reordered, which vectorising them needs. NaN and infinity keep their meaning.
FAST = {"reassoc", "contract", "nsz"}

LOG2_E = 1.4426950408889634
# ln(2) is their difference. The first has so few bits that its product with an exponent is exact.
LN2_HIGH = 0.693359375
LN2_EXCESS = 2.12194440e-4
EXPONENT_BIAS = 127  # of a float32
MANTISSA_BITS = 23


@njit(fastmath={"contract"}, error_model="numpy", cache=True)
def exp(x: np.float32) -> np.float32:
    """Returns e**x to within 3e-7. Unlike the C library's, it vectorises."""
    # As 2**n * e**r, with |r| <= ln(2) / 2.
    x = min(max(x, f32(-87.0)), f32(87.0))
    n = np.floor(x * f32(LOG2_E) + f32(0.5))
    r = x - n * f32(LN2_HIGH) + n * f32(LN2_EXCESS)
    series = f32(1 / 24) + r * (f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040)))
    series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
    power_of_two = np.int32((np.int32(n) + EXPONENT_BIAS) << MANTISSA_BITS).view(np.float32)
    return f32(series * power_of_two)


@njit(fastmath=FAST, error_model="numpy", cache=True)
def _rms_norm(x: Float32s, weight: Float32s, eps: float, out: Float32s) -> None:
    squares = f32(0)
    for i in range(len(x)):
        squares += x[i] * x[i]
    scale = f32(1 / np.sqrt(squares / len(x) + eps))
    for i in range(len(x)):
        out[i] = x[i] * scale * weight[i]


@njit(parallel=True, nogil=True, cache=True)
def add_norm(x: Float32s, residual: Float32s, weight: Float32s, eps: float, out: Float32s) -> None:
    for token in prange(len(x)):
        total = residual[token]
        addend = x[token]
        for i in range(len(total)):
            total[i] += addend[i]
        _rms_norm(total, weight, eps, out[token])


@njit(parallel=True, nogil=True, error_model="numpy", cache=True)
def silu_gate(x: Float32s, out: Float32s) -> None:
    width = out.shape[1]
    for token in prange(len(x)):
        gate = x[token, :width]
        up = x[token, width:]
        result = out[token]
        for i in range(width):
            result[i] = gate[i] / (f32(1) + exp(-gate[i])) * up[i]


@njit(nogil=True, cache=True)
def norm_heads(qkv: Float32s, start: int, stop: int, weight: Float32s, eps: float) -> None:
    """Applies an RMS norm in place to each token's heads from `start` up to `stop`."""
    for token in range(len(qkv)):
        for head in range(start, stop):
            _rms_norm(qkv[token, head], weight, eps, qkv[token, head])


@njit(parallel=True, nogil=True, cache=True)
def rotate_and_store(
    qkv: Float32s, cache: Float32s, positions: Ints, slots: Ints, rope: Float32s
) -> None:
    """`qkv` is (tokens, heads, head size), and an empty `rope` rotates nothing.

    A block's keys are stored transposed, as `attention.py` reads them.
    """
    _, blocks, kv_heads, block_size, head_dim = cache.shape
    keys = cache[0].reshape(blocks, kv_heads, head_dim, block_size)
    values = cache[1]
    heads = qkv.shape[1] - 2 * kv_heads
    half = head_dim // 2
    for token in prange(len(qkv)):
        if len(rope):
            cos = rope[positions[token], :half]
            sin = rope[positions[token], half:]
            for head in range(heads + kv_heads):
                low = qkv[token, head, :half]
                high = qkv[token, head, half:]
                for i in range(half):
                    new_low = low[i] * cos[i] - high[i] * sin[i]
                    new_high = high[i] * cos[i] + low[i] * sin[i]
                    low[i] = new_low
                    high[i] = new_high
        block, offset = divmod(slots[token], block_size)
        for head in range(kv_heads):
            for i in range(head_dim):
                keys[block, head, i, offset] = qkv[token, heads + head, i]
                values[block, head, offset, i] = qkv[token, heads + kv_heads + head, i]
