"""Sampling in one launch and with no sort. `kernels/sampling.py` says what it computes."""

import triton
import triton.language as tl

from engines.kernels import sampling
from engines.kernels.gpu.elementwise import Pointer

# A kernel can read a global only if it is a constexpr.
SETTING_FIELDS = tl.constexpr(sampling.SETTING_FIELDS)
TEMPERATURE = tl.constexpr(sampling.TEMPERATURE)
TOP_K = tl.constexpr(sampling.TOP_K)
TOP_P = tl.constexpr(sampling.TOP_P)
GREEDY_BELOW = tl.constexpr(sampling.GREEDY_BELOW)
BOUND = tl.constexpr(sampling.LOGIT_BOUND)
STRIDE = tl.constexpr(sampling.STRIDE)
MULTIPLIERS = tl.constexpr(sampling.MULTIPLIERS)
SHIFTS = tl.constexpr(sampling.SHIFTS)
MAX_UNIFORM = tl.constexpr(sampling.MAX_UNIFORM)
SERIES_BELOW = tl.constexpr(1 / 32)  # where log(1 - x) would lose digits
NOTHING = tl.constexpr(float("-inf"))  # the logit of a lane past the vocabulary's end


@triton.jit
def sample(
    logits: Pointer,
    settings: Pointer,
    seeds: Pointer,
    positions: Pointer,
    out: Pointer,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each row of logits. A greedy row is read once."""
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * VOCAB
    fields = settings + index * SETTING_FIELDS
    temperature = tl.load(fields + TEMPERATURE)
    peak, token = _best(row, NOTHING, 0.0, 1.0, 0, VOCAB, BLOCK, NOISY=False)
    if temperature >= GREEDY_BELOW:
        top_k = tl.load(fields + TOP_K)
        top_p = tl.load(fields + TOP_P)
        floor = -BOUND
        if top_k > 0:
            floor = _cut(row, floor, peak, temperature, top_k, VOCAB, BLOCK, BY_MASS=False)
        if top_p < 1:
            mass, _, _ = _survey(row, floor, peak, temperature, VOCAB, BLOCK, BY_MASS=True)
            floor = _cut(row, floor, peak, temperature, top_p * mass, VOCAB, BLOCK, BY_MASS=True)
        key = _random(_random(tl.load(seeds + index), 1), tl.load(positions + index))
        peak, token = _best(row, floor, peak, temperature, key, VOCAB, BLOCK, NOISY=True)
    tl.store(out + index, token)


@triton.jit
def _best(
    row: Pointer,
    floor: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    key: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    NOISY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the highest score, and the first token that has it."""
    best = tl.full([BLOCK], NOTHING, tl.float32)
    best_tokens = tl.zeros([BLOCK], tl.int32)
    for offset in tl.range(0, VOCAB, BLOCK, num_stages=3):
        tokens = offset + tl.arange(0, BLOCK)
        scores = _load(row, tokens, VOCAB)
        if NOISY:
            noisy = (scores - peak) / temperature + _gumbel_noise(key, tokens)
            scores = tl.where(scores >= floor, noisy, NOTHING)
        best_tokens = tl.where(scores > best, tokens, best_tokens)
        best = tl.maximum(best, scores)
    highest = tl.max(best)
    return highest, tl.min(tl.where(best == highest, best_tokens, VOCAB - 1))


@triton.jit
def _cut(
    row: Pointer,
    floor: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    wanted: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_MASS: tl.constexpr,
) -> tl.tensor:
    """Returns the highest logit at which the tokens from there up have the `wanted` count or mass.

    It bisects, and moves each bound on to a logit that is really there, so it ends exactly.
    """
    low = floor
    high = peak
    while low < high:
        middle = (low + high) / 2
        middle = tl.where(middle > low, middle, high)
        found, above, below = _survey(row, middle, peak, temperature, VOCAB, BLOCK, BY_MASS)
        low = tl.where(found >= wanted, above, low)
        high = tl.where(found >= wanted, high, below)
    return low


@triton.jit
def _survey(
    row: Pointer,
    level: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_MASS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the count or mass from `level` up, the lowest logit there, and the next below it."""
    found = tl.zeros([BLOCK], tl.float32)
    above = tl.full([BLOCK], BOUND, tl.float32)
    below = tl.full([BLOCK], NOTHING, tl.float32)
    for offset in tl.range(0, VOCAB, BLOCK, num_stages=3):
        values = _load(row, offset + tl.arange(0, BLOCK), VOCAB)
        inside = values >= level
        if BY_MASS:
            found += tl.where(inside, tl.exp((values - peak) / temperature), 0.0)
        else:
            found += inside.to(tl.float32)
        above = tl.minimum(above, tl.where(inside, values, BOUND))
        below = tl.maximum(below, tl.where(inside, NOTHING, values))
    return tl.sum(found), tl.min(above), tl.max(below)


@triton.jit
def _load(row: Pointer, tokens: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    values = tl.load(row + tokens, tokens < VOCAB).to(tl.float32)
    bounded = tl.where(values > -BOUND, tl.minimum(values, BOUND), -BOUND)  # NaN too
    return tl.where(tokens < VOCAB, bounded, NOTHING)


@triton.jit
def _gumbel_noise(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = (_random(key, tokens) >> 32).to(tl.uint32)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, MAX_UNIFORM)
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return -tl.log(tl.where(uniform < SERIES_BELOW, series, -tl.log(1 - uniform)))


@triton.jit
def _random(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    bits = tl.cast(key, tl.uint64) + tl.cast(counter, tl.uint64) * STRIDE
    bits = (bits ^ (bits >> SHIFTS[0])) * MULTIPLIERS[0]
    bits = (bits ^ (bits >> SHIFTS[1])) * MULTIPLIERS[1]
    return bits ^ (bits >> SHIFTS[2])
