"""Fused Triton kernels for the work between the matrix products.

The arithmetic is float32, whatever is stored. `reference.py` says what the operations are.
"""

from typing import TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor


@triton.jit
def add_norm(
    x: Pointer,
    residual: Pointer,
    weight: Pointer,
    out: Pointer,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each token."""
    column = tl.arange(0, BLOCK)
    at = tl.program_id(0) * WIDTH + column
    inside = column < WIDTH
    total = tl.load(residual + at, inside, 0.0) + tl.load(x + at, inside, 0.0)
    tl.store(residual + at, total, inside)
    wide = total.to(tl.float32)
    normed = wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)
    tl.store(out + at, normed * tl.load(weight + column, inside).to(tl.float32), inside)


@triton.jit
def silu_gate(x: Pointer, out: Pointer, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """One program for each token and BLOCK columns."""
    token = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    gate = tl.load(x + token * 2 * WIDTH + column, inside).to(tl.float32)
    up = tl.load(x + token * 2 * WIDTH + WIDTH + column, inside).to(tl.float32)
    tl.store(out + token * WIDTH + column, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _rotated(
    heads: Pointer,
    inside: tl.tensor,
    half: tl.tensor,
    norm: Pointer,
    eps: tl.float32,
    angles: Pointer,
    DIM: tl.constexpr,
    NORM: tl.constexpr,
    ROPE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the two halves of some heads, after their norm and RoPE."""
    low = tl.load(heads + half, inside, 0.0).to(tl.float32)
    high = tl.load(heads + DIM // 2 + half, inside, 0.0).to(tl.float32)
    if NORM:
        scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1, keep_dims=True) / DIM + eps)
        low *= scale * tl.load(norm + half, half < DIM // 2).to(tl.float32)
        high *= scale * tl.load(norm + DIM // 2 + half, half < DIM // 2).to(tl.float32)
    if ROPE:
        cos = tl.load(angles + half, half < DIM // 2)
        sin = tl.load(angles + DIM // 2 + half, half < DIM // 2)
        new_low = low * cos - high * sin
        high = high * cos + low * sin
        low = new_low
    return low, high


@triton.jit
def rotate_and_store(
    qkv: Pointer,
    keys: Pointer,
    values: Pointer,
    positions: Pointer,
    slots: Pointer,
    rope: Pointer,
    query_norm: Pointer,
    key_norm: Pointer,
    eps: tl.float32,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    NORM: tl.constexpr,
    ROPE: tl.constexpr,
) -> None:
    """One program for each token and KV head. A negative slot is padding, and is not stored."""
    token = tl.program_id(0)
    kv_head = tl.program_id(1)
    row = qkv + token * (GROUP + 2) * KV_HEADS * DIM
    angles = rope + tl.load(positions + token) * DIM
    half = tl.arange(0, BLOCK_HALF)[None, :]  # the columns of half a head
    member = tl.arange(0, BLOCK_GROUP)[:, None]  # the query heads that share this KV head

    queries = row + (kv_head * GROUP + member) * DIM
    inside = (member < GROUP) & (half < DIM // 2)
    low, high = _rotated(queries, inside, half, query_norm, eps, angles, DIM, NORM, ROPE)
    tl.store(queries + half, low, inside)
    tl.store(queries + DIM // 2 + half, high, inside)

    slot = tl.load(slots + token).to(tl.int64)
    place = ((slot // PAGE * KV_HEADS + kv_head) * PAGE + slot % PAGE) * DIM + half
    key = row + (GROUP * KV_HEADS + kv_head) * DIM
    stored = half < tl.where(slot >= 0, DIM // 2, 0)
    key_low, key_high = _rotated(key, stored, half, key_norm, eps, angles, DIM, NORM, ROPE)
    tl.store(keys + place, key_low, stored)
    tl.store(keys + place + DIM // 2, key_high, stored)

    value = key + KV_HEADS * DIM + half
    tl.store(values + place, tl.load(value, stored), stored)
    tl.store(values + place + DIM // 2, tl.load(value + DIM // 2, stored), stored)
