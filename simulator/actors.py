"""The client and the replicas as SimPy processes. The clock counts integer nanoseconds."""

from bisect import bisect_left
from collections.abc import Callable, Generator
from itertools import accumulate
from typing import Any

import simpy
from simpy.events import EventPriority

from research.clock import NEVER, NS_PER_S, to_ns
from research.cluster.cluster import Cluster, Fleet
from research.core.handoff import Transfer
from research.core.limits import Limits
from research.core.step import Step
from research.costs import Costs
from research.errors import HeadwayError
from research.policy import Policy
from research.results.record import Record
from research.workloads.client import Client, Workload
from research.workloads.job import Job
from simulator.cost.step import Timing
from simulator.link import Links
from simulator.speculation import Acceptance

Process = Generator[simpy.Event, Any, None]

# At one instant, messages come first, then each replica ends its step, and then each plans its next.
# So a step sees everything that arrived at or before its start.
MESSAGE_TURN = 1
# Repeats are timed ahead and dropped when a message cuts the run short, so do not time too many.
MAX_REPEATS = 64


def alarm(env: simpy.Environment, time_ns: int, turn: int) -> simpy.Event:
    """A `Timeout` with a turn: SimPy's own always has normal priority. Its value is the time."""
    event = simpy.Event(env)
    if time_ns != NEVER:
        event._ok, event._value = True, time_ns
        env.schedule(event, EventPriority(turn), time_ns - env._now)
    return event


class Actor:
    """A process that sleeps until an alarm, which a message can bring forward."""

    def __init__(self, env: simpy.Environment) -> None:
        self.env = env
        self._alarm, self._alarm_ns, self._turn = simpy.Event(env), NEVER, MESSAGE_TURN

    @property
    def now(self) -> int:
        return self.env._now  # type: ignore[return-value]

    def sleep_until(self, time_ns: int, turn: int = MESSAGE_TURN) -> simpy.Event:
        self._alarm, self._alarm_ns, self._turn = alarm(self.env, time_ns, turn), time_ns, turn
        return self._alarm

    def wake_by(self, time_ns: int) -> None:
        if time_ns < self._alarm_ns and self._alarm.callbacks:
            sleepers, self._alarm.callbacks = self._alarm.callbacks, []
            self.sleep_until(time_ns, self._turn).callbacks = sleepers


class ReplicaActor(Actor):
    def __init__(self, simulation: "Simulation", index: int) -> None:
        super().__init__(simulation.env)
        self.simulation, self.index = simulation, index
        self.scheduler = simulation.cluster.schedulers[index]
        self.scheduler.record.keeps_sequences = False  # a million would take a gigabyte
        self.commit_turn = MESSAGE_TURN + 1 + index
        self.plan_turn = self.commit_turn + len(simulation.cluster.schedulers)
        self._timing = simulation.timing
        self._end_ns: list[int] = []  # of the step in flight and its repeats; empty while idle

    def run(self) -> Process:
        scheduler, roster, simulation, env = (
            self.scheduler,
            self.scheduler.roster,
            self.simulation,
            self.env,
        )
        acceptance = simulation.acceptance if roster.limits.draft_tokens else None
        hands_over = simulation.cluster.disaggregated
        now = yield self.sleep_until(self.now, self.plan_turn)
        while True:
            step = scheduler.schedule(now)
            if step is None:
                wake_ns = now if roster.ended else scheduler.wake_ns(now)
                simulation.report(self.index, planned=True)
                now = yield self.sleep_until(wake_ns, self.plan_turn)
                continue
            if roster.ended or hands_over:
                simulation.report(self.index, planned=True)
            end_ns = self._time_repeats(step) if step.max_repeats else [now + self._time(step)]
            if (
                env.peek() > end_ns[-1]
            ):  # nothing happens before then, so there is no need to go through an event
                env._now = now = end_ns.pop()
                if end_ns:
                    scheduler.repeat(end_ns)
            else:
                self._end_ns = end_ns
                now = yield self.sleep_until(end_ns[-1], self.commit_turn)
                self.catch_up(now)
                self._end_ns = []
            scheduler.commit(step, now, acceptance.draw(step) if acceptance else None)
            if roster.ended or hands_over:
                simulation.report(self.index)
            if env.peek() == now:
                yield self.sleep_until(now, self.plan_turn)

    def wake(self, at_ns: int) -> None:
        """An idle replica starts then, and a busy one stops repeating when the step that it is then in ends."""
        at_ns, end_ns = max(at_ns, self.now), self._end_ns
        if not end_ns:
            self.wake_by(at_ns)
        elif at_ns < end_ns[-1]:
            self.wake_by(end_ns[self._repeats_before(at_ns)])

    def catch_up(self, now: int) -> None:
        if done := self._repeats_before(now):
            self.scheduler.repeat(self._end_ns[:done])
            del self._end_ns[:done]

    def _repeats_before(self, time_ns: int) -> int:
        """One that ends at that very instant counts if this replica's turn to plan the next has gone by."""
        return bisect_left(
            self._end_ns, time_ns + ((time_ns, self.index) < self.simulation.last_planned)
        )

    def _time(self, step: Step) -> int:
        timing, shape, limits, seconds = self._timing, step.shape, self.scheduler.roster.limits, 0.0
        if step.copies:
            seconds += timing.swap_s(
                sum(len(copy.host_blocks) for copy in step.copies) * limits.block_size
            )
        if limits.draft_tokens and (
            drafts := max((grant.drafts for grant in step.grants.values()), default=0)
        ):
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


