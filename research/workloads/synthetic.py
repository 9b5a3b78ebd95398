"""Generated requests: their lengths, and the prefixes they share."""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from research.clock import to_ns
from research.errors import InputError
from research.workloads.job import BlockHashes, Job
from research.workloads.settings import MAX_SHARED_PROMPT_TOKENS, MAX_TOKENS, Synthetic

HASH_BLOCK_TOKENS = 16

Lengths = NDArray[np.int64]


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

    def lengths(kind: str, median: int, sigma: float, most: int | None) -> Lengths:
        # The cut-off is for the tail: it never overrides a median that was set above it.
        cutoff = max(most or MAX_TOKENS, median)
        tokens = np.minimum(median * stream(seed, kind).lognormal(0, sigma, count), cutoff)
        width = settings.length_spread
        spread = stream(seed, f"{kind} spread").uniform(-width, width, count)
        rounded = np.clip(np.rint(tokens * (1 + spread) * scale), 1, MAX_TOKENS)
        return np.asarray(rounded, np.int64)

    prompts = lengths(
        "prompt", settings.prompt_tokens, settings.prompt_sigma, settings.max_prompt_tokens
    )
    outputs = lengths(
        "output", settings.output_tokens, settings.output_sigma, settings.max_output_tokens
    )
    if settings.system_prompt_tokens or settings.turns > 1:
        return _sharing_prefixes(prompts, outputs, settings, seed)
    pairs = zip(prompts.tolist(), outputs.tolist(), strict=True)
    return [Job(str(index), prompt, output) for index, (prompt, output) in enumerate(pairs)]


@dataclass(frozen=True, slots=True)
class _ConversationHashes(Sequence[int]):
    """One value for each block of the system prompt, then another for each block after it.

    Hashes are chained, so that is enough to tell blocks apart. They are made when asked for, since
    a tuple for each request would take gigabytes.
    """

    system: int  # negative, so that it is never a conversation's
    system_blocks: int
    conversation: int
    blocks: int

    def __len__(self) -> int:
        return self.blocks

    def __iter__(self) -> Iterator[int]:
        own_blocks = self.blocks - self.system_blocks
        return chain(repeat(self.system, self.system_blocks), repeat(self.conversation, own_blocks))

    def __getitem__(self, at: Any) -> Any:
        return tuple(self)[at]


def _sharing_prefixes(
    new_tokens: Lengths, outputs: Lengths, settings: Synthetic, seed: int
) -> list[Job]:
    """Puts a system prompt before each conversation, and the conversation so far before a turn."""
    system_tokens = settings.system_prompt_tokens or 0
    system_blocks = system_tokens // HASH_BLOCK_TOKENS
    count = len(outputs)
    openers = np.arange(count) // settings.turns * settings.turns
    tokens_before = np.cumsum(new_tokens + outputs) - new_tokens - outputs
    prompts = system_tokens + tokens_before - tokens_before[openers] + new_tokens
    _refuse_too_long(prompts)

    systems = stream(seed, "system").integers(settings.system_prompts, size=count).tolist()
    think_ns = to_ns(settings.think_s)
    jobs: list[Job] = []
    rows = zip(openers.tolist(), prompts.tolist(), outputs.tolist(), strict=True)
    for index, (opener, prompt_tokens, output_tokens) in enumerate(rows):
        described = system_blocks * HASH_BLOCK_TOKENS
        if settings.turns > 1:
            described = prompt_tokens + output_tokens
        blocks = math.ceil(described / HASH_BLOCK_TOKENS)
        values = _ConversationHashes(-1 - systems[opener], system_blocks, opener, blocks)
        hashes = BlockHashes(values, HASH_BLOCK_TOKENS, described)
        job = Job(str(index), prompt_tokens, output_tokens, hashes=hashes)
        if index != opener:
            job = job.replace(follows=jobs[-1].id, think_ns=think_ns)
        jobs.append(job)
    return jobs


def _refuse_too_long(prompts: Lengths) -> None:
    if prompts.max() > MAX_TOKENS:
        raise InputError(
            f"a prompt would have {prompts.max():,} tokens, and the limit is {MAX_TOKENS:,}; "
            "lower workload.turns or the lengths"
        )
    if prompts.sum() > MAX_SHARED_PROMPT_TOKENS:
        raise InputError(
            f"the prompts would have {prompts.sum():,} tokens in all, and the limit is "
            f"{MAX_SHARED_PROMPT_TOKENS:,}; lower workload.requests, .turns "
            "or .system_prompt_tokens"
        )
