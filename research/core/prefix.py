"""Keys for the prefix cache. Two blocks have the same key only if everything up to their ends is the same."""

from array import array
from collections.abc import Hashable, Iterable
from hashlib import blake2b

from research.core.sequence import Sequence


def shareable_blocks(sequence: Sequence, block_size: int) -> int:
    """How many leading blocks have content that is known, so that another request could hit them."""
    job = sequence.job
    if job.token_ids is not None:
        return (len(job.token_ids) + len(sequence.output_ids)) // block_size
    return 0 if job.hashes is None else job.hashes.tokens // block_size


def block_keys(sequence: Sequence, count: int, block_size: int) -> list[Hashable]:
    """Extends the sequence's keys to at least `count` blocks, and returns them."""
    job, keys = sequence.job, sequence.block_keys
    missing = range(len(keys), shareable_blocks(sequence, block_size))
    if missing and job.token_ids is not None:
        ids = (*job.token_ids, *sequence.output_ids)
        for index in missing:
            keys.append(
                _chain(
                    keys[-1] if keys else b"", ids[index * block_size : (index + 1) * block_size]
                )
            )
    elif missing and job.hashes is not None:
        # A trace's blocks need not be the pool's size: go by the trace block in which ours ends.
        chained, (tokens, per_values) = (
            chain_hashes(job.hashes.values),
            job.hashes.block_tokens.as_integer_ratio(),
        )
        keys += [
            (chained[((index + 1) * block_size * per_values - 1) // tokens], index)
            for index in missing
        ]
    # Blocks of unknown content can only be found by the same request, after a preemption.
    keys += [(sequence.order, index) for index in range(len(keys), count)]
    return keys


def chain_hashes(values: Iterable[int]) -> list[bytes]:
    """For each of a trace's hashes, a digest of it and all before it."""
    chained = [b""]
    for value in values:
        size = 8 if -(2**63) <= value < 2**63 else value.bit_length() // 8 + 1
        content = value.to_bytes(size, "little", signed=True)
        chained.append(blake2b(chained[-1] + content, digest_size=16).digest())
    return chained[1:]


def _chain(parent: Hashable, values: Iterable[int]) -> bytes:
    assert isinstance(parent, bytes)
    return blake2b(parent + array("q", values).tobytes(), digest_size=16).digest()
