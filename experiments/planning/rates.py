"""Finds the highest request rate at which a backend meets the SLOs."""

from dataclasses import dataclass, field

from experiments.backends import Backend
from experiments.backends.summary import Advance
from experiments.config import Setup
from experiments.folder import Run
from experiments.planning.slo import broken_limits

PRECISION = 0.02
MAX_DOUBLINGS = 12  # from the starting rate, either way
MAX_REAL_HALVINGS = 2  # since a real backend waits out every gap between arrivals


@dataclass
class RateSearch:
    """What has been tried. The capacity lies between `passed` and `failed`."""

    probes: dict[float, list[str]] = field(default_factory=dict)  # rate: the limits that it broke
    passed: float | None = None  # the highest rate that passed
    failed: float | None = None  # the lowest that failed
    best: Run | None = None  # the run at `passed`


def search_rates(setup: Setup, backend: Backend, advance: Advance) -> RateSearch:
    """Doubles or halves the configured rate until one passes and one fails, then bisects."""
    settings = setup.settings
    rate = settings.traffic.rate or 1.0
    halvings = MAX_DOUBLINGS if settings.backend == "simulator" else MAX_REAL_HALVINGS
    lowest = rate / 2**halvings
    highest = rate * 2**MAX_DOUBLINGS

    search = RateSearch()
    while lowest <= rate <= highest:
        _probe(search, setup, backend, rate)
        advance(1)
        if search.failed is None:
            rate *= 2
        elif search.passed is None:
            rate /= 2
        elif search.failed > search.passed * (1 + PRECISION):
            rate = (search.passed * search.failed) ** 0.5
        else:
            break
    return search


def _probe(search: RateSearch, setup: Setup, backend: Backend, rate: float) -> None:
    workload = setup.workload(rate=rate)
    run = backend.run(workload)
    search.probes[rate] = broken_limits(run, setup.settings.slo)
    if search.probes[rate]:
        search.failed = rate
    else:
        search.passed = rate
        search.best = run
