"""The numbers of `summary.json`, defined as in vLLM's serving benchmark so that figures compare."""

from collections import Counter
from typing import Any

import numpy as np

from research.core import ENDINGS
from research.models.shape import ModelShape
from research.results.custom import summarize_custom
from research.results.diagnostics import fairness, rows_by_label, unfinished
from research.results.distributions import distribution, ratio, weighted_distribution
from research.results.history import History, Table
from research.results.regime import find_regime
from research.results.sessions import summarize_sessions
from research.results.tables import LATENCY_PARTS, Results
from research.results.window import WHOLE_RUN, Window
from research.results.work import Peak, Work

LATENCIES = ("ttft_s", "tpot_s", "e2e_s", "queue_s", "frontend_s")
GROUP_COLUMNS = ("status", "prompt_tokens", "met_slo", *LATENCIES)


def summarize(
    results: Results,
    model: ModelShape | None = None,
    peak: Peak | None = None,
    *,
    open_loop: bool = False,
) -> dict[str, Any]:
    """The summary of a run, as plain JSON values: of all of it, and of its steady window.

    Compute and bandwidth utilisation need `model` and `peak`. Only an open loop can be overloaded.
    """
    regime, window = find_regime(results, open_loop=open_loop)
    return summarize_window(results, WHOLE_RUN, model, peak) | {
        "overloaded": regime == "overloaded",
        "unfinished": unfinished(results.requests),
        "used_oracle": results.record.used_oracle,
        "regime": regime,
        "steady": summarize_window(results, window, model, peak) if window else None,
    }


def summarize_window(
    history: History, window: Window, model: ModelShape | None, peak: Peak | None
) -> dict[str, Any]:
    """The metrics of a window in which at least one request arrived.

    Latencies and outcomes are those of the requests that arrived in it, whenever they ended, so
    that slow ones are not lost. Rates count the tokens made and the requests finished in it.
    """
    requests = history.requests
    arrived = window.holds(requests["arrival_s"])
    finished = requests["status"] == "finished"
    # This comes first, while little else takes memory.
    itl_s = weighted_distribution(history.token_gaps(arrived & finished))

    last_end_s = float(requests["ended_s"].max())
    last_finish_s = float(np.nanmax(requests["finished_s"])) if finished.any() else last_end_s
    duration_s = window.length_s(last_finish_s)
    # Steps can outlast the last finish, when they serve requests that are then cancelled.
    span_s = window.length_s(last_end_s)
    groups = _Groups(history, window, duration_s)
    work = Work(history, window, model, peak)

    hits = requests["cached_tokens"][arrived].sum()
    cached = None if np.isnan(hits) else int(hits)  # a remote server may not report them
    admitted = arrived & (finished | ~np.isnan(requests["scheduled_s"]))
    admitted_tokens = int(requests["prompt_tokens"][admitted].sum())
    absences = history.absences()
    absences_by_kind = Counter(absences["activity"][arrived[absences["request"]]])
    mean_parts_s = {
        part.removesuffix("_s"): distribution(requests[part][arrived & finished])["mean"]
        for part in LATENCY_PARTS
    }

    summary = groups.summarize(slice(None))
    summary["tokens"] |= {"computed": work.computed, "cached": cached, "padding": work.padding}
    summary["tokens"]["host_cached"] = int(requests["host_cached_tokens"][arrived].sum())
    summary |= {
        "itl_s": itl_s,
        "duration_s": duration_s,
        "steps": int(work.steps.sum()),
        "preemptions": int(requests["preemptions"][arrived].sum()),
        "swaps": absences_by_kind["swapped"],
        "kv_transfers": absences_by_kind["transfer"],
        "padding_share": ratio(work.padding, work.padding + work.computed),
        "cache_hit_rate": None if cached is None else ratio(cached, admitted_tokens),
        "utilization": work.utilization(span_s),
        "mean_latency_parts_s": mean_parts_s,
        "tiers": groups.by_label("tier"),
        "tenants": groups.by_label("tenant"),
        "replicas": _by_replica(requests, groups, work, span_s),
        "sessions": summarize_sessions(requests, window),
        "fairness": fairness(requests, arrived),
        "custom": summarize_custom(history.custom, requests["arrival_s"], window),
    }
    if window != WHOLE_RUN:
        summary["window_s"] = [window.start_s, window.start_s + span_s]
    if not history.sees_steps:
        _blank_what_a_client_cannot_see(summary)
    return summary


class _Groups:
    """Summarises any group of requests, such as a tier's, over one window."""

    def __init__(self, history: History, window: Window, duration_s: float) -> None:
        self._requests = requests = history.requests
        self._duration_s = duration_s
        self._arrived = window.holds(requests["arrival_s"])
        self._finished_inside = window.holds(requests["finished_s"])
        self._made = np.where(requests["status"] == "finished", history.tokens_made(window), 0)

    def summarize(self, rows: Any) -> dict[str, Any]:
        """Tokens and latencies are of finished requests. The others count against attainment."""
        arrived = self._arrived[rows]
        arrivals = {name: self._requests[name][rows][arrived] for name in GROUP_COLUMNS}
        status = arrivals["status"]
        finished = status == "finished"
        endings = {ending: int((status == ending).sum()) for ending in ENDINGS}
        prompt_tokens = int(arrivals["prompt_tokens"][finished].sum())
        output_tokens = int(self._made[rows].sum())
        completions = self._finished_inside[rows]
        good_completions = completions & self._requests["met_slo"][rows]
        return {
            "requests": {"submitted": len(status), **endings},
            "tokens": {"prompt": prompt_tokens, "output": output_tokens},
            **{name: distribution(arrivals[name][finished]) for name in LATENCIES},
            "output_tokens_per_s": ratio(output_tokens, self._duration_s),
            "requests_per_s": ratio(int(completions.sum()), self._duration_s),
            "goodput_per_s": ratio(int(good_completions.sum()), self._duration_s),
            "slo_attainment": ratio(int(arrivals["met_slo"].sum()), len(status)),
        }

    def by_label(self, column: str) -> dict[str, Any]:
        """A summary for each value of the column that had an arrival. Empty if it has only one."""
        groups = rows_by_label(self._requests[column])
        return {
            label: self.summarize(rows)
            for label, rows in groups.items()
            if self._arrived[rows].any()
        }


def _by_replica(requests: Table, groups: _Groups, work: Work, span_s: float) -> dict[str, Any]:
    """Empty for one replica. A request that was handed off counts on both of its replicas."""
    if len(work.steps) == 1:
        return {}
    replicas = {}
    for index, busy_s in enumerate(work.busy_s):
        served_here = (requests["replica"] == index) | (requests["prefill_replica"] == index)
        summary = groups.summarize(np.flatnonzero(served_here))
        summary["steps"] = int(work.steps[index])
        summary["busy"] = ratio(float(busy_s), span_s)
        replicas[str(index)] = summary
    return replicas


def _blank_what_a_client_cannot_see(summary: dict[str, Any]) -> None:
    for key in ("steps", "preemptions", "swaps", "kv_transfers", "padding_share"):
        summary[key] = None
    summary["tokens"]["computed"] = None
    summary["tokens"]["padding"] = None
    summary["tokens"]["host_cached"] = None
    summary["utilization"]["busy"] = None
