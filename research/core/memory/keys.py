"""Keys for the prefix cache. Two blocks share a key only if all up to their ends is the same."""

from array import array
from collections.abc import Hashable, Iterable
from hashlib import blake2b
from itertools import groupby

from research.core.sequence import Sequence
from research.workloads.job import BlockHashes


def shareable_blocks(sequence: Sequence, block_size: int) -> int:
    """How many leading blocks have known content, so that another request could hit them."""
    job = sequence.job
    if job.token_ids is not None:
        return (len(job.token_ids) + len(sequence.output_ids)) // block_size
    if job.hashes is not None:
        return job.hashes.tokens // block_size
    return 0


def block_keys(sequence: Sequence, count: int, block_size: int) -> list[Hashable]:
    """Extends the sequence's keys to at least `count` blocks, and returns them all."""
    job = sequence.job
    keys = sequence.block_keys
    missing = range(len(keys), shareable_blocks(sequence, block_size))
    if missing and job.token_ids is not None:
        token_ids = (*job.token_ids, *sequence.output_ids)
        _extend_from_tokens(keys, token_ids, missing, block_size)
    elif missing and job.hashes is not None:
        _extend_from_hashes(keys, job.hashes, missing, block_size)
    # A block of unknown content can be found only by the same request, after a preemption.
    for index in range(len(keys), count):
        keys.append((sequence.order, index))
    return keys


def chain_hashes(values: Iterable[int]) -> list[bytes]:
    """For each of a trace's hashes, a digest of it and of all before it."""
    digests = []
    digest = b""
    for value in values:
        digest = _digest(digest + _as_bytes(value))
        digests.append(digest)
    return digests


def _chain_runs(values: Iterable[int]) -> list[bytes]:
    """As `chain_hashes`, but equal neighbours share a digest, so only their places tell them apart.

    A synthetic system prompt is one long run of a value, and then takes one digest.
    """
    digests: list[bytes] = []
    digest = b""
    for value, run in groupby(values):
        digest = _digest(digest + _as_bytes(len(digests)) + _as_bytes(value))
        digests += [digest] * len(list(run))
    return digests


def _as_bytes(value: int) -> bytes:
    size = 8
    if not -(2**63) <= value < 2**63:
        size = value.bit_length() // 8 + 1
    return value.to_bytes(size, "little", signed=True)


def _extend_from_tokens(
    keys: list[Hashable], token_ids: tuple[int, ...], missing: range, block_size: int
) -> None:
    digest = keys[-1] if keys else b""
    assert isinstance(digest, bytes)
    for index in missing:
        start = index * block_size
        digest = _digest(digest + array("q", token_ids[start : start + block_size]).tobytes())
        keys.append(digest)


def _extend_from_hashes(
    keys: list[Hashable], hashes: BlockHashes, missing: range, block_size: int
) -> None:
    """A trace's blocks need not be the pool's size, so each of ours goes by the one it ends in."""
    digests = _chain_runs(hashes.values)
    numerator, denominator = hashes.block_tokens.as_integer_ratio()
    stride = block_size * denominator
    keys += [(digests[((index + 1) * stride - 1) // numerator], index) for index in missing]


def _digest(content: bytes) -> bytes:
    return blake2b(content, digest_size=16).digest()
