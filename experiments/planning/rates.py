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

    def fail(self, rate: float, broken: list[str]) -> None:
        self.probes[rate] = broken
        self.failed = rate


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
            settled = self._is_hopeless(bracket) or self._holds(bracket, previous)
            by_length[requests] = previous = bracket.passed
            longer = settling.longer(self._setup, requests)
            if settled or longer is None:
                return Capacity(bracket, by_length, settled)
            requests = longer

    def _is_hopeless(self, bracket: Bracket) -> bool:
        """Whether even the lowest rate misses a limit, which no longer run would mend."""
        return bracket.passed is None and bracket.binding != [NOT_STEADY]

    def _holds(self, bracket: Bracket, previous: float | None) -> bool:
        """Whether the answer has settled. It is lowered, if need be, to hold on a fresh seed."""
        found = bracket.passed
        if not (found and bracket.failed and bracket.best and bracket.best.summary["steady"]):
            return False
        if not settling.is_long_enough(self._setup, bracket.requests):
            return False
        if self._is_trace:
            return True
        return _agree(found, previous) and self._confirm(bracket, found)

    def _confirm(self, bracket: Bracket, found: float) -> bool:
        """Lowers the answer until a fresh seed passes too. Gives up if that is far below it."""
        fresh = settling.with_fresh_seed(self._setup)
        rate = found
        while _agree(found, rate):
            _, broken = self._try(fresh, rate, bracket.requests)
            if broken:
                bracket.fail(rate, broken)
            elif rate == found or self._probe(bracket, rate):
                return True
            rate /= PRECISION
        return False

    def _narrow(self, bracket: Bracket, guess: float | None) -> None:
        """Strides away from a first rate until one passes and one fails, then bisects."""
        rate = guess or self._start
        stride = PRECISION if guess else 2.0
        while self._lowest <= rate <= self._highest:
            self._probe(bracket, rate)
            if bracket.failed is None:
                rate *= stride
            elif bracket.passed is None:
                rate /= stride
            elif round(bracket.failed / bracket.passed, 9) > PRECISION:
                rate = (bracket.passed * bracket.failed) ** 0.5
            else:
                return
            stride = min(stride**2, 2.0)

    def _probe(self, bracket: Bracket, rate: float) -> bool:
        """Tries the rate on the user's seed, and returns whether it passed."""
        run, broken = self._try(self._setup, rate, bracket.requests)
        if broken:
            bracket.fail(rate, broken)
            return False
        bracket.probes[rate] = []
        bracket.passed = rate
        bracket.best = run
        return True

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
