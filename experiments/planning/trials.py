"""Simulates candidate fleets, each for as long as it takes to tell whether it meets the SLOs.

A run that clearly fails is final. Any other is lengthened until it has a steady window of five
minutes, or of `AMPLE_REQUESTS`. Screening and confirming ask only for a window, of any length.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from experiments.backends.simulator import SimulatorBackend
from experiments.backends.summary import Advance, no_progress_bar
from experiments.config import Setup
from experiments.config.commands import PlanSettings
from experiments.planning.layouts import Layout, Pool, setup_of
from experiments.planning.load import Load
from experiments.planning.settling import STEADY_S, with_fresh_seed
from experiments.planning.trial import Trial, judge
from experiments.reports import terminal
from research.workloads.client import Workload

# A fleet passes on a steady window of STEADY_S, or of so many requests that it need not be.
AMPLE_REQUESTS = 40_000
CLOSE_CALL_REQUESTS = 12_000  # what a close call is given, however long they take to arrive

# These only save time, by guessing the length that will be needed.
WITH_WARM_UP = 1.4  # a run's usual length, over that of its steady window
STAYS_TO_SETTLE = 6
FIRST_REQUESTS_PER_REPLICA = 400
DOUBTFUL_GROWTH = 3  # a run that may yet fail clearly is lengthened by no more than this

SLOWING = 1.25  # a stay that grows by this factor with the run's length is in a backlog
STAYS_TO_SCREEN = 3
MOST_SCREENING_GROWTH = 8


class Trials:
    """Tries layouts on one load, and each in each way only once."""

    def __init__(self, setup: Setup, options: PlanSettings, load: Load) -> None:
        self._setup = setup
        self._options = options
        self._load = load
        self._screened: dict[tuple[Layout, Pool], Trial] = {}
        self._fleets: dict[Layout, Trial] = {}
        self._confirmations: dict[Layout, Trial] = {}

    def tried(self) -> list[Trial]:
        """Returns the best evidence on each layout that was tried."""
        # A prefill pool is screened beside an ample decode pool, which nobody would pay for.
        fair = {
            layout: each for (layout, pool), each in self._screened.items() if pool == "replicas"
        }
        return list((fair | self._fleets).values())

    def screen(self, layout: Layout, pool: Pool = "replicas") -> Trial:
        """Tries as few replicas of a pool as will do, under their share of the load.

        Behind a round-robin router they fare as all of them would, at a fraction of the cost.
        """
        if (layout, pool) not in self._screened:
            if self._load.endless:
                trial = self._screen_one_replica(layout, pool)
            else:
                trial = self._screen_some_replicas(layout, pool)
            self._screened[layout, pool] = trial
        return self._screened[layout, pool]

    def fleet(self, layout: Layout) -> Trial:
        """Tries the whole fleet under the whole load."""
        if layout == layout.smallest():
            layout = replace(layout, router=None)  # there is nothing to route
        if layout not in self._fleets:
            passed = [each.requests for each in self._fleets.values() if not each.broken]
            first = max(
                len(self._load.given.jobs),
                FIRST_REQUESTS_PER_REPLICA * layout.replicas,
                min(passed, default=0) // DOUBTFUL_GROWTH,
            )
            self._fleets[layout] = self._settle(self._setup, layout, first, _wanted_for_verdict)
        return self._fleets[layout]

    def confirmation(self, layout: Layout) -> Trial | None:
        """Repeats the whole trial on a fresh seed. A trace has none, and gets None."""
        if self._load.is_trace:
            return None
        if layout not in self._confirmations:
            fresh = with_fresh_seed(self._setup)
            first = self.fleet(layout).requests
            self._confirmations[layout] = self._settle(fresh, layout, first, _wanted_to_confirm)
        return self._confirmations[layout]

    def _settle(
        self, setup: Setup, layout: Layout, first: int, wanted: Callable[[Trial], int]
    ) -> Trial:
        chosen = setup_of(setup, layout)
        description = f"{layout.describe()}, seed {setup.settings.seed}"

        def attempt(requests: int) -> Trial:
            with terminal.progress(description, requests) as advance:
                return self._run(chosen, layout, self._load.at_length(chosen, requests), advance)

        return _lengthen(attempt, first, self._load.most_requests, wanted)

    def _screen_one_replica(self, layout: Layout, pool: Pool) -> Trial:
        chosen = setup_of(self._setup, _part_of(layout, pool, 1))

        def attempt(requests: int) -> Trial:
            workload = self._load.one_replicas_share(layout.size(pool), requests)
            return self._run(chosen, layout, workload)

        first = self._options.sample_requests
        most = min(MOST_SCREENING_GROWTH * first, self._load.most_requests)
        return _lengthen(attempt, first, most, _wanted_for_screening)

    def _screen_some_replicas(self, layout: Layout, pool: Pool) -> Trial:
        replicas = layout.size(pool)
        kept = math.ceil(replicas * self._options.sample_requests / len(self._load.given.jobs))
        if kept >= replicas:
            return self.fleet(layout)
        chosen = setup_of(self._setup, _part_of(layout, pool, kept))
        return self._run(chosen, layout, self._load.dealt(kept, replicas))

    def _run(
        self, chosen: Setup, layout: Layout, workload: Workload, advance: Advance = no_progress_bar
    ) -> Trial:
        run = SimulatorBackend(chosen).run(workload, advance)
        return judge(run, layout, chosen.settings, whole=not self._load.endless)


def has_full_window(trial: Trial) -> bool:
    """Returns whether a fleet may pass on this run of an endless load."""
    return trial.regime == "steady" and trial.judged_requests >= _enough_requests(trial)


def _enough_requests(trial: Trial) -> int:
    return min(trial.requests_in(STEADY_S), AMPLE_REQUESTS)


def _lengthen(
    attempt: Callable[[int], Trial], first: int, most: int, wanted: Callable[[Trial], int]
) -> Trial:
    """Runs ever more requests, until a run clearly fails or no more are `wanted` after it."""
    trial = attempt(min(first, most))
    while not trial.clearly_fails:
        requests = min(wanted(trial), most)
        if trial.broken:
            requests = min(requests, DOUBTFUL_GROWTH * trial.requests)
        if requests <= trial.requests:
            break
        shorter = trial
        trial = attempt(requests)
        if _is_overloaded_again(shorter, trial):
            break
    return trial


def _is_overloaded_again(shorter: Trial, longer: Trial) -> bool:
    """Whether a backlog grew in both runs, and not because conversations were still starting."""
    if not shorter.regime == longer.regime == "overloaded":
        return False
    return longer.span_s > 2 * longer.stay_s or longer.stay_s > SLOWING * shorter.stay_s


def _wanted_for_screening(trial: Trial) -> int:
    is_past_warm_up = trial.span_s >= STAYS_TO_SCREEN * trial.stay_s
    if trial.regime == "steady" or (trial.clearly_passes and is_past_warm_up):
        return trial.requests
    return 2 * trial.requests


def _wanted_to_confirm(trial: Trial) -> int:
    """It starts at a length that was steady on the user's seed."""
    if trial.regime == "steady" or trial.clearly_passes:
        return trial.requests
    return 2 * trial.requests


def _wanted_for_verdict(trial: Trial) -> int:
    in_window = _enough_requests(trial)
    if trial.regime != "steady":
        to_settle = trial.requests_in(STAYS_TO_SETTLE * trial.stay_s)
        return max(2 * trial.requests, to_settle, math.ceil(WITH_WARM_UP * in_window))
    if trial.close:
        in_window = max(in_window, CLOSE_CALL_REQUESTS)
    if trial.judged_requests >= in_window:
        return trial.requests
    return math.ceil(WITH_WARM_UP * max(in_window, trial.requests))


def _part_of(layout: Layout, pool: Pool, kept: int) -> Layout:
    """Returns it with `kept` replicas in a pool, and any other pool cut to match, rounding up."""
    part = layout
    for each in layout.pools:
        replicas = math.ceil(layout.size(each) * kept / layout.size(pool))
        part = part.resized(replicas - layout.size(each), each)
    return part
