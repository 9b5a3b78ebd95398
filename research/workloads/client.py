"""The client's side of a run: who sends what, and when. Each backend wraps it in an actor with a clock."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from typing import Protocol

from research.clock import NEVER
from research.core.sequence import Sequence
from research.workloads.job import Job


@dataclass(frozen=True)
class Workload:
    jobs: list[Job]  # in input order, with distinct ids
    concurrency: int | None = (
        None  # closed loop: each of this many clients sends again when it is answered
    )
    description: str = ""


class Server(Protocol):
    def add(self, job: Job, now: int) -> object: ...
    def abort(self, request_id: str, now: int) -> None: ...
    def expect_arrivals(self, expected: bool) -> None: ...


class Client:
    def __init__(self, workload: Workload, delay_ns: Callable[[Job], int] = lambda job: 0) -> None:
        """`delay_ns` is how late it sends each request, for a replay."""
        self._delay_ns = delay_ns
        self._unanswered = len(workload.jobs)
        self._next_turn = {job.follows: job for job in workload.jobs if job.follows is not None}
        self._backlog = deque(job for job in workload.jobs if job.follows is None)
        self._arrivals: list[tuple[int, int, Job]] = []  # heaps by time, then input order
        self._cancellations: list[tuple[int, int, str]] = []
        self._order = count()
        for _ in range(min(workload.concurrency or NEVER, len(self._backlog))):
            self._plan(self._backlog.popleft(), 0 if workload.concurrency else None)

    @property
    def done(self) -> bool:
        return not self._unanswered

    @property
    def next_ns(self) -> int:
        """When it next has something to send."""
        arrival = self._arrivals[0][0] if self._arrivals else NEVER
        return min(arrival, self._cancellations[0][0]) if self._cancellations else arrival

    def send_due(self, server: Server, now: int) -> None:
        while self._arrivals and self._arrivals[0][0] <= now:
            _, order, job = heappop(self._arrivals)
            server.add(job, now)
            if job.cancel_after_ns is not None:
                heappush(self._cancellations, (job.arrival_ns + job.cancel_after_ns, order, job.id))
        while self._cancellations and self._cancellations[0][0] <= now:
            server.abort(heappop(self._cancellations)[2], now)
        server.expect_arrivals(bool(self._arrivals))

    def hear(self, ended: Iterable[Sequence], now: int) -> None:
        """An answer, good or bad, lets a conversation go on or frees a closed-loop client."""
        for sequence in ended:
            self._unanswered -= 1
            if turn := self._next_turn.pop(sequence.job.id, None):
                self._plan(turn, now + turn.think_ns)
            elif self._backlog:
                self._plan(self._backlog.popleft(), now)

    def _plan(self, job: Job, arrival_ns: int | None) -> None:
        if arrival_ns is not None:
            job = job.replace(arrival_ns=arrival_ns)
        heappush(self._arrivals, (job.arrival_ns + self._delay_ns(job), next(self._order), job))
