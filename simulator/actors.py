"""The client and the replica as SimPy processes. The clock counts integer nanoseconds."""

from bisect import bisect_left
from collections.abc import Callable, Generator
from itertools import accumulate
from typing import Any

import simpy
from simpy.events import EventPriority

from research.client import Client, Workload
from research.clock import NEVER, NS_PER_S, to_ns
from research.core.limits import Limits
from research.core.scheduler import Scheduler
from research.core.sequence import Sequence
from research.core.step import Step
from research.errors import HeadwayError
from research.job import Job
from research.policy import Policy
from research.record import Record
from simulator.cost import Timing
from simulator.speculation import Acceptance

Process = Generator[simpy.Event, Any, None]

# At one instant, clients act before replicas: so a step sees every arrival at or before its start.
CLIENT_TURN, REPLICA_TURN = EventPriority(1), EventPriority(2)
# Repeats are timed ahead and dropped when a message cuts the run short, so do not time too many.
MAX_REPEATS = 256


class Actor:
    """A process that sleeps until an alarm, which a message can bring forward."""

    def __init__(self, env: simpy.Environment, turn: EventPriority) -> None:
        self.env = env
        self._turn = turn
        self._alarm = simpy.Event(env)
        self._alarm_ns = NEVER

    @property
    def now(self) -> int:
        return self.env.now  # type: ignore[return-value]

    def sleep_until(self, time_ns: int) -> simpy.Event:
        self._alarm = alarm = simpy.Event(self.env)
        self._alarm_ns = time_ns
        if time_ns != NEVER:
            # A `Timeout` with a turn: SimPy's own always has normal priority.
            alarm._ok, alarm._value = True, None
            self.env.schedule(alarm, self._turn, time_ns - self.now)
        return alarm

    def wake_by(self, time_ns: int) -> None:
        if time_ns < self._alarm_ns and self._alarm.callbacks:
            sleepers, self._alarm.callbacks = self._alarm.callbacks, []
            self.sleep_until(time_ns).callbacks = sleepers


class ReplicaActor(Actor):
    def __init__(self, env: simpy.Environment, scheduler: Scheduler, timing: Timing, acceptance: Acceptance) -> None:
        super().__init__(env, REPLICA_TURN)
        self.scheduler = scheduler
        self.tell_ended: Callable[[list[Sequence]], None] = lambda ended: None
        self._timing, self._acceptance = timing, acceptance
        self._end_ns: list[int] = []  # of the step in flight and its repeats; empty while idle

    def add(self, job: Job, now: int) -> None:
        self.scheduler.add(job, now)
        self._notice_message()

    def abort(self, request_id: str, now: int) -> None:
        if request_id in self.scheduler.roster.by_id:
            self.scheduler.abort(request_id, now)
            self._notice_message()

    def expect_arrivals(self, expected: bool) -> None:
        self.scheduler.expect_arrivals(expected)
        self._report()  # rejections are answered at once

    def run(self) -> Process:
        scheduler = self.scheduler
        yield self.sleep_until(self.now)
        while True:
            step = scheduler.schedule(self.now)
            if step is None:
                yield self.sleep_until(self._idle_until())
                continue
            self._report()
            self._end_ns = end_ns = self._time(step)
            yield self.sleep_until(end_ns[-1])
            self._end_ns = []
            if repeats := bisect_left(end_ns, self.now):
                scheduler.repeat(step, end_ns[:repeats])
            scheduler.commit(step, self.now, self._acceptance.draw(step))
            if self._report() and self.env.peek() == self.now:
                yield self.sleep_until(self.now)  # a closed-loop client is sending again this instant

    def _idle_until(self) -> int:
        wake_ns = self.scheduler.wake_ns(self.now)
        return self.now if self._report() else wake_ns

    def _time(self, step: Step) -> list[int]:
        """When the step and each of its repeats will end."""
        timing, shape = self._timing, step.shape
        if step.max_repeats:
            durations = timing.repeats_ns(shape, 1 + min(step.max_repeats, MAX_REPEATS))
            durations[0] += self.now
            end_ns = list(accumulate(durations))
            return end_ns[: bisect_left(end_ns, self.scheduler.next_timer_ns()) + 1]
        limits = self.scheduler.roster.limits
        seconds = timing.step_s(shape) if shape.decodes or shape.chunks else 0.0
        if step.copies:
            seconds += timing.swap_s(sum(len(copy.host_blocks) for copy in step.copies) * limits.block_size)
        if limits.draft_tokens and (drafts := max((grant.drafts for grant in step.grants.values()), default=0)):
            seconds += timing.drafting_s(shape, drafts)
        return [self.now + round(seconds * NS_PER_S)]

    def _notice_message(self) -> None:
        """An idle replica starts now, and a busy one stops repeating when the current step ends."""
        self.wake_by(self._end_ns[bisect_left(self._end_ns, self.now)] if self._end_ns else self.now)

    def _report(self) -> bool:
        if not self.scheduler.roster.ended:
            return False
        self.tell_ended(self.scheduler.take_ended())
        return True


class ClientActor(Actor):
    def __init__(self, replica: ReplicaActor, client: Client, progress: Callable[[int], None]) -> None:
        super().__init__(replica.env, CLIENT_TURN)
        self.client = client
        self._replica, self._progress = replica, progress
        replica.tell_ended = self._hear

    def run(self) -> Process:
        while True:
            yield self.sleep_until(self.client.next_ns)
            self.client.send_due(self._replica, self.now)

    def _hear(self, ended: list[Sequence]) -> None:
        before = self.client.next_ns
        self.client.hear(ended, self.now)
        self._progress(len(ended))
        if self.client.next_ns < before:
            self._replica.scheduler.expect_arrivals(True)
            self.wake_by(self.client.next_ns)


def simulate(
    workload: Workload,
    policy: Policy,
    limits: Limits,
    timing: Timing,
    *,
    acceptance: Acceptance | None = None,
    progress: Callable[[int], None] = lambda ended: None,
    shortcuts: bool = True,
) -> Record:
    """Runs a workload to its end. Without `shortcuts` it visits every request in every step."""
    scheduler = Scheduler(policy, limits, timing, lockstep=shortcuts)
    replica = ReplicaActor(simpy.Environment(), scheduler, timing, acceptance or Acceptance())
    client = Client(workload, lambda job: to_ns(timing.frontend_s(job.prompt_tokens)))
    return play(replica, client, progress)


def play(replica: ReplicaActor, client: Client, progress: Callable[[int], None]) -> Record:
    replica.env.process(replica.run())
    replica.env.process(ClientActor(replica, client, progress).run())
    try:
        replica.env.run()
    except Exception as error:
        raise error.__cause__ or error  # noqa: B904 - SimPy raises a copy of a process's error, caused by the real one
    if not client.done:
        raise HeadwayError("the simulation ran out of events with requests left unanswered")
    return replica.scheduler.record
