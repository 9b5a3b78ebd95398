"""The client and the replicas as SimPy processes."""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Generator
from itertools import accumulate
from time import perf_counter_ns
from typing import Any

import simpy

from research.clock import NEVER, to_ns
from research.cluster.cluster import Cluster, Fleet
from research.core import Limits, Outcome, Record, Step, Transfer
from research.costs import Costs
from research.errors import HeadwayError, Stranded
from research.policy import Policy
from research.workloads.client import Client, Workload
from research.workloads.job import Job
from simulator.cost.step import Timing
from simulator.link import Links
from simulator.speculation import Acceptance
from simulator.virtual_time import Actor, VirtualClock

Process = Generator[simpy.Event, Any, None]

# At one instant, messages come first, then each replica commits its step, and then each plans.
# So a plan sees everything that has arrived or ended by then.
MESSAGE_TURN = 0
# Repeats are timed ahead, and dropped if a message or a policy cuts them short. Timing decodes
# costs next to nothing, and timing chunks does not.
MAX_REPEATS = 512
MAX_CHUNK_REPEATS = 64
MAX_WATCHED_CHUNK_REPEATS = 8


class ReplicaActor(Actor):
    """Drives one scheduler. Its steps take the time that the cost model gives them."""

    def __init__(self, simulation: Simulation, index: int) -> None:
        super().__init__(simulation.clock)
        self.simulation = simulation
        self._index = index
        self.scheduler = simulation.cluster.schedulers[index]
        self.scheduler.record.keeps_sequences = False  # a million would take a gigabyte
        self.commit_turn = MESSAGE_TURN + 1 + index
        self.plan_turn = self.commit_turn + len(simulation.cluster.schedulers)
        self.in_flight: deque[Step] = deque()
        self._timing = simulation.timing
        if self.scheduler.max_in_flight > 1:
            self._timing = simulation.timing_ahead
        self._end_ns: list[int] = []  # of the running step and its repeats; empty between steps
        self._charged_ns = 0  # of the time in the policy's hooks

    def run(self) -> Process:
        clock = self.clock
        while True:
            if not clock.skip_to(clock.now, self.plan_turn):
                yield self.sleep_until(clock.now, self.plan_turn)
            wake_ns = self._fill_pipeline()
            if not self.in_flight:
                yield self.sleep_until(wake_ns, self.plan_turn)
                continue

            step = self.in_flight.popleft()
            self._end_ns = self._end_times_ns(step)
            if step.watched and len(self._end_ns) > 1:
                yield from self._repeat_on_time()
            if not clock.skip_to(self._end_ns[-1], self.commit_turn):
                yield self.sleep_until(self._end_ns[-1], self.commit_turn)
            self._commit(step)

    def wake(self, at_ns: int) -> None:
        """An idle replica plans then. A busy one stops repeating with the step it is then in."""
        at_ns = max(at_ns, self.clock.now)
        if not self._end_ns:
            self.wake_by(at_ns)
        elif at_ns < self._end_ns[-1]:
            del self._end_ns[self._repeats_before(at_ns) + 1 :]
            self.wake_by(self._end_ns[-1])

    def catch_up(self) -> None:
        """Tells the scheduler of the repeats that have ended by now."""
        end_ns = self._end_ns
        if len(end_ns) < 2 or self.clock.now < end_ns[0]:
            return
        done = min(self._repeats_before(self.clock.now), len(end_ns) - 1)
        if done:
            self.scheduler.repeat(end_ns[:done])
            del end_ns[:done]

    def _fill_pipeline(self) -> int:
        """Plans as many steps as may be in flight. Returns when to wake, if there are none."""
        scheduler = self.scheduler
        while len(self.in_flight) < scheduler.max_in_flight:
            try:
                outcome = scheduler.schedule(self.clock.now)
            except Stranded as error:
                self.simulation.give_up(self._index, error)
                break
            if outcome.ended or outcome.transfers:
                self.simulation.dispatch(outcome)
            if outcome.step is None:
                return outcome.wake_ns
            self.in_flight.append(outcome.step)
        return NEVER

    def _repeat_on_time(self) -> Process:
        """Tells the scheduler of each repeat before anything later happens, up to the last."""
        clock = self.clock
        end_ns = self._end_ns
        while len(end_ns) > 1:
            if not clock.skip_to(end_ns[0], self.commit_turn):
                yield self.sleep_until(end_ns[0], self.commit_turn)
            quiet_until_ns = clock.quiet_until_ns(self.plan_turn)
            undisturbed = bisect_left(end_ns, quiet_until_ns, hi=len(end_ns) - 1)
            done = self.scheduler.repeat(end_ns[:undisturbed])
            del end_ns[:done]
            if not done or done < undisturbed:
                del end_ns[1:]  # the step that is ending needs a real commit, and then a plan

    def _commit(self, step: Step) -> None:
        scheduler = self.scheduler
        now = self._end_ns.pop()
        if self._end_ns:
            scheduler.repeat(self._end_ns)
            self._end_ns = []
        samples = {}
        if scheduler.limits.draft_tokens:
            samples = self.simulation.acceptance.draw(step)
        outcome = scheduler.commit(now, samples)
        if outcome.ended or outcome.handed_off:
            self.simulation.dispatch(outcome)

    def _repeats_before(self, time_ns: int) -> int:
        """One that ends at that very instant counts if the turn to plan the next has gone by."""
        if self.clock.has_passed(time_ns, self.plan_turn):
            time_ns += 1
        return bisect_left(self._end_ns, time_ns)

    def _end_times_ns(self, step: Step) -> list[int]:
        """When a step that starts now will end, and then each of its repeats."""
        scheduler = self.scheduler
        start_ns = self.clock.now
        repeats = scheduler.max_repeats()
        if self.simulation.charge_hooks:
            start_ns += scheduler.hooks_ns - self._charged_ns
            self._charged_ns = scheduler.hooks_ns
            if step.watched:
                repeats = 0  # each step's time depends on the hooks before it
        if not repeats:
            return [start_ns + self._duration_ns(step)]

        most = MAX_REPEATS
        if step.shape.chunks:
            most = MAX_WATCHED_CHUNK_REPEATS if step.watched else MAX_CHUNK_REPEATS
        durations_ns = self._timing.repeats_ns(step.shape, min(repeats, most) + 1)
        end_ns = list(accumulate(durations_ns, initial=start_ns))
        del end_ns[0]
        timer_ns = scheduler.next_timer_ns()
        if timer_ns < end_ns[-1]:
            del end_ns[bisect_left(end_ns, timer_ns) + 1 :]
        return end_ns

    def _duration_ns(self, step: Step) -> int:
        timing = self._timing
        limits = self.scheduler.limits
        shape = step.shape
        seconds = 0.0
        if step.copies:
            blocks = sum(copy.size_blocks for copy in step.copies)
            seconds += timing.swap_s(blocks * limits.block_size)
        if limits.draft_tokens:
            drafts = max((grant.drafts for grant in step.grants.values()), default=0)
            if drafts:
                seconds += timing.drafting_s(shape, drafts)
        if shape.chunks:
            return to_ns(seconds + timing.step_s(shape))
        if shape.decodes:
            # Timed as a repeat would be, so that the shortcut changes no rounding.
            (decodes_ns,) = timing.repeats_ns(shape, 1)
            return to_ns(seconds) + decodes_ns
        return to_ns(seconds)


