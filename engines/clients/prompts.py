"""Token ids: checks those that are given, and makes some for requests known only by their lengths."""

from collections.abc import Sequence
from hashlib import blake2b

import numpy as np

from research.core.prefix import chain_hashes
from research.errors import InputError
from research.workloads.job import Job


def check_prompt(name: str, token_ids: Sequence[object], vocab: int) -> None:
    if not token_ids:
        raise InputError(f"{name} is empty")
    for token in token_ids:
        if type(token) is not int or not 0 <= token < vocab:
            raise InputError(
                f"{name} has token id {token!r}, and the model's ids run from 0 to {vocab - 1}"
            )


def prompt_ids(job: Job, vocab: int, seed: int, history: list[int] | None = None) -> list[int]:
    """Seeded ids that share exactly the prefixes that the hashes describe. `history` is all of the previous turn."""
    if job.token_ids is not None:
        return list(job.token_ids[: job.prompt_tokens])

    def draw(key: bytes, count: int) -> list[int]:
        entropy = [seed, int.from_bytes(blake2b(key, digest_size=16).digest())]
        return np.random.default_rng(entropy).integers(vocab, size=count).tolist()  # type: ignore[no-any-return]

    ids: list[int] = []
    if hashes := job.hashes:
        needed = -(-min(hashes.tokens, job.prompt_tokens) // hashes.block_tokens)
        for count, digest in enumerate(chain_hashes(hashes.values[:needed]), 1):
            ids += draw(digest, int(count * hashes.block_tokens) - len(ids))
        del ids[hashes.tokens :]
    ids += draw(f"request {job.id}".encode(), max(job.prompt_tokens - len(ids), 0))
    ids[: len(history or ())] = history or ()
    return ids[: job.prompt_tokens]


class Prompts:
    """A workload's prompts, in the order in which they are sent."""

    def __init__(self, jobs: list[Job], vocab: int, seed: int) -> None:
        self._vocab, self._seed = vocab, seed
        self._followed = {job.follows for job in jobs}
        self._histories: dict[str | None, list[int]] = {}

    def of(self, job: Job) -> list[int]:
        """Whatever output is appended to the list goes into the conversation's next turn."""
        prompt = prompt_ids(job, self._vocab, self._seed, self._histories.pop(job.follows, None))
        if job.id in self._followed:
            self._histories[job.id] = prompt
        return prompt
