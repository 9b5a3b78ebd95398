"""Makes token ids for requests that are known only by their lengths and hashes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b

import numpy as np

from research.workloads.job import BlockHashes, Job

FRESH_TOKENS = 2  # of a workload's own prompt, that are replaced to keep it out of a cache


def prompt_ids(job: Job, vocab: int, seed: int, history: list[int] | None = None) -> list[int]:
    """Returns the job's own prompt, or else seeded random ids.

    Random prompts share exactly the prefixes that their hashes describe. One begins with `history`,
    which is the prompt and output of the previous turn.
    """
    if job.token_ids is not None:
        return list(job.token_ids[: job.prompt_tokens])
    ids = []
    if job.hashes:
        ids = _hashed_prefix(job.hashes, job.prompt_tokens, vocab, seed)
    missing = max(job.prompt_tokens - len(ids), 0)
    ids += _draw(f"request {job.id}".encode(), missing, vocab, seed)
    if history:
        ids[: len(history)] = history
    return ids[: job.prompt_tokens]


class Prompts:
    """A workload's prompts. Ask for each once, in the order in which they are sent."""

    def __init__(self, jobs: list[Job], vocab: int, seed: int) -> None:
        self._vocab = vocab
        self._seed = seed
        # The turns that a next one starts with. A trace's own hashes may say otherwise.
        self._followed = {job.follows for job in jobs if not job.hashes or job.hashes.continues}
        self._histories: dict[str | None, list[int]] = {}

    def of(self, job: Job) -> list[int]:
        """Returns the job's prompt. Output that is appended to it goes into the next turn's."""
        history = self._histories.pop(job.follows, None)
        prompt = prompt_ids(job, self._vocab, self._seed, history)
        if job.id in self._followed:
            self._histories[job.id] = prompt
        return prompt


def freshened(ids: Sequence[int], choices: Sequence[int], seed: int) -> list[int]:
    """Returns a prompt with a new start, drawn from `choices`, so that no cache has any of it.

    Each new token depends on the old ones up to it, so prompts share the prefixes that they did.
    The very first stays, since a model may need its start token.
    """
    fresh = list(ids)
    for at in range(1, min(1 + FRESH_TOKENS, len(ids))):
        (choice,) = _draw(repr(list(ids[: at + 1])).encode(), 1, len(choices), seed)
        fresh[at] = choices[choice]
    return fresh


def _hashed_prefix(hashes: BlockHashes, prompt_tokens: int, vocab: int, seed: int) -> list[int]:
    """Ids for the blocks that the prompt reaches. Each depends on its hash and all before it."""
    described = min(hashes.tokens, prompt_tokens)
    blocks = math.ceil(described / hashes.block_tokens)
    ids: list[int] = []
    for count, digest in enumerate(_chained(hashes.values[:blocks]), 1):
        block_end = int(count * hashes.block_tokens)
        ids += _draw(digest, block_end - len(ids), vocab, seed)
    return ids[: hashes.tokens]


def _chained(values: Iterable[int]) -> Iterator[bytes]:
    """For each of a trace's hashes, a digest of it and of all before it."""
    digest = b""
    for value in values:
        size = 8
        if not -(2**63) <= value < 2**63:
            size = value.bit_length() // 8 + 1
        chained = digest + value.to_bytes(size, "little", signed=True)
        digest = blake2b(chained, digest_size=16).digest()
        yield digest


def _draw(key: bytes, count: int, vocab: int, seed: int) -> list[int]:
    """Random ids, which are the same for the same `key` and `seed`."""
    entropy = [seed, int.from_bytes(blake2b(key, digest_size=16).digest())]
    ids: list[int] = np.random.default_rng(entropy).integers(vocab, size=count).tolist()
    return ids
