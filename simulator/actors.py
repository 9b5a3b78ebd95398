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
MAX_REPEATS = 64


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
        """Yielding it gives the time of waking."""
        self._alarm = alarm = simpy.Event(self.env)
        self._alarm_ns = time_ns
        if time_ns != NEVER:
            # A `Timeout` with a turn: SimPy's own always has normal priority.
            alarm._ok, alarm._value = True, time_ns
            self.env.schedule(alarm, self._turn, time_ns - self.env.now)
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
        scheduler, roster = self.scheduler, self.scheduler.roster
        now = yield self.sleep_until(self.now)
        while True:
            step = scheduler.schedule(now)
            if step is None:
                wake_ns = scheduler.wake_ns(now)
                now = yield self.sleep_until(now if self._report() else wake_ns)
                continue
            if roster.ended:
                self._report()
            self._end_ns = end_ns = self._time_repeats(step) if step.max_repeats else [now + self._time(step)]
            now = yield self.sleep_until(end_ns[-1])
            self._end_ns = []
            if now > end_ns[0]:
                scheduler.repeat(step, end_ns[: bisect_left(end_ns, now)])
            scheduler.commit(step, now, self._acceptance.draw(step) if roster.limits.draft_tokens else None)
            if roster.ended and self._report() and self.env.peek() == now:
                yield self.sleep_until(now)  # a closed-loop client is sending again this instant

    def _time(self, step: Step) -> int:
        timing, shape, limits, seconds = self._timing, step.shape, self.scheduler.roster.limits, 0.0
        if step.copies:
            seconds += timing.swap_s(sum(len(copy.host_blocks) for copy in step.copies) * limits.block_size)
        if limits.draft_tokens and (drafts := max((grant.drafts for grant in step.grants.values()), default=0)):
            seconds += timing.drafting_s(shape, drafts)
        if shape.chunks:
            return round((seconds + timing.step_s(shape)) * NS_PER_S)
        return round(seconds * NS_PER_S) + (timing.repeats_ns(shape, 1)[0] if shape.decodes else 0)

    def _time_repeats(self, step: Step) -> list[int]:
        """When the step and each of its repeats will end."""
        durations = self._timing.repeats_ns(step.shape, 1 + min(step.max_repeats, MAX_REPEATS))
        durations[0] += step.start_ns
        end_ns = list(accumulate(durations))
        if (timer_ns := self.scheduler.next_timer_ns()) < end_ns[-1]:
            del end_ns[bisect_left(end_ns, timer_ns) + 1 :]
        return end_ns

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
            now = yield self.sleep_until(self.client.next_ns)
            self.client.send_due(self._replica, now)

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
