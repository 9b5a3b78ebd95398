"""Token ids for requests that are known only by their lengths."""

from hashlib import blake2b

import numpy as np

from research.core.prefix import chain_hashes
from research.job import Job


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
        for digest in chain_hashes(hashes.values[:needed]):
            ids += draw(digest, hashes.block_tokens)
        del ids[hashes.tokens :]
    ids += draw(f"request {job.id}".encode(), max(job.prompt_tokens - len(ids), 0))
    ids[: len(history or ())] = history or ()
    return ids[: job.prompt_tokens]
