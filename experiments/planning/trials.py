"""One candidate fleet, simulated and held to the SLOs."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from experiments.backends.simulator import SimulatorBackend
from experiments.backends.summary import Advance
from experiments.config import Setup
from experiments.config.compose import hardware_section
from experiments.planning.slo import broken_limits
from research.results.tables import Table
from research.workloads.client import Workload
from research.workloads.job import Job
from simulator.cost.hardware import DoesNotFit

SAMPLE_WINDOWS = 5
MIN_SAMPLE_GAIN = 1.5  # a workload under this many times the sample's size is used whole

Pool = Literal["prefill_replicas", "replicas"]  # the field of a `Layout` that holds its size


@dataclass(frozen=True)
class Layout:
    """Everything that a plan chooses."""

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
    def pools(self) -> list[Pool]:
        return ["prefill_replicas", "replicas"] if self.prefill_replicas else ["replicas"]

    def size(self, pool: Pool) -> int:
        return self.replicas if pool == "replicas" else self.prefill_replicas

    def resized(self, change: int, *pools: Pool) -> "Layout":
        """Returns it with `change` more replicas in each of these pools, by default in all."""
        sizes: dict[str, Any] = {pool: self.size(pool) + change for pool in pools or self.pools}
        return replace(self, **sizes)

    def sections(self) -> dict[str, dict[str, int]]:
        """Returns the config keys that describe it, but for the GPU."""
        return {
            "hardware": {"tensor_parallel": self.tensor_parallel},
            "cluster": {"replicas": self.replicas, "prefill_replicas": self.prefill_replicas},
            "policy": {"token_budget": self.token_budget, "max_batch_size": self.max_batch_size},
        }


@dataclass(frozen=True)
class Trial:
    layout: Layout
    broken: list[str]  # the limits that it misses, or why the model does not fit
    summary: dict[str, Any]  # empty if the model does not fit
    busiest_attainment: float = 0.0


class Trials:
    """Tries layouts on one workload, and simulates each only once."""

    def __init__(self, setup: Setup, workload: Workload, window_s: float, advance: Advance) -> None:
        self.done: dict[Layout, Trial] = {}
        self._setup = setup
        self._workload = workload
        self._window_s = window_s
        self._advance = advance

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
            return Trial(layout, broken=[str(error)], summary={})
        run = backend.run(self._workload)
        return Trial(
            layout,
            broken=broken_limits(run, setup.settings.slo),
            summary=run.summary | {"replicas": {}},  # the largest part, and not needed
            busiest_attainment=_busiest_attainment(run.results.requests, self._window_s),
        )


def setup_of(setup: Setup, layout: Layout) -> Setup:
    """The GPU that `hardware=` names keeps its overrides, such as a profile of one's own."""
    sections: dict[str, dict[str, Any]] = layout.sections()
    if layout.gpu != setup.settings.hardware.name:
        sections["hardware"] = hardware_section(layout.gpu) | sections["hardware"]
    return setup.with_keys(**sections)


def sample_of(workload: Workload, requests: int) -> Workload:
    """Returns about so many requests: evenly spaced windows, joined end to end.

    Each window keeps its pace and its whole conversations. A small workload is returned itself.
    """
    jobs = workload.jobs
    if len(jobs) < MIN_SAMPLE_GAIN * requests:
        return workload
    openers = sorted((job for job in jobs if job.follows is None), key=lambda job: job.arrival_ns)
    window_length = max(2, len(openers) * requests // len(jobs) // SAMPLE_WINDOWS)
    kept: dict[str, Job] = {}
    end_ns = 0
    for stretch in np.array_split(np.arange(len(openers)), min(SAMPLE_WINDOWS, len(openers))):
        margin = max(len(stretch) - window_length, 0) // 2
        window = [openers[index] for index in stretch[margin : margin + window_length]]
        shift_ns = end_ns - window[0].arrival_ns
        for job in window:
            end_ns = job.arrival_ns + shift_ns
            kept[job.id] = job.replace(arrival_ns=end_ns)
    for job in jobs:
        if job.follows in kept:
            kept[job.id] = job
    return Workload(list(kept.values()), workload.concurrency)


def _busiest_attainment(requests: Table, window_s: float) -> float:
    """Returns the SLO attainment of the window in which the most tokens arrive."""
    order = np.argsort(requests["arrival_s"], kind="stable")
    arrival_s = requests["arrival_s"][order]
    tokens = (requests["prompt_tokens"] + requests["output_tokens"])[order]
    tokens_before = np.concatenate([[0], np.cumsum(tokens)])
    # One window starts at each arrival.
    starts = np.arange(len(order))
    ends = np.searchsorted(arrival_s, arrival_s + window_s, "right")
    busiest = int(np.argmax(tokens_before[ends] - tokens_before[starts]))
    return float(requests["met_slo"][order[busiest : ends[busiest]]].mean())
