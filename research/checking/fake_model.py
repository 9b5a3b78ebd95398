"""A model with no arithmetic but real paging: wrong block tables give wrong tokens."""

from collections.abc import Sequence as Series

from research.core.limits import Limits
from research.core.sequence import Sequence
from research.core.step import Result, Step

VOCABULARY = 3  # small, so that prompts and outputs often share prefixes
Slot = int | None  # a hash of the tokens up to and including this one, or poison


class BrokenInvariant(Exception):
    pass


def require(condition: object, rule: str) -> None:
    if not condition:
        raise BrokenInvariant(rule)


def expected_output(prompt: Series[int], length: int) -> list[int]:
    """What the model says with no scheduler and no paging."""
    slots: list[Slot] = []
    tokens = list(prompt)
    while len(tokens) < len(prompt) + length:
        slots += [hash(tuple(tokens[: end + 1])) for end in range(len(slots), len(tokens))]
        tokens.append(_next_token(slots))
    return tokens[len(prompt) :]


def _next_token(slots: list[Slot]) -> int:
    return hash(tuple(slots)) % VOCABULARY


class FakeModel:
    def __init__(self, limits: Limits) -> None:
        self._size = limits.block_size
        self._device: dict[int, list[Slot]] = {}
        self._host: dict[int, list[Slot]] = {}

    def run(self, step: Step) -> dict[Sequence, Result]:
        for to_host, device_blocks, host_blocks in step.copies:
            for on_device, on_host in zip(device_blocks, host_blocks, strict=True):
                if to_host:
                    self._host[on_host] = list(self._block(on_device))
                else:
                    self._device[on_device] = self._host.pop(on_host)
        rows = {}
        for sequence, grant in step.grants.items():
            tokens = [*(sequence.job.token_ids or ()), *sequence.output_ids][
                : grant.start + grant.tokens
            ]
            # Drafts are right but for every third position, so that some are accepted and some rolled back.
            for guess in expected_output(tokens, grant.drafts):
                tokens.append((guess + (len(tokens) % 3 == 0)) % VOCABULARY)
            for position in range(grant.start, len(tokens) + grant.padding):
                value = hash(tuple(tokens[: position + 1])) if position < len(tokens) else None
                require(
                    position // self._size < len(sequence.blocks),
                    "a grant stays within its block table",
                )
                self._block(sequence.blocks[position // self._size])[position % self._size] = value
            rows[sequence] = tokens
        return {
            seq: self._sample(seq, tokens)
            for seq, tokens in rows.items()
            if step.grants[seq].samples
        }

    def send(self, blocks: list[int], other: "FakeModel", into: list[int]) -> None:
        for ours, theirs in zip(blocks, into, strict=True):
            other._device[theirs] = list(self._block(ours))

    def poison(self, blocks: list[int]) -> None:
        for block in blocks:
            self._device.pop(block, None)

    def _sample(self, sequence: Sequence, tokens: list[int]) -> Result:
        slots = [slot for block in sequence.blocks for slot in self._block(block)][: len(tokens)]
        right = [hash(tuple(tokens[: end + 1])) for end in range(len(tokens))]
        require(slots == right, "a request reads back the KV of its own tokens")
        end = sequence.known
        sequence.output_ids.append(_next_token(slots[:end]))
        while end < len(tokens) and tokens[end] == sequence.output_ids[-1]:
            end += 1
            sequence.output_ids.append(_next_token(slots[:end]))
        return Result(end - sequence.known + 1)

    def _block(self, block: int) -> list[Slot]:
        return self._device.setdefault(block, [None] * self._size)
