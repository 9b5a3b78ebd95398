"""What a policy can see. The views are read-only and leave out a request's true output length."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from research.clock import NS_PER_S

if TYPE_CHECKING:
    from research.core.roster import Roster
    from research.core.sequence import Sequence
    from research.costs import Costs
    from research.workloads.job import Tier


class Request:
    """One request, as it stands now. It is the same object throughout, so it can key a dict."""

    __slots__ = ("_sequence",)

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence

    def __repr__(self) -> str:
        return f"Request({self.id!r})"

    def __hash__(self) -> int:
        return (
            self._sequence.order
        )  # not the address, so that a set of requests iterates alike in every run

    @property
    def id(self) -> str:
        return self._sequence.job.id

    @property
    def arrival_s(self) -> float:
        return self._sequence.job.arrival_ns / NS_PER_S

    @property
    def priority(self) -> float:
        """Lower is more urgent."""
        return self._sequence.job.priority

    @property
    def tenant(self) -> str:
        return self._sequence.job.tenant

    @property
    def tier(self) -> Tier:
        """Its class of service, with the SLOs `ttft_s` and `tpot_s`."""
        return self._sequence.job.tier

    @property
    def prompt_tokens(self) -> int:
        return self._sequence.job.prompt_tokens

    @property
    def generated_tokens(self) -> int:
        """Output so far."""
        return self.known_tokens - self.prompt_tokens

    @property
    def known_tokens(self) -> int:
        """The prompt and the output so far."""
        return self._sequence.known + self._sequence.uncounted_steps()

    @property
    def owed_tokens(self) -> int:
        """Known tokens that must still be computed before it yields another."""
        return self._sequence.known - self._sequence.computed

    @property
    def decoding(self) -> bool:
        return self._sequence.decoding

    @property
    def preemptions(self) -> int:
        return self._sequence.preemptions

    @property
    def rank(self) -> Any:
        """What `Policy.rank` last returned for it."""
        return self._sequence.place[0]

    @property
    def finished(self) -> bool:
        """Whether it ran to completion."""
        return self._sequence.status == "finished"


class Progress(NamedTuple):
    """What one step did for one request."""

    request: Request
    computed_tokens: int
    emitted_tokens: int


class Replica:
    """The server that a policy schedules, as it stands now."""

    __slots__ = ("_roster",)

    def __init__(self, roster: Roster) -> None:
        self._roster = roster

    @property
    def running(self) -> list[Request]:
        """Those with a seat, in order of admission."""
        return [sequence.view for sequence in self._roster.running]

    @property
    def waiting(self) -> int:
        return len(self._roster.queue.waiting)

    @property
    def heads(self) -> list[Request]:
        """The first of each lane of the queue, best first."""
        return [sequence.view for sequence in self._roster.queue.heads()]

    @property
    def free_kv_tokens(self) -> int:
        return self._roster.kv.pool.free * self._roster.kv.block_size

    @property
    def total_kv_tokens(self) -> int:
        return self._roster.limits.kv_tokens

    @property
    def max_context_tokens(self) -> int:
        """The longest request that this replica accepts."""
        return min(self._roster.limits.context_tokens, self.total_kv_tokens + 1)

    @property
    def expects_arrivals(self) -> bool:
        """False once nothing more will arrive unless a request ends."""
        return self._roster.expects_arrivals or bool(self._roster.arriving)

    @property
    def costs(self) -> Costs:
        return self._roster.costs

    def oracle_output_tokens(self, request: Request) -> int:
        """The true output length, which no real server knows. A run that asks is marked as using an oracle."""
        self._roster.record.used_oracle = True
        return request._sequence.job.output_tokens

    def has_room_for(self, request: Request) -> bool:
        """Whether a waiting request would find a seat and its blocks without displacing anyone."""
        return self._roster.has_room_for(request._sequence)