class Simulation(Actor):
    """The client's actor, which also carries the cluster's messages."""

    def __init__(
        self,
        client: Client,
        fleet: Fleet,
        limits: Limits,
        timing: Timing,
        *,
        costs: Costs | None = None,
        acceptance: Acceptance | None = None,
        links: Links | None = None,
        progress: Callable[[int], None] = lambda ended: None,
        shortcuts: bool = True,
    ) -> None:
        """Policies get estimates from `costs`, or else `timing`. Without `shortcuts` each step visits everyone."""
        super().__init__(simpy.Environment())
        self.timing, self.acceptance = timing, acceptance or Acceptance()
        self._client, self._links, self._progress = client, links or Links(), progress
        self.last_planned = (
            -1,
            0,
        )  # the latest time and replica whose planning may have caused a message
        self.cluster = Cluster(fleet, limits, costs or timing, self, lockstep=shortcuts)
        self.replicas = [ReplicaActor(self, index) for index in range(len(fleet.policies))]

    def play(self) -> Record:
        for replica in self.replicas:
            self.env.process(replica.run())
        self.env.process(self.run())
        try:
            self.env.run()
        except Exception as error:
            raise error.__cause__ or error  # noqa: B904 - SimPy raises a copy of a process's error, caused by the real one
        if not self._client.done:
            raise HeadwayError("the simulation ran out of events with requests left unanswered")
        return self.cluster.record()

    def run(self) -> Process:
        while True:
            now = yield self.sleep_until(self._client.next_ns)
            self._client.send_due(self.cluster, now)
            if self.cluster.ended:
                self._hear()

    def report(self, replica: int, *, planned: bool = False) -> None:
        if planned:
            self.last_planned = max(self.last_planned, (self.now, replica))
        self.cluster.collect(replica, self.now)
        if self.cluster.ended:
            self._hear()

    def frontend_ns(self, job: Job) -> int:
        return to_ns(self.timing.frontend_s(job.prompt_tokens))

    def wake(self, replica: int, at_ns: int = 0) -> None:
        self.replicas[replica].wake(at_ns)

    def catch_up(self, replica: int) -> None:
        self.replicas[replica].catch_up(self.now)

    def abandon(self, error: Exception) -> None:
        raise error

    def move(self, transfer: Transfer) -> None:
        landing = alarm(self.env, self._links.book(transfer, self.now), MESSAGE_TURN)
        landing.callbacks.append(lambda event: self.cluster.land(transfer, self.now))

    def _hear(self) -> None:
        ended, before = self.cluster.take_ended(), self._client.next_ns
        self._client.hear(ended, self.now)
        self._progress(len(ended))
        if self._client.next_ns < before:
            self.cluster.expect_arrivals(True)
            self.wake_by(self._client.next_ns)


def simulate(
    workload: Workload, policy: Policy | Fleet, limits: Limits, timing: Timing, **options: Any
) -> Record:
    """Runs a workload to its end. The options are `Simulation`'s."""
    return Simulation(Client(workload), Fleet.of(policy), limits, timing, **options).play()
