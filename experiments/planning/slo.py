"""Holds a run to the SLOs, and names the limits that it breaks."""

import math

from experiments.config import SLO
from experiments.folder import Run
from research.workloads.client import Workload


def broken_limits(run: Run, workload: Workload, slo: SLO) -> list[str]:
    """Returns a name for each limit that the run breaks, so none if it passes."""
    summary = run.summary
    broken = []
    if summary["slo_attainment"] < slo.attainment:
        broken.append(_commonest_miss(run, workload))
    if slo.itl_p99_s and (summary["itl_s"]["p99"] or 0) > slo.itl_p99_s:
        broken.append("slo.itl_p99_s")
    if slo.queue_p50_s and (summary["queue_s"]["p50"] or 0) > slo.queue_p50_s:
        broken.append("slo.queue_p50_s")
    if summary["overloaded"]:
        broken.append("a stable queue")
    return broken


def _commonest_miss(run: Run, workload: Workload) -> str:
    """Returns the reason for which most requests missed their SLOs."""
    requests = run.results.requests
    submitted = run.summary["requests"]["submitted"]
    missed = round(submitted * (1 - run.summary["slo_attainment"]))
    unfinished = submitted - run.summary["requests"]["finished"]
    ttft_limits_s = [job.tier.ttft_s or math.inf for job in workload.jobs]
    started_late = (requests["ttft_s"] > ttft_limits_s) & (requests["status"] == "finished")
    late = int(started_late.sum())
    counts = {
        "unfinished requests": unfinished,
        "slo.ttft_s": late,
        "slo.tpot_s": missed - unfinished - late,
    }
    return max(counts, key=lambda reason: counts[reason])
