"""Generated requests: their lengths, and the prefixes they share."""

import math
import zlib

import numpy as np

from research.clock import to_ns
from research.errors import InputError
from research.workloads.job import BlockHashes, Job
from research.workloads.settings import MAX_TOKENS, Synthetic

HASH_BLOCK_TOKENS = 16


def stream(seed: int, purpose: str) -> np.random.Generator:
    """The random numbers for one purpose, so that a new rate, say, leaves the lengths alone."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode())])


def generate(settings: Synthetic, seed: int) -> list[Job]:
    """Makes `settings.requests` jobs, numbered from 0. `shape_workload` gives them arrivals."""
    count = settings.requests
    if count is None:
        raise InputError("workload.requests must be set for a synthetic workload")
    is_long = stream(seed, "long").random(count) < settings.long_share
    scale = np.where(is_long, settings.long_scale, 1.0)

    def lengths(kind: str, median: int, sigma: float, most: int | None) -> list[int]:
        # The cut-off is for the tail: it never overrides a median that was set above it.
        cutoff = max(most or MAX_TOKENS, median)
        tokens = np.minimum(median * stream(seed, kind).lognormal(0, sigma, count), cutoff)
        width = settings.length_spread
        spread = stream(seed, f"{kind} spread").uniform(-width, width, count)
        rounded = np.clip(np.rint(tokens * (1 + spread) * scale), 1, MAX_TOKENS)
        return rounded.astype(int).tolist()  # type: ignore[no-any-return]

    prompts = lengths(
        "prompt", settings.prompt_tokens, settings.prompt_sigma, settings.max_prompt_tokens
    )
    outputs = lengths(
        "output", settings.output_tokens, settings.output_sigma, settings.max_output_tokens
    )
    jobs = [Job(str(index), prompts[index], outputs[index]) for index in range(count)]
    if settings.system_prompt_tokens or settings.turns > 1:
        _share_prefixes(jobs, settings, seed)
    return jobs


def _share_prefixes(jobs: list[Job], settings: Synthetic, seed: int) -> None:
    """Puts a system prompt before each conversation, and the conversation so far before a turn."""
    system_tokens = settings.system_prompt_tokens or 0
    system_blocks = system_tokens // HASH_BLOCK_TOKENS
    systems = stream(seed, "system").integers(settings.system_prompts, size=len(jobs)).tolist()
    history_tokens = 0
    for index, job in enumerate(jobs):
        opener = index - index % settings.turns
        if index == opener:
            history_tokens = system_tokens
        else:
            job = job.replace(follows=jobs[index - 1].id, think_ns=to_ns(settings.think_s))
        prompt_tokens = history_tokens + job.prompt_tokens
        history_tokens = prompt_tokens + job.output_tokens

        described = history_tokens if settings.turns > 1 else system_blocks * HASH_BLOCK_TOKENS
        own_blocks = math.ceil(described / HASH_BLOCK_TOKENS) - system_blocks
        # Hashes are chained, so one value for the system prompt and one for the conversation
        # tell blocks apart. The first is negative, so that the two never meet.
        system_value = -1 - systems[opener]
        values = (system_value,) * system_blocks + (opener,) * own_blocks
        hashes = BlockHashes(values, HASH_BLOCK_TOKENS, described)
        jobs[index] = job.replace(prompt_tokens=prompt_tokens, hashes=hashes)
