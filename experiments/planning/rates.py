"""Finds the highest rate that a backend sustains within the SLOs."""

from dataclasses import dataclass, field

from experiments.backends import Backend
from experiments.config import Setup
from experiments.folder import Run
from experiments.planning import settling
from experiments.planning.slo import broken_limits
from experiments.reports import terminal
from research.workloads.settings import Trace

PRECISION = 1.02  # the lowest rate that fails, over the highest that passes
AGREEMENT = 1.05  # between the answers of two workloads
MAX_DOUBLINGS = 12  # from the configured rate, either way
MAX_REAL_HALVINGS = 2  # since a real backend waits out every gap between arrivals
NOT_STEADY = "a steady state"


@dataclass
class Bracket:
    """What one length of workload showed. Its capacity lies between `passed` and `failed`."""

    requests: int
    probes: dict[float, list[str]] = field(default_factory=dict)  # rate: the limits that it broke
    passed: float | None = None  # the highest rate that passed
    failed: float | None = None  # the lowest that failed
    best: Run | None = None  # the run at `passed`

    @property
    def binding(self) -> list[str]:
        """The limits that stand in the way of a higher rate."""
        return self.probes[self.failed] if self.failed else []

    def record(self, rate: float, broken: list[str], run: Run | None = None) -> None:
        """Makes the rate one end of the bracket."""
        self.probes[rate] = broken
        if broken:
            # A higher rate may have passed on one seed, before this one failed on another.
            probes = self.probes.items()
            self.probes = {each: limits for each, limits in probes if limits or each < rate}
            self.failed = rate
        else:
            self.passed = rate
            self.best = run


@dataclass(frozen=True)
class Capacity:
    bracket: Bracket  # of the longest workload
    by_length: dict[int, float | None]  # the answer at each length of workload
    settled: bool


class RateSearch:
    def __init__(self, setup: Setup, backend: Backend, unit: str) -> None:
        self._setup = setup
        self._backend = backend
        self._unit = unit
        settings = setup.settings
        self._is_trace = isinstance(settings.traffic, Trace)
        self._start = settings.traffic.rate or 1.0
        halvings = MAX_DOUBLINGS if settings.backend == "simulator" else MAX_REAL_HALVINGS
        self._lowest = self._start / 2**halvings
        self._highest = self._start * 2**MAX_DOUBLINGS

    def run(self, requests: int) -> Capacity:
        """Starts with a workload of so many requests, and lengthens it until the answer settles."""
        by_length: dict[int, float | None] = {}
        previous = None
        while True:
            bracket = Bracket(requests)
            self._narrow(bracket, previous)
            by_length[requests] = bracket.passed
            settled = self._has_settled(bracket, previous)
            longer = settling.longer(self._setup, requests)
            if settled or longer is None:
                return Capacity(bracket, by_length, settled)
            previous = bracket
            requests = longer

    def _has_settled(self, bracket: Bracket, previous: Bracket | None) -> bool:
        """`previous` is of the shorter workload. This may lower the answer, for a fresh seed."""
        found = bracket.passed
        if self._is_trace:
            if bracket.best is None:
                return True  # these very requests miss a limit at any rate
            span_s, stay_s = settling.span_and_stay_s(bracket.best.results)
            return settling.shows_enough(bracket.requests, span_s, stay_s)
        if not settling.is_long_enough(self._setup, bracket.requests):
            return False
        if found is None:
            return bracket.binding != [NOT_STEADY]
        if not (bracket.failed and bracket.best and bracket.best.summary["steady"]):
            return False
        if previous is None and settling.longer(self._setup, bracket.requests):
            return False
        if previous and not _agree(found, previous.passed):
            return False
        return self._confirm(bracket, found)

    def _confirm(self, bracket: Bracket, found: float) -> bool:
        """Lowers the answer until a fresh seed passes too, or leaves it if that is far below."""
        fresh = settling.with_fresh_seed(self._setup)
        failures: dict[float, list[str]] = {}
        rate = found
        while _agree(found, rate):
            _, broken = self._try(fresh, rate, bracket.requests)
            run = bracket.best
            if not broken and rate != found:
                run, broken = self._try(self._setup, rate, bracket.requests)
            if not broken:
                for failed, limits in failures.items():
                    bracket.record(failed, limits)
                bracket.record(rate, [], run)
                return True
            failures[rate] = broken
            rate /= PRECISION
        return False

    def _narrow(self, bracket: Bracket, previous: Bracket | None) -> None:
        """Strides away from a first rate until one passes and one fails, then bisects."""
        rate = self._start
        stride = 2.0
        if previous and previous.passed:
            rate = previous.passed
            stride = PRECISION
        elif previous and previous.failed:
            rate = previous.failed
        while self._lowest <= rate <= self._highest:
            run, broken = self._try(self._setup, rate, bracket.requests)
            bracket.record(rate, broken, run)
            if bracket.failed is None:
                rate *= stride
            elif bracket.passed is None:
                rate /= stride
            elif round(bracket.failed / bracket.passed, 9) > PRECISION:
                rate = (bracket.passed * bracket.failed) ** 0.5
            else:
                return
            stride = min(stride**2, 2.0)

    def _try(self, setup: Setup, rate: float, requests: int) -> tuple[Run, list[str]]:
        """Returns the run at this rate, and the limits that it broke."""
        workload = setup.workload(**workload_keys(setup, rate, requests))
        description = f"{requests:,} requests at {rate:.3g} {self._unit}"
        notices = self._setup.notices
        standing_notices = list(notices)
        with terminal.progress(description, requests) as advance:
            run = self._backend.run(workload, advance)
        # What a backend noticed of one run does not hold for the next.
        run.summary["run"]["notices"] = list(notices)
        notices[:] = standing_notices

        # A window of a trace might leave out its peak.
        broken = broken_limits(run, setup.settings.slo, whole=self._is_trace)
        # Without a longer workload to turn to, a run that has not settled is all that there is.
        if not broken and not run.summary["steady"] and settling.longer(setup, requests):
            broken = [NOT_STEADY]
        return run, broken


def workload_keys(setup: Setup, rate: float, requests: int) -> dict[str, float]:
    """Returns the `workload.*` keys of a run in the search. A trace keeps its length."""
    if isinstance(setup.settings.traffic, Trace):
        return {"rate": rate}
    return {"rate": rate, "requests": requests}


def _agree(rate: float, other: float | None) -> bool:
    return other is not None and max(rate, other) <= AGREEMENT * min(rate, other)
