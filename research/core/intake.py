"""Admission control: arrivals, cancellations and queueing timeouts.

Messages may come at any moment but take effect between steps, so no block is freed while a step may write to it.
"""

from collections import deque

from research.clock import NEVER
from research.core.roster import Roster
from research.core.sequence import Sequence
from research.errors import InputError

CANCELLED = "the client cancelled it"


class Intake:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._cancelled: list[Sequence] = []
        self._deadlines: deque[tuple[int, Sequence]] = deque()

    def add(self, sequence: Sequence, now: int, frontend_ns: int) -> None:
        """A new request, or one that a prefill replica has handed off. Nobody overtakes in the front end."""
        roster, job = self._roster, sequence.job
        if job.prompt_tokens < 1 or job.output_tokens < 1:
            raise InputError(
                f"request {job.id!r} needs a prompt and an output of at least one token each"
            )
        roster.by_id[job.id] = sequence
        if not sequence.transfer:
            if roster.record.keeps_sequences:
                roster.record.sequences.append(sequence)
            if reason := roster.limits.refusal(job, roster.backlog):
                roster.end(sequence, "rejected", now, reason)
                return
            if roster.limits.queue_timeout_ns is not None:
                self._deadlines.append((now + roster.limits.queue_timeout_ns, sequence))
            now = sequence.received_ns = max(
                now + frontend_ns, roster.arriving[-1][0] if roster.arriving else now
            )
        roster.arriving.append((now, sequence))

    def land(self, sequence: Sequence, now: int, failure: str = "") -> None:
        """Its transfer is over, for better or worse."""
        self._roster.record.returned(sequence, now)
        sequence.reason = failure
        self._roster.arriving.append((now, sequence))

    def abort(self, request_id: str, now: int) -> None:
        if sequence := self._roster.by_id.pop(request_id, None):
            sequence.cancelled_ns = now
            if (
                sequence.status != "receiving"
            ):  # a transfer is writing its blocks, so that waits until it lands
                self._cancelled.append(sequence)

    def settle(self, now: int, horizon: int) -> None:
        """Applies cancellations and timeouts, and queues what had arrived by `horizon`."""
        roster = self._roster
        if self._cancelled:
            for sequence in self._cancelled:
                roster.end(sequence, "aborted", now, CANCELLED)
            self._cancelled.clear()
        while self._deadlines and self.next_timeout_ns() <= now:
            deadline, sequence = self._deadlines.popleft()
            roster.end(sequence, "timed_out", deadline, "it waited longer than admission.timeout_s")
        while roster.arriving and roster.arriving[0][0] <= horizon:
            came_ns, sequence = roster.arriving.popleft()
            if sequence.status == "arriving":
                roster.hooks.notify("on_arrival", sequence, came_ns)
                roster.enqueue(sequence, came_ns)
            elif sequence.status == "receiving":
                self._settle_landing(sequence, now)

    def next_arrival_ns(self) -> int:
        arriving = self._roster.arriving
        return arriving[0][0] if arriving else NEVER

    def next_timeout_ns(self) -> int:
        while self._deadlines:
            deadline, sequence = self._deadlines[0]
            if sequence.scheduled_ns is None and sequence.ended_ns is None:
                return deadline
            self._deadlines.popleft()
        return NEVER

    def _settle_landing(self, sequence: Sequence, now: int) -> None:
        roster = self._roster
        if sequence.reason:
            sequence.computed = 0  # its blocks hold nothing for the prefix cache
            roster.end(sequence, "failed", now, sequence.reason)
        elif sequence.cancelled_ns is not None:
            roster.end(sequence, "aborted", now, CANCELLED)
        else:
            del roster.handoffs.receiving[sequence]
            roster.paused[sequence] = None
            roster.kv.publish(sequence)
            roster.enqueue(sequence, now)
