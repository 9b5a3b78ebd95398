"""What every backend gives back."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from experiments.config import Setup
from research.core.limits import Limits
from research.results.metrics import Peak, summarize
from research.results.tables import Results
from research.workloads.client import Workload
from simulator.cost.profile import Profile

Progress = Callable[[int], None]


@dataclass
class Run:
    results: Results
    summary: dict[str, Any]
    outputs: list[dict[str, Any]] | None = None
    profile: Profile | None = None  # one that gave an engine's policy its estimates


def summarized(
    setup: Setup,
    workload: Workload,
    results: Results,
    limits: Limits | None,
    peak: Peak | None,
    about: dict[str, Any],
) -> Run:
    summary = summarize(results, setup.shape, peak, open_loop=not workload.concurrency)
    described = {
        "labels": setup.labels,
        "overrides": setup.invocation.overrides,
        "workload": workload.description,
        "kv_blocks": limits and limits.blocks,
        "swap_blocks": limits and limits.swap_blocks,
        "model_shape": asdict(setup.shape),
        "peak": peak and asdict(peak),
        "notices": setup.notices,
    }
    return Run(results, summary | {"run": described | about, "config": setup.config})
