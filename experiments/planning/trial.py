"""One run of a candidate fleet, held to the SLOs, and how far its verdict can be trusted."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from experiments.config import SLO, Settings
from experiments.config.settings import percentile_key
from experiments.folder import Run
from experiments.planning.layouts import Layout
from experiments.planning.settling import span_and_stay_s
from experiments.planning.slo import Quota, broken_limits, judged, quotas
from research.results.history import Table
from research.results.tables import LIMITED_LATENCIES

# Misses come in bursts, so chance moves their number by about this much over the root of the
# requests judged: twofold among 1,600, and by a fifth among 40,000.
CHANCE = 40.0


@dataclass(frozen=True, kw_only=True)
class Trial:
    layout: Layout  # the fleet that it stands for, of which a few replicas may have run
    seed: int
    regime: str
    broken: list[str]  # the limits that it misses
    quotas: list[Quota]
    close: bool  # whether chance could have made the difference
    warming_up: bool  # whether most of its misses came at the start, while caches were cold
    metrics: dict[str, Any]  # of the part that was judged, as in summary.json
    calibrated: bool  # whether the profile holds for this GPU and this model
    notices: list[str]
    largest_batch: int
    busiest_attainment: float
    arrival_s: NDArray[np.float64]  # of each request, in the workload's order
    span_s: float  # from the start of the first conversation to that of the last
    stay_s: float  # how long a conversation lasts, on average; a request by itself is one too

    @property
    def requests(self) -> int:
        return len(self.arrival_s)

    @property
    def judged_requests(self) -> int:
        return int(self.metrics["requests"]["submitted"])

    @property
    def attainment(self) -> float:
        return float(self.metrics["slo_attainment"])

    @property
    def clearly_passes(self) -> bool:
        return not self.broken and not self.close

    @property
    def clearly_fails(self) -> bool:
        """A run starts from an empty server, so a longer one would only do worse."""
        return bool(self.broken) and not self.close and not self.warming_up

    def requests_in(self, seconds: float) -> int:
        """Returns how many requests arrive in that long, at this run's pace."""
        return math.ceil(self.requests * seconds / self.span_s) if self.span_s else self.requests


def judge(run: Run, layout: Layout, settings: Settings, *, whole: bool) -> Trial:
    """Holds the steady part of a run to the SLOs, unless the `whole` of it is asked for."""
    assert settings.plan, "conf/plan.yaml has the section"
    requests = run.results.requests
    metrics = judged(run.summary, whole=whole)
    broken = broken_limits(run, settings.slo, whole=whole)
    span_s, stay_s = span_and_stay_s(run.results)
    unfinished = [
        f"{count:,} did not finish. The first: {reason}"
        for reason, count in run.summary["unfinished"].items()
    ]
    return Trial(
        layout=layout,
        seed=settings.seed,
        regime=run.summary["regime"],
        broken=broken,
        quotas=quotas(run, settings.slo, whole=whole),
        close=_is_close(run, settings.slo, passes=not broken, whole=whole),
        warming_up=_is_warming_up(run),
        metrics=metrics | {"replicas": {}, "steady": None},  # large, and not needed
        calibrated=run.summary["run"]["profile"]["calibrated"],
        notices=run.summary["run"]["notices"] + unfinished,
        largest_batch=int(run.results.plans["running"].max(initial=0)),
        busiest_attainment=_busiest_attainment(requests, settings.plan.window_s),
        arrival_s=requests["arrival_s"],
        span_s=span_s,
        stay_s=stay_s,
    )


def _is_close(run: Run, slo: SLO, *, passes: bool, whole: bool) -> bool:
    """Whether the latencies would get the other verdict, had chance moved their misses."""
    requests = judged(run.summary, whole=whole)["requests"]["submitted"]
    doubt = 1 + CHANCE / math.sqrt(requests)
    latencies_only = Run(run.results, run.summary | {"overloaded": False})
    if passes:
        return bool(broken_limits(latencies_only, _scaled(slo, 1 / doubt), whole=whole))
    return not broken_limits(latencies_only, _scaled(slo, doubt), whole=whole)


def _scaled(slo: SLO, factor: float) -> SLO:
    """Returns SLOs that allow `factor` times as many misses, or as long an ITL or queueing."""
    changes: dict[str, Any] = {"attainment": 1 - factor * (1 - slo.attainment)}
    for latency in LIMITED_LATENCIES:
        key = percentile_key(latency)
        if getattr(slo, key):
            changes[key] = 100 - factor * (100 - getattr(slo, key))
    for key in ("itl_p99_s", "queue_p50_s"):
        if getattr(slo, key):
            changes[key] = factor * getattr(slo, key)
    return replace(slo, **changes)


def _is_warming_up(run: Run) -> bool:
    if run.summary["steady"]:
        return False
    requests = run.results.requests
    missed = ~requests["met_slo"][np.argsort(requests["arrival_s"])]
    return bool(missed[: len(missed) // 4].sum() > missed.sum() / 2)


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
