"""Holds a run to the SLOs, and names the limits that it breaks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from experiments.config import SLO
from experiments.config.settings import percentile_key
from experiments.folder import Run
from experiments.reports import wording
from experiments.reports.coverage import window_of
from research.results.tables import LIMITED_LATENCIES, over_limits
from research.workloads.job import Tier

STABLE_QUEUE = "a stable queue"
UNFINISHED = "unfinished requests"


def judged(summary: dict[str, Any], *, whole: bool = False) -> dict[str, Any]:
    """Returns the steady metrics if there are any, unless the `whole` run is asked for."""
    steady: dict[str, Any] | None = summary["steady"]
    if whole or steady is None:
        return summary
    return steady


@dataclass(frozen=True)
class Quota:
    """A share of one tier's requests that must be within some limits."""

    tier: str | None  # None if there is only one
    limits: list[str]  # of `LIMITED_LATENCIES`
    needed: float
    reached: float
    commonest_miss: str

    def __str__(self) -> str:
        names = " and ".join(wording.LATENCIES[limit] for limit in self.limits)
        outcome = f"within {names}" if names else "finished"
        return f"{self.reached:.1%}{self._of_tier} {outcome} ({self.needed * 100:g}% needed)"

    @property
    def broken_limit(self) -> str:
        return self.commonest_miss + self._of_tier

    @property
    def _of_tier(self) -> str:
        return f" of {self.tier}" if self.tier else ""


def quotas(run: Run, slo: SLO, *, whole: bool = False) -> list[Quota]:
    """Holds each tier by itself, so that a small one cannot hide behind the others."""
    window = window_of(judged(run.summary, whole=whole))
    requests = run.results.requests
    jobs = run.results.jobs
    arrived = window.holds(requests["arrival_s"])
    unfinished = requests["status"] != "finished"
    exceeded = over_limits(requests, jobs)

    found = []
    tiers = {job.tier.name: job.tier for job in jobs}
    for name, tier in tiers.items():
        rows = arrived & (requests["tier"] == name)
        if not rows.any():
            continue
        for limits, needed in _held_together(tier, slo):
            misses = {UNFINISHED: unfinished[rows]}
            misses |= {f"slo.{limit}": (exceeded[limit] & ~unfinished)[rows] for limit in limits}
            counts = {cause: missed.sum() for cause, missed in misses.items()}
            within = ~np.any(list(misses.values()), axis=0)
            quota = Quota(
                tier=name if len(tiers) > 1 else None,
                limits=limits,
                needed=needed,
                reached=float(within.mean()),
                commonest_miss=max(counts, key=counts.__getitem__),
            )
            found.append(quota)
    return found


def _held_together(tier: Tier, slo: SLO) -> list[tuple[list[str], float]]:
    """Returns groups of a tier's limits, each with the share of requests that must meet it."""
    alone = []
    together = []
    for limit in LIMITED_LATENCIES:
        if getattr(tier, limit) is None:
            continue
        if percentile := getattr(slo, percentile_key(limit)):
            alone.append(([limit], percentile / 100))
        else:
            together.append(limit)
    return [*alone, (together, slo.attainment)]


def broken_limits(run: Run, slo: SLO, *, whole: bool = False) -> list[str]:
    """Returns a name for each limit that the `judged` part of the run breaks: none if it passes."""
    metrics = judged(run.summary, whole=whole)
    missed = [quota for quota in quotas(run, slo, whole=whole) if quota.reached < quota.needed]
    broken = [quota.broken_limit for quota in missed]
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
    whose = "each tier's requests" if len(config["tiers"]) > 1 else "requests"
    terms = [f"{slo['attainment'] * 100:g}% of {whose} {outcome}", *alone]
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
