"""What it means to sample a token, in plain PyTorch. The tuned kernels are tested against it.

A sampled token is the largest of logit / temperature + Gumbel noise. The noise is a hash of the
request's seed, the position and the token, so it needs no generator and no state. The output is
then the same however the request is batched, chunked or preempted, and a draft model, which adds
the same noise, tends to guess right.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# The columns of `Draws.settings`. A `top_k` of 0 keeps every token.
SETTING_FIELDS = 3
TEMPERATURE, TOP_K, TOP_P = range(SETTING_FIELDS)

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature would overflow
LOGIT_BOUND = 1e30  # logits are clamped to this, and NaN counts as the lowest

# SplitMix64 (Steele, Lea and Flood, 2014): number n of the stream `key` is mix(key + n * STRIDE).
STRIDE = 0x9E3779B97F4A7C15
MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
SHIFTS = (30, 27, 31)
# Its top 32 bits make a uniform number, kept below 1 so that the noise is finite.
MAX_UNIFORM = 1 - 2.0**-24


class Draws(NamedTuple):
    """How to choose a token from each row of logits."""

    settings: Tensor  # float32
    seeds: Tensor  # int64
    positions: Tensor  # of the token whose logits these are


def sample(logits: Tensor, draws: Draws) -> Tensor:
    """Returns a token id for each row, as int32."""
    logits = logits.float().nan_to_num(-LOGIT_BOUND).clamp(-LOGIT_BOUND, LOGIT_BOUND)
    tokens = logits.argmax(1)
    (rows,) = torch.nonzero(draws.settings[:, TEMPERATURE] >= GREEDY_BELOW, as_tuple=True)
    if len(rows):
        temperature, top_k, top_p = draws.settings[rows].split(1, dim=1)
        scores = (logits[rows] - logits[rows].amax(1, keepdim=True)) / temperature
        noise = gumbel_noise(draws.seeds[rows], draws.positions[rows], vocab=logits.shape[1])
        kept = scores >= _lowest_kept(scores, top_k, top_p)
        tokens[rows] = torch.where(kept, scores + noise, -torch.inf).argmax(1)
    return tokens.int()


def gumbel_noise(seeds: Tensor, positions: Tensor, vocab: int) -> Tensor:
    """Returns a row of noise for each seed and position."""
    bits = _random(keys_of(seeds, positions)[:, None], torch.arange(vocab, device=seeds.device))
    uniform = ((_shift_right(bits, 32) + 0.5) / 2**32).clamp(max=MAX_UNIFORM)
    # The best noise comes from the numbers near 0, where float32 is finest.
    return -torch.log(-torch.log1p(-uniform))


def keys_of(seeds: Tensor, positions: Tensor) -> Tensor:
    """Each position of each seed has a stream of its own, with a number for every token."""
    return _random(_random(seeds, torch.ones_like(seeds)), positions.long())


def as_int64(value: int) -> int:
    """The signed number with the same low 64 bits."""
    return (value + 2**63) % 2**64 - 2**63


def _lowest_kept(scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Keeps the `top_k` best, and of those the fewest that reach `top_p`. Ties stay together."""
    vocab = scores.shape[1]
    ranked, _ = scores.sort(dim=1, descending=True)
    floor = ranked.gather(1, torch.where(top_k > 0, top_k, vocab).long().clamp(max=vocab) - 1)
    reached = torch.where(ranked >= floor, ranked.exp(), 0).cumsum(1)
    falling_short = (reached < top_p * reached[:, -1:]).sum(1, keepdim=True)
    return torch.where(top_p < 1, ranked.gather(1, falling_short), floor)


def _random(key: Tensor, counter: Tensor) -> Tensor:
    bits = key + counter * as_int64(STRIDE)
    bits = (bits ^ _shift_right(bits, SHIFTS[0])) * as_int64(MULTIPLIERS[0])
    bits = (bits ^ _shift_right(bits, SHIFTS[1])) * as_int64(MULTIPLIERS[1])
    return bits ^ _shift_right(bits, SHIFTS[2])


def _shift_right(bits: Tensor, count: int) -> Tensor:
    """Shifts zeros in, as for the unsigned numbers that torch lacks."""
    return (bits >> count) & ((1 << (64 - count)) - 1)
