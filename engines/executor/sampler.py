"""Chooses tokens, on the device that holds the logits.

A sampled token is the largest of logit / temperature + Gumbel noise, and the noise depends only on
the request's seed and the token's position. So the output is the same however the request is
batched, chunked or preempted, and a draft model that adds the same noise tends to guess right.
"""

from hashlib import blake2b

import torch
from msgspec import Struct
from torch import Tensor

from engines.executor.memory import upload
from research.workloads.job import Sampling

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature would overflow


class Draw(Struct):
    """How to choose the token at one position of a request."""

    sampling: Sampling
    position: int


def sample(logits: Tensor, draws: list[Draw]) -> Tensor:
    """Returns a token id for each row of logits, on their device and without waiting for it."""
    tokens = _greedy(logits)
    random_rows = [
        row for row, draw in enumerate(draws) if draw.sampling.temperature >= GREEDY_BELOW
    ]
    if random_rows:
        rows = upload(torch.tensor(random_rows), logits.device)
        random_draws = [draws[row] for row in random_rows]
        tokens.index_copy_(0, rows, _random(logits.index_select(0, rows).float(), random_draws))
    return tokens


def _greedy(logits: Tensor) -> Tensor:
    if logits.device.type == "cpu" and logits.dtype == torch.float32:
        # numpy's argmax is vectorised, and on a CPU many times faster than torch's.
        return torch.from_numpy(logits.numpy().argmax(1))
    return logits.argmax(1)


def _random(logits: Tensor, draws: list[Draw]) -> Tensor:
    vocab = logits.shape[1]
    samplings = [draw.sampling for draw in draws]
    settings = [
        (each.temperature, min(each.top_k or vocab, vocab), each.top_p) for each in samplings
    ]
    columns = upload(torch.tensor(settings, dtype=torch.float32), logits.device)
    temperature, top_k, top_p = columns.split(1, dim=1)
    scores = logits / temperature
    if any(k < vocab or p < 1 for _, k, p in settings):
        _drop_the_tail(scores, top_k, top_p)
    return torch.argmax(scores + _gumbel_noise(scores, draws), dim=1)


def _drop_the_tail(scores: Tensor, top_k: Tensor, top_p: Tensor) -> None:
    """Keeps each row's `top_k` best, and of those the fewest that reach `top_p`, at least one."""
    ranked, order = scores.sort(dim=1, descending=True)
    dropped = torch.arange(scores.shape[1], device=scores.device) >= top_k
    probabilities = ranked.masked_fill(dropped, -torch.inf).softmax(1)
    reached_before = probabilities.cumsum(1)[:, :-1] >= top_p
    dropped[:, 1:] |= reached_before & (top_p < 1)
    scores.masked_fill_(torch.empty_like(dropped).scatter_(1, order, dropped), -torch.inf)


def _gumbel_noise(like: Tensor, draws: list[Draw]) -> Tensor:
    waits = torch.empty_like(like)
    generator = torch.Generator(like.device)
    for row, draw in zip(waits, draws, strict=True):
        key = blake2b(f"{draw.sampling.seed} {draw.position}".encode(), digest_size=7).digest()
        row.exponential_(generator=generator.manual_seed(int.from_bytes(key)))
    return waits.clamp_(min=1e-30).log_().neg_()
