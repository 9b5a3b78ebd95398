"""A model with no arithmetic but real paging: wrong block tables give wrong tokens."""

from research.core import Blocks, Copy, Grant, Limits, Sample, Sequence
from research.workloads.job import Job

VOCABULARY = 3  # small, so that prompts and outputs often share prefixes
END_TOKEN = 0  # for the jobs that stop at one
Slot = int | None  # a hash of the tokens up to and including this one, or None for poison


class BrokenInvariant(Exception):
    """Its message is the rule that did not hold."""


def require(condition: object, rule: str) -> None:
    if not condition:
        raise BrokenInvariant(rule)


def expected_output(job: Job) -> list[int]:
    """What the model says with no scheduler and no paging."""
    output = _continuation(list(job.token_ids or ()), job.output_tokens)
    return _until_end_token(job, output)


def take_tokens(sampled: dict[Sequence, list[int]]) -> dict[Sequence, Sample]:
    """Gives a step's tokens to those who still want them. Returns what to commit it with."""
    samples = {}
    for sequence, tokens in sampled.items():
        if not sequence.complete and sequence.ended_ns is None:
            sequence.output_ids += tokens
            stopped = sequence.job.stop_at_eos and tokens[-1] == END_TOKEN
            samples[sequence] = Sample(len(tokens), stopped)
    return samples


class FakeModel:
    """One replica's device. It runs each step as it is launched, so in the order of planning."""

    def __init__(self, limits: Limits) -> None:
        self._block_size = limits.block_size
        self._device: dict[int, list[Slot]] = {}
        self._swapped: dict[int, list[Slot]] = {}
        self._host_cache: dict[int, list[Slot]] = {}
        self._last_sampled: dict[Sequence, list[int]] = {}

    def run(self, copies: list[Copy], grants: dict[Sequence, Grant]) -> dict[Sequence, list[int]]:
        """Returns the tokens that a step samples. Raises `BrokenInvariant` for a wrong grant."""
        for copy in copies:
            host = self._host_cache if copy.of_cache else self._swapped
            for on_device, on_host in zip(copy.device_blocks, copy.host_blocks, strict=True):
                if copy.to_host:
                    host[on_host] = list(self._block(on_device))
                else:
                    self._device[on_device] = host.pop(on_host)

        # As in a real layer, every grant writes before any reads.
        contexts = {}
        for sequence, grant in grants.items():
            contexts[sequence] = self._write(sequence, grant)
        sampled = {}
        for sequence, grant in grants.items():
            slots = self._read(grant, contexts[sequence])
            if grant.samples:
                sampled[sequence] = _sample(sequence.job, grant, contexts[sequence], slots)
        self._last_sampled = sampled
        return sampled

    def send(self, blocks: Blocks, other: "FakeModel", into: Blocks) -> None:
        """Copies blocks to another replica's device."""
        for ours, theirs in zip(blocks, into, strict=True):
            other._device[theirs] = list(self._block(ours))

    def poison(self, blocks: list[int]) -> None:
        """Makes any later read of these blocks wrong, until they are written again."""
        for block in blocks:
            self._device.pop(block, None)

    def _write(self, sequence: Sequence, grant: Grant) -> list[int]:
        """Stores a grant's KV. Returns every token up to its end, drafts included."""
        known = [*(sequence.job.token_ids or ()), *sequence.output_ids]
        if grant.from_placeholder:
            require(sequence in self._last_sampled, "a placeholder is sampled by the step before")
            known += self._last_sampled[sequence]
        end = grant.start + grant.tokens
        require(grant.tokens + grant.padding >= 1, "a grant is one token or more")
        require(end <= len(known), "a grant stays within what is owed")
        if grant.tokens:
            reaches_known = end == len(known)
            require(grant.samples == reaches_known, "a token comes when computed reaches known")

        tokens = known[:end]
        for right in _continuation(tokens, grant.drafts):
            # Drafts are wrong at every third position, so that some of them are rolled back.
            is_wrong = len(tokens) % 3 == 0
            tokens.append((right + 1) % VOCABULARY if is_wrong else right)
        values = [*_slots(tokens)[grant.start :], *[None] * grant.padding]
        for position, value in enumerate(values, grant.start):
            index, offset = divmod(position, self._block_size)
            require(index < len(grant.blocks), "a grant stays within its block table")
            self._block(grant.blocks[index])[offset] = value
        return tokens

    def _read(self, grant: Grant, tokens: list[int]) -> list[Slot]:
        table = [slot for block in grant.blocks for slot in self._block(block)]
        slots = table[: len(tokens)]
        require(slots == _slots(tokens), "a request reads back the KV of its own tokens")
        return slots

    def _block(self, block: int) -> list[Slot]:
        return self._device.setdefault(block, [None] * self._block_size)


def _sample(job: Job, grant: Grant, tokens: list[int], slots: list[Slot]) -> list[int]:
    """One token, and one more for each draft that turns out to be the token before."""
    end = grant.start + grant.tokens
    output = [_next_token(slots[:end])]
    while end < len(tokens) and tokens[end] == output[-1]:
        end += 1
        output.append(_next_token(slots[:end]))
    return _until_end_token(job, output)


def _slots(tokens: list[int]) -> list[Slot]:
    slots: list[Slot] = []
    value = 0
    for token in tokens:
        value = hash((value, token))
        slots.append(value)
    return slots


def _next_token(slots: list[Slot]) -> int:
    return hash(tuple(slots)) % VOCABULARY


def _continuation(prompt: list[int], length: int) -> list[int]:
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(_next_token(_slots(tokens)))
    return tokens[len(prompt) :]


def _until_end_token(job: Job, output: list[int]) -> list[int]:
    if job.stop_at_eos and END_TOKEN in output:
        return output[: output.index(END_TOKEN) + 1]
    return output
