"""Runs the simulator on another run's recorded times, to see whether it makes the same decisions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from research.clock import to_ns
from research.cluster.cluster import Fleet
from research.core.limits import Limits
from research.costs import Costs
from research.policy import Policy
from research.results.record import Record
from research.results.tables import Table
from research.workloads.client import Client, Workload
from research.workloads.job import Job
from simulator.actors import Process, ReplicaActor, Simulation
from simulator.cost.step import ConstantCost


@dataclass(frozen=True)
class Recording:
    """When things happened, and nothing about what was decided."""

    jobs: list[
        Job
    ]  # in order of arrival, with the arrivals, cancellations and outputs that they really had
    received_ns: Sequence[int]
    step_start_ns: Sequence[int]
    step_end_ns: Sequence[int]
    closed_loop: bool

    @classmethod
    def of(
        cls,
        jobs: list[Job],
        requests: Table,
        steps: Table,
        outputs: list[list[int]],
        *,
        closed_loop: bool,
    ) -> "Recording":
        """From a run's tables. `jobs` and `outputs` are in the order of `requests`."""
        actual = []
        for row in np.argsort(requests["received_s"], kind="stable"):
            job, arrival_ns = jobs[row], to_ns(requests["arrival_s"][row])
            cancelled_s, finished = (
                requests["cancelled_s"][row],
                requests["status"][row] == "finished",
            )
            changes = {
                "arrival_ns": arrival_ns,
                "output_tokens": len(outputs[row])
                if finished
                else job.output_tokens,  # it may have met an EOS
                "cancel_after_ns": None
                if np.isnan(cancelled_s)
                else to_ns(cancelled_s) - arrival_ns,
                "token_ids": job.token_ids
                and (*job.token_ids, *outputs[row]),  # the prefix cache holds outputs too
            }
            actual.append(job.replace(follows=None, **changes))
        received, starts, ends = (
            list(map(to_ns, times))
            for times in (np.sort(requests["received_s"]), steps["start_s"], steps["end_s"])
        )
        return cls(actual, received, starts, ends, closed_loop)


class _Replayer(ReplicaActor):
    """Steps start and end when they did. Should the decisions differ, it carries on as an ordinary replica."""

    def __init__(self, simulation: Simulation, recording: Recording) -> None:
        super().__init__(simulation, 0)
        self._recording = recording
        self._replaying = True

    def run(self) -> Process:
        scheduler, recording = self.scheduler, self._recording
        for start_ns, end_ns in zip(recording.step_start_ns, recording.step_end_ns, strict=True):
            yield self.sleep_until(start_ns, self.plan_turn)
            if recording.closed_loop:
                self.simulation.cluster.expect_arrivals(False)
            if (step := scheduler.schedule(start_ns)) is None:
                break
            yield self.sleep_until(end_ns, self.commit_turn)
            scheduler.commit(step, end_ns)
            self.simulation.report(0)
        self._replaying = False
        yield from super().run()

    def wake(self, at_ns: int) -> None:
        if not self._replaying:
            super().wake(at_ns)


def replay(recording: Recording, policy: Policy, limits: Limits, costs: Costs) -> Record:
    """`costs` are the estimates that the recorded run's policy was given."""
    delay_ns = {
        job.id: at - job.arrival_ns
        for job, at in zip(recording.jobs, recording.received_ns, strict=True)
    }
    client = Client(Workload(recording.jobs), lambda job: delay_ns[job.id])
    simulation = Simulation(client, Fleet([policy]), limits, ConstantCost(seconds=1.0), costs=costs)
    simulation.replicas = [_Replayer(simulation, recording)]
    return simulation.play()
