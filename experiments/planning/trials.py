"""One candidate set-up, simulated and held to the SLOs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from experiments.backends.simulator import SimulatorBackend
from experiments.capacity import broken_limits
from experiments.config import Setup, compose_setup
from research.results.tables import Table
from research.workloads.client import Workload
from research.workloads.job import Job
from simulator.cost.hardware import DoesNotFit

SAMPLE_WINDOWS = 5


@dataclass(frozen=True)
class Layout:
    gpu: str
    tensor_parallel: int
    replicas: int
    prefill_replicas: int
    token_budget: int
    max_batch_size: int

    @property
    def gpus(self) -> int:
        return self.tensor_parallel * (self.replicas + self.prefill_replicas)

    @property
    def pools(self) -> list[str]:
        return ["prefill_replicas"] * bool(self.prefill_replicas) + ["replicas"]

    def resized(self, change: int, *pools: str) -> "Layout":
        return replace(self, **{pool: getattr(self, pool) + change for pool in pools or self.pools})

    def sections(self) -> dict[str, dict[str, int]]:
        return {
            "hardware": {"tensor_parallel": self.tensor_parallel},
            "cluster": {"replicas": self.replicas, "prefill_replicas": self.prefill_replicas},
            "policy": {"token_budget": self.token_budget, "max_batch_size": self.max_batch_size},
        }


@dataclass(frozen=True)
class Trial:
    layout: Layout
    broken: list[str]  # the limits that it misses
    summary: dict[str, Any]  # empty if the model does not fit
    busiest_attainment: float = 0.0


class Trials:
    """Of one workload. Each layout is simulated once."""

    def __init__(
        self, setup: Setup, workload: Workload, window_s: float, advance: Callable[[int], None]
    ) -> None:
        self.done: dict[Layout, Trial] = {}
        self._setup, self._workload, self._window_s, self._advance = (
            setup,
            workload,
            window_s,
            advance,
        )

    def of(self, layout: Layout) -> Trial:
        if layout not in self.done:
            self.done[layout] = self._simulate(layout)
            self._advance(1)
        return self.done[layout]

    def passes(self, layout: Layout) -> bool:
        return not self.of(layout).broken

    def _simulate(self, layout: Layout) -> Trial:
        setup = setup_of(self._setup, layout)
        try:
            backend = SimulatorBackend(setup)
        except DoesNotFit as error:
            return Trial(layout, [str(error)], {})
        run = backend.run(self._workload)
        busiest = _busiest_attainment(run.results.requests, self._window_s)
        return Trial(
            layout,
            broken_limits(run, self._workload, setup.slo),
            run.summary | {"replicas": {}},
            busiest,
        )


def setup_of(setup: Setup, layout: Layout) -> Setup:
    """The GPU that `hardware=` names keeps its overrides, such as a profile of one's own."""
    sections: dict[str, dict[str, Any]] = layout.sections()
    if layout.gpu != setup.config["hardware"]["name"]:
        sections["hardware"] = _preset(layout.gpu) | sections["hardware"]
    return setup.changed(**sections)


def sample_of(workload: Workload, requests: int) -> Workload:
    """Evenly spaced windows, joined end to end. Each keeps its pace and its conversations."""
    jobs = workload.jobs
    if len(jobs) < 1.5 * requests:
        return workload
    openers = sorted((job for job in jobs if job.follows is None), key=lambda job: job.arrival_ns)
    length = max(2, len(openers) * requests // len(jobs) // SAMPLE_WINDOWS)
    kept, clock_ns = dict[str, Job](), 0
    for part in np.array_split(np.arange(len(openers)), min(SAMPLE_WINDOWS, len(openers))):
        window = [openers[index] for index in part[max(len(part) - length, 0) // 2 :][:length]]
        kept |= {
            job.id: job.replace(arrival_ns=job.arrival_ns - window[0].arrival_ns + clock_ns)
            for job in window
        }
        clock_ns = kept[window[-1].id].arrival_ns
    for job in jobs:
        if job.follows in kept:
            kept[job.id] = job
    return Workload(list(kept.values()), workload.concurrency)


@cache
def _preset(gpu: str) -> dict[str, Any]:
    return dict(compose_setup([f"hardware={gpu}"]).config["hardware"])


def _busiest_attainment(requests: Table, window_s: float) -> float:
    """Among the requests of the window in which the most tokens arrive."""
    order = np.argsort(requests["arrival_s"], kind="stable")
    arrival_s = requests["arrival_s"][order]
    so_far = np.concatenate(
        [[0], np.cumsum((requests["prompt_tokens"] + requests["output_tokens"])[order])]
    )
    ends = np.searchsorted(arrival_s, arrival_s + window_s, "right")
    first = int(np.argmax(so_far[ends] - so_far[:-1]))
    return float(requests["met_slo"][order[first : ends[first]]].mean())
