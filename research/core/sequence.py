"""The core's books on one request, and the read-only view of them that a policy gets."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Literal, get_args

from research.clock import NS_PER_S
from research.core.blocks import Blocks, no_blocks
from research.core.prefixes.content import Content
from research.core.prefixes.tree import Node
from research.views import Request
from research.workloads.job import Job, Tier

Ending = Literal["finished", "rejected", "timed_out", "aborted", "failed"]
ENDINGS: tuple[Ending, ...] = get_args(Ending)

# `lifecycle.py` says what each of these means, and makes every move between them.
Status = Literal["arriving", "waiting", "running", "paused", "receiving", "landed"] | Ending


@dataclass(slots=True)
class StepCounter:
    """How many steps a replica has planned. Sequences in lockstep read their progress off it."""

    steps: int = 0


@dataclass(slots=True, eq=False)
class Sequence:
    """A job's progress. Only the core changes it, apart from `output_ids`.

    There is no prefill or decode phase: a sequence owes `known - computed` tokens, and the step
    that computes the last of them samples a new one. Both counts move when a step is planned, so
    they include the steps in flight.
    """

    job: Job
    order: int  # of arrival, in the whole cluster
    received_ns: int  # when it was through the front end
    known: int  # the prompt and the output so far, placeholders included
    length: int = field(init=False)  # what `known` will be if it does not stop early
    computed: int = 0  # tokens that have KV: on the device, the host or another replica
    placeholders: int = 0  # tokens that steps in flight will sample
    complete: bool = False  # all of its output has been committed
    # A backend that makes real tokens appends each, just before it commits their step.
    output_ids: list[int] = field(default_factory=list)

    status: Status = "arriving"
    reason: str = ""  # why it did not finish
    place: tuple[Any, int] = (0, 0)  # its rank and its order: lower goes first
    admission: int = 0  # counts up with each seat that its replica gives out
    view: Request = field(init=False, repr=False)  # deleted when it ends

    # What the replica's memory holds for it. A table that is given up is replaced, never emptied:
    # that is how the engine knows to send its device the new one.
    blocks: Blocks = field(default_factory=no_blocks)
    window_blocks: int = 0  # its own in the windowed layers, once it has outgrown their window
    host_blocks: Blocks = field(default_factory=no_blocks)  # while it is swapped out
    content: Content | None = None  # made when the prefix cache first needs it
    last_published: Node | None = None  # where the blocks end that the prefix cache can find
    reserved: int = 0  # slots that it keeps even while it does not need them
    retained_until_ns: int = 0  # once they are freed, its cached blocks are evicted last until then

    was_cut: bool = False  # the backend could not run its prompt whole, so the rest comes in chunks

    replica: int = 0
    prefill_replica: int | None = None  # where it was before a hand-off
    transfer: Transfer | None = None  # while its KV is still there

    # In lockstep, `known` and `computed` are short by the steps that `counter` has counted since.
    counter: StepCounter | None = None
    counted_from: int = 0

    # For the results.
    cached_tokens: int = 0  # prefix cache hits on first admission
    host_cached_tokens: int = 0  # those of them that came from the host tier
    reused_tokens: int = 0  # hits on resuming, which are mostly its own blocks
    lost_upto: int = 0  # computing tokens before this position is recomputation
    preemptions: int = 0
    scheduled_ns: int | None = None  # the start of its first step
    cancelled_ns: int | None = None
    ended_ns: int | None = None

    def __post_init__(self) -> None:
        self.length = self.job.prompt_tokens + self.job.output_tokens
        self.view = RequestView(self)

    @property
    def emitted(self) -> int:
        """Output tokens that have been committed, so not counting placeholders."""
        return self.known - self.placeholders - self.job.prompt_tokens

    @property
    def remaining(self) -> int:
        """Output tokens that no step has been planned for."""
        return self.length - self.known

    def is_decoding(self) -> bool:
        """Whether all that it owes is the token that it generated last."""
        return self.job.prompt_tokens <= self.computed == self.known - 1

    @property
    def published(self) -> int:
        """How many of its leading blocks the prefix cache can find."""
        return self.last_published.end if self.last_published else 0

    def drop_placeholders(self) -> None:
        """Gives up the tokens that steps in flight will sample: nobody wants them any more."""
        self.known -= self.placeholders
        self.placeholders = 0


@dataclass(slots=True)
class Transfer:
    """KV to move from a prefill replica to a decode replica, block for block.

    The KV stays on the source until the target has a seat and every block for it. So a full decode
    pool pushes back, and no two transfers can each hold half of what they need.
    """

    sequence: Sequence
    left_behind: Sequence  # a copy that holds the source's blocks until they are no longer needed
    source: int
    target: int = field(init=False)  # set when the transfer starts
    from_blocks: Blocks = field(default_factory=no_blocks)  # those that the target has not cached
    to_blocks: Blocks = field(default_factory=no_blocks)
    size_blocks: int = 0  # of all that moves, with any window and state, as `kv.blocks` counts


class RequestView(Request):
    """Implements `Request`, which documents it."""

    __slots__ = ("_sequence",)

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence

    def __repr__(self) -> str:
        return f"Request({self.id!r})"

    def __hash__(self) -> int:
        # Not the address, so that a set of requests iterates alike in every run.
        return self._sequence.order

    @property
    def id(self) -> str:
        return self._sequence.job.id

    @property
    def arrival_s(self) -> float:
        return self._sequence.job.arrival_ns / NS_PER_S

    @property
    def priority(self) -> float:
        return self._sequence.job.priority

    @property
    def tenant(self) -> str:
        return self._sequence.job.tenant

    @property
    def tier(self) -> Tier:
        return self._sequence.job.tier

    @property
    def session(self) -> str:
        return self._sequence.job.session

    @property
    def turn(self) -> int:
        return self._sequence.job.turn

    @property
    def max_tokens(self) -> int | None:
        return self._sequence.job.max_tokens

    @property
    def extra(self) -> Mapping[str, Any]:
        return MappingProxyType(self._sequence.job.extra or {})

    @property
    def prompt_tokens(self) -> int:
        return self._sequence.job.prompt_tokens

    @property
    def generated_tokens(self) -> int:
        return self.known_tokens - self._sequence.job.prompt_tokens

    @property
    def known_tokens(self) -> int:
        sequence = self._sequence
        if sequence.counter is None:
            return sequence.known
        return sequence.known + sequence.counter.steps - sequence.counted_from

    @property
    def owed_tokens(self) -> int:
        return self._sequence.known - self._sequence.computed

    @property
    def decoding(self) -> bool:
        return self._sequence.is_decoding()

    @property
    def preemptions(self) -> int:
        return self._sequence.preemptions

    @property
    def rank(self) -> Any:
        rank, _ = self._sequence.place
        return rank

    @property
    def finished(self) -> bool:
        return self._sequence.status == "finished"


def sequence_of(request: Request) -> Sequence:
    """The books behind a view that the core handed out."""
    if not isinstance(request, RequestView):
        raise TypeError(f"expected one of the scheduler's requests, not {request!r}")
    return request._sequence
