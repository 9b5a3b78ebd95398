"""Admission control: arrivals, cancellations and queueing timeouts.

Messages may come at any moment but take effect between steps, so no block is freed while a step may write to it.
"""

from collections import deque

from research.clock import NEVER
from research.core.roster import Roster
from research.core.sequence import Sequence
from research.errors import InputError
from research.job import Job


class Intake:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self.arriving: deque[Sequence] = deque()
        self._cancelled: list[Sequence] = []
        self._deadlines: deque[tuple[int, Sequence]] = deque()

    def add(self, job: Job, now: int) -> Sequence:
        roster = self._roster
        if job.prompt_tokens < 1 or job.output_tokens < 1:
            raise InputError(f"request {job.id!r} needs a prompt and an output of at least one token each")
        if job.id in roster.by_id:
            raise InputError(f"request id {job.id!r} is already in use")
        sequence = roster.by_id[job.id] = Sequence(job, len(roster.record.sequences), now, job.prompt_tokens)
        roster.record.sequences.append(sequence)
        if reason := roster.limits.refusal(job, len(roster.queue.waiting) + len(self.arriving)):
            roster.end(sequence, "rejected", now, reason)
            return sequence
        self.arriving.append(sequence)
        if roster.limits.queue_timeout_ns is not None:
            self._deadlines.append((now + roster.limits.queue_timeout_ns, sequence))
        return sequence

    def abort(self, request_id: str, now: int) -> None:
        if sequence := self._roster.by_id.pop(request_id, None):
            sequence.cancelled_ns = now
            self._cancelled.append(sequence)

    def settle(self, now: int, horizon: int) -> None:
        """Applies cancellations and timeouts, and queues what had arrived by `horizon`."""
        roster = self._roster
        if self._cancelled:
            for sequence in self._cancelled:
                roster.end(sequence, "aborted", now, "the client cancelled it")
            self._cancelled.clear()
        while self._deadlines and self.next_timeout_ns() <= now:
            deadline, sequence = self._deadlines.popleft()
            roster.end(sequence, "timed_out", deadline, "it waited longer than admission.timeout_s")
        while self.arriving and self.arriving[0].received_ns <= horizon:
            sequence = self.arriving.popleft()
            if sequence.ended_ns is None:
                roster.hooks.notify("on_arrival", sequence, sequence.received_ns)
                roster.enqueue(sequence, sequence.received_ns)

    def next_timeout_ns(self) -> int:
        while self._deadlines:
            deadline, sequence = self._deadlines[0]
            if sequence.scheduled_ns is None and sequence.ended_ns is None:
                return deadline
            self._deadlines.popleft()
        return NEVER