class Simulation(Actor):
    """The client's actor. It is also the cluster's `Driver`."""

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
        frontend_s: Callable[[int], float] | None = None,
        progress: Callable[[int], None] = lambda ended: None,
        charge_hooks: bool = False,
        shortcut: bool = True,
    ) -> None:
        """Policies get their estimates from `costs`, or else from `timing`.

        `frontend_s` gives the front end's time for a prompt's length, in place of `timing`'s.

        With `charge_hooks`, a step also takes the real time spent in hooks since the one before.

        Without `shortcut`, each step is planned and visits every running request.
        """
        replicas = len(fleet.policies)
        super().__init__(VirtualClock(turns=1 + 2 * replicas))
        self.timing = timing
        self.charge_hooks = charge_hooks
        self.timing_ahead = timing.planning_ahead()
        self.acceptance = acceptance or Acceptance()
        if costs is None:
            plans_ahead = fleet.policies[-1].plan_ahead and not limits.draft_tokens
            costs = self.timing_ahead if plans_ahead else timing
        self.cluster = Cluster(
            fleet, limits, costs, self, stopwatch=perf_counter_ns, shortcut=shortcut
        )
        self.replicas = [ReplicaActor(self, index) for index in range(replicas)]
        self._client = client
        self._links = links or Links()
        self._frontend_s = frontend_s or timing.frontend_s
        self._progress = progress
        self._stranded: Stranded | None = None

    def play(self) -> Record:
        """Runs until every request has been answered."""
        env = self.clock.env
        env.process(self.run())
        for replica in self.replicas:
            env.process(replica.run())
        try:
            env.run()
        except Exception as error:
            # SimPy raises a copy of a process's error, caused by the real one.
            raise error.__cause__ or error  # noqa: B904
        if not self._client.done:
            raise HeadwayError("the simulation ran out of events with requests left unanswered")
        record = self.cluster.record()
        if self._stranded:
            self._stranded.record = record
            raise self._stranded
        return record

    def run(self) -> Process:
        while True:
            yield self.sleep_until(self._client.next_ns(), MESSAGE_TURN)
            self._client.send_due(self.cluster, self.clock.now)
            self._answer_client()

    def dispatch(self, outcome: Outcome) -> None:
        """Passes on what a replica's scheduler returned."""
        self.cluster.dispatch(outcome, self.clock.now)
        self._answer_client()

    def give_up(self, replica: int, error: Stranded) -> None:
        """Fails a replica's requests and plays on, so that the timeline can show the cause."""
        self._stranded = self._stranded or error
        self.cluster.fail(replica, "the policy left it stranded", self.clock.now)
        self._answer_client()

    def _answer_client(self) -> None:
        ended = self.cluster.take_ended()
        if not ended:
            return
        next_ns_before = self._client.next_ns()
        for sequence in ended:
            self._client.hear(sequence.job, self.clock.now)
        self._progress(len(ended))
        if self._client.next_ns() < next_ns_before:
            self.cluster.expect_arrivals(True)
            self.wake_by(self._client.next_ns())

    # As the cluster's driver

    def frontend_ns(self, job: Job) -> int:
        return to_ns(self._frontend_s(job.prompt_tokens))

    def wake(self, replica: int, at_ns: int = 0) -> None:
        self.replicas[replica].wake(at_ns)

    def move(self, transfer: Transfer) -> None:
        landing = self.clock.alarm(self._links.book(transfer, self.clock.now), MESSAGE_TURN)
        landing.callbacks.append(lambda event: self.cluster.land(transfer, self.clock.now))

    def catch_up(self, replica: int) -> None:
        self.replicas[replica].catch_up()

    def abandon(self, error: Exception) -> None:
        raise error


def simulate(
    workload: Workload, policy: Policy | Fleet, limits: Limits, timing: Timing, **options: Any
) -> Record:
    """Runs a workload to its end. The options are those of `Simulation`."""
    return Simulation(Client(workload), Fleet.of(policy), limits, timing, **options).play()
