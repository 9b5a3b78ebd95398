"""Generated requests: their lengths, and the prefixes they share."""

import zlib

import numpy as np

from research.clock import to_ns
from research.errors import InputError
from research.workloads.job import BlockHashes, Job
from research.workloads.settings import MAX_TOKENS, Synthetic

HASH_BLOCK_TOKENS = 16


def stream(seed: int, purpose: str) -> np.random.Generator:
    """Each purpose has its own random numbers, so that changing the rate, say, leaves the lengths as they were."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode())])


def generate(settings: Synthetic, seed: int) -> list[Job]:
    if (count := settings.requests) is None:
        raise InputError("workload.requests must be set for a synthetic workload")
    scale = np.where(
        stream(seed, "long").random(count) < settings.long_share, settings.long_scale, 1.0
    )

    def lengths(kind: str, median: int, sigma: float, most: int | None) -> list[int]:
        # The cut-off is for the tail: it never overrides a median that was set above it.
        tokens = np.minimum(
            median * stream(seed, kind).lognormal(0, sigma, count), max(most or MAX_TOKENS, median)
        )
        spread = stream(seed, f"{kind} spread").uniform(
            -settings.length_spread, settings.length_spread, count
        )
        return np.clip(np.rint(tokens * (1 + spread) * scale), 1, MAX_TOKENS).astype(int).tolist()  # type: ignore[no-any-return]

    prompts = lengths(
        "prompt", settings.prompt_tokens, settings.prompt_sigma, settings.max_prompt_tokens
    )
    outputs = lengths(
        "output", settings.output_tokens, settings.output_sigma, settings.max_output_tokens
    )
    jobs = list(map(Job, map(str, range(count)), prompts, outputs))
    if settings.system_prompt_tokens or settings.turns > 1:
        _share_prefixes(jobs, settings, seed)
    return jobs


def _share_prefixes(jobs: list[Job], settings: Synthetic, seed: int) -> None:
    """Puts a system prompt before each conversation, and the conversation so far before each turn."""
    system_tokens = settings.system_prompt_tokens or 0
    shared_blocks = system_tokens // HASH_BLOCK_TOKENS
    systems = stream(seed, "system").integers(settings.system_prompts, size=len(jobs)).tolist()
    history = 0
    for index, job in enumerate(jobs):
        first = index - index % settings.turns
        if index == first:
            history = system_tokens
        else:
            job.follows, job.think_ns = jobs[index - 1].id, to_ns(settings.think_s)
        job.prompt_tokens += history
        history = job.prompt_tokens + job.output_tokens
        # Hashes are chained, so one value for the system prompt and one for the conversation tell blocks apart.
        described = history if settings.turns > 1 else shared_blocks * HASH_BLOCK_TOKENS
        own_blocks = -(-described // HASH_BLOCK_TOKENS) - shared_blocks
        values = (-1 - systems[first],) * shared_blocks + (first,) * own_blocks
        job.hashes = BlockHashes(values, HASH_BLOCK_TOKENS, described)
