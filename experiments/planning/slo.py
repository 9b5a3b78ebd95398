"""Holds a run to the SLOs, and names the limits that it breaks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from experiments.config import SLO
from experiments.folder import Run
from experiments.reports import wording
from research.results.tables import LIMITED_LATENCIES, over_limits
from research.results.window import WHOLE_RUN, Window

STABLE_QUEUE = "a stable queue"
UNFINISHED = "unfinished requests"


def judged(summary: dict[str, Any], *, whole: bool = False) -> dict[str, Any]:
    """Returns the steady metrics if there are any, unless the `whole` run is asked for."""
    steady: dict[str, Any] | None = summary["steady"]
    if whole or steady is None:
        return summary
    return steady


def broken_limits(run: Run, slo: SLO, *, whole: bool = False) -> list[str]:
    """Returns a name for each limit that the `judged` part of the run breaks: none if it passes."""
    metrics = judged(run.summary, whole=whole)
    window = Window(*metrics["window_s"]) if "window_s" in metrics else WHOLE_RUN
    requests = run.results.requests
    arrived = window.holds(requests["arrival_s"])
    unfinished = requests["status"][arrived] != "finished"

    broken = []
    held_together = {UNFINISHED: unfinished}
    for latency, exceeded in over_limits(requests, run.results.jobs).items():
        late = exceeded[arrived] & ~unfinished
        percentile = getattr(slo, percentile_key(latency))
        if percentile is None:
            held_together[f"slo.{latency}"] = late
        elif _share_without(late | unfinished) < percentile / 100:
            broken.append(f"slo.{latency}" if late.any() else UNFINISHED)
    if _share_without(np.any(list(held_together.values()), axis=0)) < slo.attainment:
        broken.append(max(held_together, key=lambda name: held_together[name].sum()))

    if slo.itl_p99_s and (metrics["itl_s"]["p99"] or 0) > slo.itl_p99_s:
        broken.append("slo.itl_p99_s")
    if slo.queue_p50_s and (metrics["queue_s"]["p50"] or 0) > slo.queue_p50_s:
        broken.append("slo.queue_p50_s")
    if run.summary["overloaded"]:
        broken.append(STABLE_QUEUE)
    return list(dict.fromkeys(broken))


def describe_limits(config: Mapping[str, Any]) -> str:
    """Words all that `broken_limits` holds a run to."""
    slo = config["slo"]
    together = []
    alone = []
    for latency in LIMITED_LATENCIES:
        limit = _worded_limit(config, latency)
        percentile = slo[percentile_key(latency)]
        if limit and percentile:
            alone.append(f"p{percentile:g} {limit}")
        elif limit:
            together.append(limit)
    outcome = f"within {', '.join(together)}" if together else "finished"
    terms = [f"{slo['attainment'] * 100:g}% of requests {outcome}", *alone]
    if slo["itl_p99_s"]:
        terms.append(f"p99 ITL {wording.seconds(slo['itl_p99_s'])}")
    if slo["queue_p50_s"]:
        terms.append(f"p50 queueing {wording.seconds(slo['queue_p50_s'])}")
    return "; ".join(terms)


def _worded_limit(config: Mapping[str, Any], latency: str) -> str | None:
    name = wording.LATENCIES[latency]
    if any(tier.get(latency) for tier in config["tiers"].values()):
        return f"{name} by tier"
    limit_s = config["slo"][latency]
    return f"{name} {wording.seconds(limit_s)}" if limit_s else None


def percentile_key(latency: str) -> str:
    return f"{latency.removesuffix('_s')}_percentile"


def _share_without(missed: NDArray[np.bool_]) -> float:
    return float((~missed).mean())
