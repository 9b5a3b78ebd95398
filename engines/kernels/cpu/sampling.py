"""Sampling with no sort. `kernels/sampling.py` says what it computes."""

import numpy as np
from numba import njit, prange
from numpy.typing import NDArray

from engines.kernels.batch import Ints
from engines.kernels.cpu.elementwise import FAST, Float32s, exp, f32
from engines.kernels.sampling import (
    GREEDY_BELOW,
    LOGIT_BOUND,
    MAX_UNIFORM,
    MULTIPLIERS,
    SHIFTS,
    STRIDE,
    TEMPERATURE,
    TOP_K,
    TOP_P,
)

u64 = np.uint64
BOUND = f32(LOGIT_BOUND)
_STRIDE = u64(STRIDE)
_MULTIPLIERS = tuple(map(u64, MULTIPLIERS))
_SHIFTS = tuple(map(u64, SHIFTS))
FINITE = FAST | {"nnan", "ninf"}  # as bounded logits are; only then do minima and maxima vectorise


def sample(logits: Float32s, settings: Float32s, seeds: NDArray[np.int64], positions: Ints) -> Ints:
    best = logits.argmax(1)
    if np.isnan(logits[np.arange(len(best)), best]).any():  # to numpy, NaN is the highest
        best = np.nan_to_num(logits, nan=-np.inf).argmax(1)
    tokens: Ints = best.astype(np.int32)
    (rows,) = np.nonzero(settings[:, TEMPERATURE] >= GREEDY_BELOW)
    if len(rows):
        _draw_rows(rows, logits, settings, seeds, positions, tokens)
    return tokens


@njit(parallel=True, nogil=True, cache=True)
def _draw_rows(
    rows: NDArray[np.intp],
    logits: Float32s,
    settings: Float32s,
    seeds: NDArray[np.int64],
    positions: Ints,
    tokens: Ints,
) -> None:
    for index in prange(len(rows)):
        row = rows[index]
        key = _random(_random(u64(seeds[row]), 1), positions[row])
        tokens[row] = _draw(logits[row], settings[row], key)


@njit(error_model="numpy", cache=True)
def _draw(unbounded: Float32s, settings: Float32s, key: np.uint64) -> int:
    logits = np.empty_like(unbounded)
    for token in range(len(logits)):
        logit = unbounded[token]
        logits[token] = min(logit, BOUND) if logit > -BOUND else -BOUND
    masses = np.ones_like(logits)
    _, _, peak = _survey(logits, masses, f32(2) * BOUND)

    floor = -BOUND
    if settings[TOP_K] > 0:
        floor = _cut(logits, masses, floor, peak, settings[TOP_K])
    temperature = settings[TEMPERATURE]
    for token in range(len(logits)):
        masses[token] = exp((logits[token] - peak) / temperature)
    if settings[TOP_P] < 1:
        mass, _, _ = _survey(logits, masses, floor)
        floor = _cut(logits, masses, floor, peak, settings[TOP_P] * mass)
    return int(_race(logits, masses, floor, key))


@njit(error_model="numpy", cache=True)
def _race(logits: Float32s, masses: Float32s, floor: np.float32, key: np.uint64) -> int:
    """The best score with Gumbel noise is the greatest mass over an exponential wait."""
    winner = 0
    best = 0.0
    for token in range(len(logits)):
        if logits[token] < floor:
            continue
        uniform = min(((_random(key, token) >> u64(32)) + 0.5) / 2**32, MAX_UNIFORM)
        # A wait is at least its uniform number, so few tokens need the logarithm.
        if masses[token] > best * uniform:
            speed = masses[token] / -np.log1p(-uniform)
            if speed > best:
                winner = token
                best = speed
    return winner


@njit(cache=True)
def _cut(
    logits: Float32s, masses: Float32s, low: np.float32, high: np.float32, wanted: np.float32
) -> np.float32:
    """Returns the highest logit at which the tokens from there up have the `wanted` mass.

    It bisects, and moves each bound on to a logit that is really there, so it ends exactly.
    """
    while low < high:
        middle = (low + high) / f32(2)
        found, above, below = _survey(logits, masses, middle if middle > low else high)
        if found >= wanted:
            low = above
        else:
            high = below
    return low


@njit(fastmath=FINITE, cache=True)
def _survey(
    logits: Float32s, masses: Float32s, level: np.float32
) -> tuple[np.float32, np.float32, np.float32]:
    """Returns the mass from `level` up, the lowest logit there, and the next below it."""
    found = f32(0)
    above = BOUND
    below = -BOUND
    for token in range(len(logits)):
        logit = logits[token]
        inside = logit >= level
        found += masses[token] * f32(inside)
        above = min(above, logit if inside else BOUND)
        below = max(below, -BOUND if inside else logit)
    return found, above, below


@njit(cache=True)
def _random(key: np.uint64, counter: int) -> np.uint64:
    bits = key + u64(counter) * _STRIDE
    bits = (bits ^ (bits >> _SHIFTS[0])) * _MULTIPLIERS[0]
    bits = (bits ^ (bits >> _SHIFTS[1])) * _MULTIPLIERS[1]
    return u64(bits ^ (bits >> _SHIFTS[2]))
