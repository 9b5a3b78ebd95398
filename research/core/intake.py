"""Admission control: arrivals, cancellations and queueing timeouts.

A message may come at any moment, but it takes effect only when the next step is planned.
"""

from bisect import insort
from collections import deque
from operator import attrgetter

from msgspec import Struct

from research.clock import NEVER
from research.core.lifecycle import Lifecycle
from research.core.sequence import Sequence
from research.errors import InputError

CANCELLED = "the client cancelled it"
TIMED_OUT = "it waited longer than admission.timeout_s"

_by_time = attrgetter("time_ns")


class _Due(Struct):
    time_ns: int
    sequence: Sequence


class Intake:
    """Holds one replica's messages and deadlines until `settle` turns them into moves."""

    def __init__(self, lifecycle: Lifecycle) -> None:
        self.expects_arrivals = True  # False once nothing will come unless a request ends
        self.due_ns = NEVER  # before then, `settle` has nothing to do
        self._lifecycle = lifecycle
        self._limits = lifecycle.limits
        self._arrivals: deque[_Due] = deque()  # when each is through the front end, or has landed
        self._deadlines: deque[_Due] = deque()
        self._cancelled: list[Sequence] = []

    @property
    def arriving(self) -> int:
        """How many requests are on their way to the queue."""
        return len(self._arrivals)

    @property
    def backlog(self) -> int:
        """How many requests are in the queue or on their way to it."""
        batch = self._lifecycle.batch
        return len(self._lifecycle.present) - len(batch.running) - len(batch.receiving)

    def add(self, sequence: Sequence, now: int, frontend_ns: int) -> None:
        """Takes a new request, or rejects it at once."""
        job = sequence.job
        if job.prompt_tokens < 1 or job.output_tokens < 1:
            raise InputError(
                f"request {job.id!r} needs a prompt and an output of at least one token each"
            )
        limits = self._limits
        refusal = limits.refusal(job, self.backlog)
        self._lifecycle.arrive(sequence)
        self._lifecycle.record.log_arrival(sequence)
        if refusal:
            self._lifecycle.end(sequence, "rejected", now, refusal)
            return
        if limits.queue_timeout_ns is not None:
            self._deadlines.append(_Due(now + limits.queue_timeout_ns, sequence))
        sequence.received_ns = now + frontend_ns
        if limits.frontend_keeps_order and self._arrivals:
            sequence.received_ns = max(sequence.received_ns, self._arrivals[-1].time_ns)
        insort(self._arrivals, _Due(sequence.received_ns, sequence), key=_by_time)
        self._update_due()

    def add_handed_off(self, sequence: Sequence, now: int) -> None:
        """Takes a request from a prefill replica, which has already accepted it."""
        self._lifecycle.arrive(sequence)
        # Windowed layers need more room here, if this replica's policy has wider chunks.
        if sequence.job.kv_tokens > self._limits.most_slots:
            self._lifecycle.end(sequence, "failed", now, self._limits.why_too_large(sequence.job))
            return
        self._arrivals.append(_Due(now, sequence))
        self._update_due()

    def land(self, sequence: Sequence, now: int, failure: str) -> None:
        """Notes that a request's transfer is over. `failure` says why, if its KV was lost."""
        self._lifecycle.record.log_return(sequence, now)
        sequence.reason = failure
        self._arrivals.append(_Due(now, sequence))
        self._update_due()

    def abort(self, sequence: Sequence, now: int) -> None:
        sequence.cancelled_ns = now
        # A transfer that is writing its blocks must land first.
        if sequence.status != "receiving":
            self._cancelled.append(sequence)
            self._update_due()

    def settle(self, now: int) -> None:
        """Applies the cancellations, timeouts and arrivals that are due."""
        if self._cancelled:
            self.end_cancelled(now)
        while self._deadlines and self._next_deadline_ns() <= now:
            deadline = self._deadlines.popleft()
            self._lifecycle.end(deadline.sequence, "timed_out", deadline.time_ns, TIMED_OUT)
        while self._arrivals and self._arrivals[0].time_ns <= now:
            arrival = self._arrivals.popleft()
            if arrival.sequence.status == "arriving":
                self._lifecycle.enqueue(arrival.sequence, arrival.time_ns)
            elif arrival.sequence.status == "receiving":
                self._settle_landing(arrival.sequence, now)
        self._update_due()

    def end_cancelled(self, now: int) -> None:
        for sequence in self._cancelled:
            self._lifecycle.end(sequence, "aborted", now, CANCELLED)
        self._cancelled.clear()

    def next_due_ns(self) -> int:
        """When the next arrival or timeout is due."""
        arrival_ns = self._arrivals[0].time_ns if self._arrivals else NEVER
        if self._deadlines:
            return min(arrival_ns, self._next_deadline_ns())
        return arrival_ns

    def _update_due(self) -> None:
        self.due_ns = 0 if self._cancelled else self.next_due_ns()

    def _next_deadline_ns(self) -> int:
        """Drops the deadlines of requests that have started or ended, and returns the next."""
        while self._deadlines:
            deadline = self._deadlines[0]
            if deadline.sequence.scheduled_ns is None and deadline.sequence.ended_ns is None:
                return deadline.time_ns
            self._deadlines.popleft()
        return NEVER

    def _settle_landing(self, sequence: Sequence, now: int) -> None:
        if sequence.reason:
            sequence.computed = 0  # its new blocks hold nothing for the prefix cache
            self._lifecycle.end(sequence, "failed", now, sequence.reason)
        elif sequence.cancelled_ns is not None:
            self._lifecycle.end(sequence, "aborted", now, CANCELLED)
        else:
            self._lifecycle.receive(sequence, now)
