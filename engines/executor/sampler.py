"""Chooses tokens, on the device that holds the logits.

A sampled token is the largest of logit / temperature + Gumbel noise, and the noise depends only on the
request's seed and the token's position. So the output is the same however the request is batched,
chunked or preempted, and a draft model that adds the same noise tends to guess the same token.
"""

from hashlib import blake2b

import torch
from torch import Tensor

from engines.executor.memory import upload
from research.workloads.job import Sampling

GREEDY_BELOW = 1e-5  # dividing by a smaller temperature would overflow


def sample(logits: Tensor, choices: list[tuple[Sampling, int]]) -> list[int]:
    """`choices` has the settings and the position for each row. This is the step's one wait for the device."""
    random_rows = [
        row for row, (sampling, _) in enumerate(choices) if sampling.temperature >= GREEDY_BELOW
    ]
    # numpy's argmax is vectorised, and on a CPU many times faster than torch's.
    on_cpu = logits.device.type == "cpu" and logits.dtype == torch.float32
    tokens = torch.from_numpy(logits.numpy().argmax(1)) if on_cpu else logits.argmax(1)
    if random_rows:
        rows = upload(torch.tensor(random_rows), logits.device)
        tokens.index_copy_(
            0,
            rows,
            _draw(logits.index_select(0, rows).float(), [choices[row] for row in random_rows]),
        )
    return tokens.tolist()


def _draw(logits: Tensor, choices: list[tuple[Sampling, int]]) -> Tensor:
    vocab = logits.shape[1]
    settings = [
        (sampling.temperature, min(sampling.top_k or vocab, vocab), sampling.top_p)
        for sampling, _ in choices
    ]
    temperature, top_k, top_p = upload(
        torch.tensor(settings, dtype=torch.float32), logits.device
    ).T[:, :, None]
    scores = logits / temperature
    if any(k < vocab or p < 1 for _, k, p in settings):
        ranked, order = scores.sort(dim=1, descending=True)
        dropped = torch.arange(vocab, device=logits.device) >= top_k
        probabilities = ranked.masked_fill(dropped, -torch.inf).softmax(1)
        # The fewest tokens that reach top_p, and always the first.
        dropped[:, 1:] |= (probabilities.cumsum(1)[:, :-1] >= top_p) & (top_p < 1)
        scores.masked_fill_(torch.empty_like(dropped).scatter_(1, order, dropped), -torch.inf)

    waits, generator = torch.empty_like(scores), torch.Generator(logits.device)
    for row, (sampling, position) in zip(waits, choices, strict=True):
        key = blake2b(f"{sampling.seed} {position}".encode(), digest_size=7).digest()
        row.exponential_(generator=generator.manual_seed(int.from_bytes(key)))
    return torch.argmax(scores - waits.clamp_(min=1e-30).log_(), dim=1)
