"""What the core asks a backend to do, and what it is told in return."""

from dataclasses import dataclass
from typing import NamedTuple

from research.core.sequence import Sequence
from research.costs import Shape


@dataclass(slots=True)
class Grant:
    """One row of a batch: from position `start`, compute known `tokens`, then `drafts`, then `padding`."""

    start: int
    tokens: int
    samples: bool  # the row reaches the last known token, so it yields a new one
    drafts: int = 0  # a backend that has fewer to offer lowers this
    padding: int = 0


class Copy(NamedTuple):
    """KV to move between the two pools, block for block."""

    to_host: bool
    device_blocks: list[int]
    host_blocks: list[int]


class Step:
    """Do the copies in order, then run the grants as one batch."""

    __slots__ = ("copies", "grants", "max_repeats", "preempted", "shape", "start_ns")
    shape: Shape  # of the grants, and of those decoding in lockstep, who get no grant

    def __init__(self, start_ns: int) -> None:
        self.start_ns = start_ns
        self.grants: dict[Sequence, Grant] = {}
        self.copies: list[Copy] = []
        self.preempted: list[Sequence] = []
        self.max_repeats = (
            0  # how many more times the same step would be planned if no message came
        )

    def measure(self, decodes: int = 0, context: int = 0, longest: int = 0) -> None:
        """Sets `shape` from the grants, on top of the given decodes."""
        chunks, logits = [], decodes
        for grant in self.grants.values():
            logits += grant.samples + grant.drafts
            if (width := grant.tokens + grant.drafts + grant.padding) > 1:
                chunks.append((width, grant.start))
            else:
                decodes += 1
                context += grant.start
                if grant.start > longest:
                    longest = grant.start
        self.shape = tuple.__new__(
            Shape, (chunks, decodes, context, longest, logits)
        )  # half the time of `Shape()`


class Result(NamedTuple):
    """What a sampling row yielded: a token, plus one for each accepted draft."""

    tokens: int = 1
    stopped: bool = False  # by EOS or a stop string
