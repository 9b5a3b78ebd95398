"""For a load that varies: the replicas that each period needs, and what scaling would save."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from experiments.backends.simulator import SimulatorBackend
from experiments.config import Setup
from experiments.config.commands import PlanSettings
from experiments.folder import Run
from experiments.planning.layouts import Layout, setup_of
from experiments.planning.load import Load
from experiments.planning.sizing import size
from experiments.planning.slo import broken_limits
from experiments.planning.trial import Trial
from experiments.reports import terminal
from research.clock import NS_PER_S, to_ns
from research.errors import InputError
from research.results.metrics import summarize_window
from research.results.window import Window
from research.workloads.client import Workload
from research.workloads.job import Job

USUAL_PERIODS = 12
MOST_PERIODS = 1000
NOTABLE_VARIATION = 1.25  # the tokens of the busiest period over those of the quietest
LEAD_IN = 0.25  # of a period's requests: so many earlier ones fill the batches and the caches


@dataclass(frozen=True, kw_only=True)
class Period:
    start_s: float
    end_s: float
    requests_per_s: float
    replicas: int
    prefill_replicas: int
    gpus: int
    meets_slos: bool  # if not, the fleet is the planned one: none within `plan.max_gpus` would


@dataclass(frozen=True, kw_only=True)
class Scaling:
    """A fleet that is resized at the start of each period, at no cost and with no delay."""

    periods: list[Period]
    mean_gpus: float
    saving: float  # a share of the fixed fleet's cost; below 0 if it costs more


def check_period(options: PlanSettings, load: Load) -> None:
    """Refuses a `plan.period_s` that makes too many periods, before any time is spent."""
    span_s = max(job.arrival_ns for job in load.given.jobs) / NS_PER_S
    if options.period_s and not load.endless and span_s > MOST_PERIODS * options.period_s:
        raise InputError(
            f"plan.period_s must be at least {span_s / MOST_PERIODS:.3g}, "
            f"so that there are at most {MOST_PERIODS:,} periods"
        )


def has_periods(load: Load) -> bool:
    """Only a trace or a ramp has times of its own, at which its load can vary."""
    return not load.endless and load.rate is not None


def scale(setup: Setup, options: PlanSettings, load: Load, fixed: Trial) -> Scaling | None:
    """Sizes the layout of the `fixed` fleet for each period. Returns None if the load is even."""
    if not has_periods(load):
        return None
    arrival_s = fixed.arrival_s
    span_s = float(arrival_s.max())
    period_s = options.period_s or 60.0 * math.ceil(span_s / USUAL_PERIODS / 60)
    count = round(span_s / period_s)  # a short remainder joins the last
    if count < 2:
        return None
    edges_s = np.append(np.arange(count) * period_s, span_s)
    tokens = [job.prompt_tokens + job.output_tokens for job in load.given.jobs]
    tokens_per_s = np.histogram(arrival_s, edges_s, weights=tokens)[0] / np.diff(edges_s)
    if not options.period_s and tokens_per_s.max() < NOTABLE_VARIATION * tokens_per_s.min():
        return None

    periods = []
    guess = fixed.layout
    with terminal.progress(f"Sizing {guess.gpu} for each period", count) as advance:
        for index, requests in enumerate(np.histogram(arrival_s, edges_s)[0]):
            window = Window(float(edges_s[index]), float(edges_s[index + 1]))
            sized = _size_for(setup, load.given.jobs, arrival_s, window, guess, options.max_gpus)
            guess = sized or fixed.layout
            period = Period(
                start_s=window.start_s,
                end_s=window.end_s,
                requests_per_s=float(requests / window.length_s(span_s)),
                replicas=guess.replicas,
                prefill_replicas=guess.prefill_replicas,
                gpus=guess.gpus,
                meets_slos=sized is not None,
            )
            periods.append(period)
            advance(1)
    mean_gpus = float(np.average([each.gpus for each in periods], weights=np.diff(edges_s)))
    return Scaling(periods=periods, mean_gpus=mean_gpus, saving=1 - mean_gpus / fixed.layout.gpus)


def _size_for(
    setup: Setup,
    jobs: list[Job],
    arrival_s: NDArray[np.float64],
    period: Window,
    guess: Layout,
    most_gpus: int,
) -> Layout | None:
    """Returns the smallest layout at which the requests that arrive in a period meet the SLOs.

    Each turn of a conversation comes at its `arrival_s`, when it came on the fixed fleet.
    """
    order = np.argsort(arrival_s, kind="stable")
    own = order[period.holds(arrival_s[order])]
    if not len(own):
        return guess.smallest()
    earlier = order[arrival_s[order] < period.start_s][-math.ceil(LEAD_IN * len(own)) :]
    # They come at this period's pace, since a larger fleet may have served them.
    gap_s = (period.end_s - period.start_s) / len(own)
    start_s = gap_s * len(earlier)
    times_s = [*gap_s * np.arange(len(earlier)), *(start_s + arrival_s[own] - arrival_s[own[0]])]
    sent = [
        jobs[row].replace(arrival_ns=to_ns(time_s), follows=None)
        for row, time_s in zip([*earlier, *own], times_s, strict=True)
    ]
    after_lead_in = Window(max(start_s - gap_s / 2, 0.0))

    @cache
    def passes(layout: Layout) -> bool:
        chosen = setup_of(setup, layout)
        results = SimulatorBackend(chosen).simulate(Workload(sent))
        metrics = summarize_window(results, after_lead_in, None, None)
        run = Run(results, {"steady": metrics, "overloaded": False})
        return not broken_limits(run, chosen.settings.slo)

    return size(guess, passes, most_gpus)
