"""The client's side of a run: who sends what, and when. Each backend gives it a clock."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple, Protocol

from research.clock import NEVER
from research.workloads.job import Job


@dataclass(frozen=True)
class Workload:
    jobs: list[Job]  # in input order, with distinct ids
    concurrency: int | None = None  # closed loop: each of these clients sends again when answered
    description: str = ""
    max_pause_ns: int = NEVER  # from a turn's end to the arrival of one that follows it
    notices: tuple[str, ...] = ()  # what the user should know about how it was made

    @property
    def rate_unit(self) -> str:
        """What `workload.rate` counts."""
        has_turns = any(job.follows for job in self.jobs)
        return "sessions/s" if has_turns else "requests/s"


class Server(Protocol):
    """What a client sends to."""

    def add(self, job: Job, now: int) -> object: ...
    def abort(self, request_id: str, now: int) -> None: ...
    def expect_arrivals(self, expected: bool) -> None: ...


class _Sending(NamedTuple):
    time_ns: int
    order: int  # breaks ties
    job: Job


@dataclass(slots=True)
class _Conversation:
    start_ns: int
    open_turns: int = 1  # planned or unanswered; sub-agents make it more than one


class Client:
    """Sends a workload's jobs when they are due, and follows answers with turns or new jobs."""

    def __init__(self, workload: Workload, delay_ns: Callable[[Job], int] = lambda job: 0) -> None:
        """`delay_ns` is how late it sends each request, for a replay."""
        self._delay_ns = delay_ns
        self._unanswered = len(workload.jobs)
        self._max_pause_ns = workload.max_pause_ns
        self._next_turns: dict[str, list[Job]] = defaultdict(list)  # by the id that they follow
        for job in workload.jobs:
            if job.follows is not None:
                self._next_turns[job.follows].append(job)
        self._conversations: dict[str, _Conversation] = {}  # by the ids of their open later turns
        self._backlog = deque(job for job in workload.jobs if job.follows is None)
        self._arrivals: list[_Sending] = []  # a heap
        self._cancellations: list[_Sending] = []  # a heap
        self._timetable: deque[_Sending] = deque()  # open-loop arrivals not yet in the heap
        self._orders = count()
        if workload.concurrency:
            # A log lists its requests as they ended, and they are sent as they began.
            self._backlog = deque(sorted(self._backlog, key=lambda job: job.arrival_ns))
            for _ in range(min(workload.concurrency, len(self._backlog))):
                self._take_from_backlog(0)
        else:
            self._timetable.extend(sorted(map(self._sending, self._backlog)))
            self._backlog.clear()
            self._take_from_timetable()

    @property
    def done(self) -> bool:
        """Whether every request has been answered."""
        return not self._unanswered

    def next_ns(self) -> int:
        """When it next has something to send."""
        next_ns = NEVER
        if self._arrivals:
            next_ns = self._arrivals[0].time_ns
        if self._cancellations:
            next_ns = min(next_ns, self._cancellations[0].time_ns)
        return next_ns

    def send_due(self, server: Server, now: int) -> None:
        """Sends the requests that are due, then the cancellations."""
        while self._arrivals and self._arrivals[0].time_ns <= now:
            _, order, job = heappop(self._arrivals)
            self._take_from_timetable()
            server.add(job, now)
            if job.cancel_after_ns is not None:
                cancel_ns = job.arrival_ns + job.cancel_after_ns
                heappush(self._cancellations, _Sending(cancel_ns, order, job))
        while self._cancellations and self._cancellations[0].time_ns <= now:
            server.abort(heappop(self._cancellations).job.id, now)
        server.expect_arrivals(bool(self._arrivals))

    def hear(self, answered: Job, now: int) -> None:
        """An answer, good or bad, lets a conversation go on or frees a closed-loop client."""
        self._unanswered -= 1
        goes_on = self._follow(answered, now)
        if not goes_on and self._backlog:
            self._take_from_backlog(now)

    def _follow(self, answered: Job, now: int) -> bool:
        """Plans the turns that waited for this answer. Returns whether its conversation goes on."""
        turns = self._next_turns.pop(answered.id, ())
        if not turns and answered.follows is None:
            return False
        conversation = self._conversations.pop(answered.id, _Conversation(answered.arrival_ns))
        conversation.open_turns += len(turns) - 1
        for turn in turns:
            self._conversations[turn.id] = conversation
            due_ns = max(now + turn.think_ns, conversation.start_ns + turn.not_before_ns)
            self._plan(turn.replace(arrival_ns=min(due_ns, now + self._max_pause_ns)))
        return conversation.open_turns > 0

    def _take_from_backlog(self, now: int) -> None:
        job = self._backlog.popleft()
        self._plan(job.replace(arrival_ns=max(now, job.not_before_ns)))

    def _plan(self, job: Job) -> None:
        heappush(self._arrivals, self._sending(job))

    def _sending(self, job: Job) -> _Sending:
        return _Sending(job.arrival_ns + self._delay_ns(job), next(self._orders), job)

    def _take_from_timetable(self) -> None:
        """The heap needs only the earliest of them, and is much quicker for being small."""
        if self._timetable:
            heappush(self._arrivals, self._timetable.popleft())
