"""The numbers of `summary.json`, defined as in vLLM's serving benchmark so that figures compare."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from research.clock import NS_PER_S
from research.core import ENDINGS
from research.models.shape import ModelShape
from research.results.diagnostics import fairness, queue_grows, rows_by_label, unfinished
from research.results.tables import LATENCY_PARTS, Results, Table, contexts_after

STATISTICS = ("mean", "p50", "p90", "p99", "max")
PERCENTILES = (50, 90, 99, 100)  # the statistics after the mean
LATENCIES = ("ttft_s", "tpot_s", "e2e_s", "queue_s")
SUMMARY_COLUMNS = ("status", "prompt_tokens", "output_tokens", "met_slo", *LATENCIES)

Distribution = dict[str, float | None]


@dataclass(frozen=True)
class Peak:
    """The most that a replica's devices can do together."""

    flops_per_s: float
    bytes_per_s: float
    weight_bytes: int = 2  # of one value
    kv_bytes: int = 2


def summarize(
    results: Results,
    model: ModelShape | None = None,
    peak: Peak | None = None,
    *,
    open_loop: bool = False,
) -> dict[str, Any]:
    """The summary of a whole run, as plain JSON values.

    Compute and bandwidth utilisation need `model` and `peak`. Only an open loop can be overloaded.
    """
    itl_s = weighted_distribution(*results.token_gaps())  # first, while little else takes memory
    requests = results.requests
    finished = requests["status"] == "finished"
    duration_s = float(np.nanmax(requests["finished_s" if finished.any() else "ended_s"]))

    def over_all_steps(column: str) -> int:
        return int(results.plans[column] @ results.plans["steps"])

    computed = over_all_steps("prefill_tokens") + over_all_steps("decode_tokens")
    padding = over_all_steps("padding_tokens")
    cached = int(requests["cached_tokens"].sum())
    admitted = finished | ~np.isnan(requests["scheduled_s"])
    absences = Counter(absence.how for absence in results.record.absences)
    mean_parts_s = {
        part.removesuffix("_s"): distribution(requests[part][finished])["mean"]
        for part in LATENCY_PARTS
    }

    summary = summarize_requests(requests, duration_s)
    summary["tokens"] |= {"computed": computed, "cached": cached, "padding": padding}
    return summary | {
        "itl_s": itl_s,
        "duration_s": duration_s,
        "steps": results.record.steps,
        "preemptions": int(requests["preemptions"].sum()),
        "swaps": absences["swapped"],
        "kv_transfers": absences["transfer"],
        "padding_share": _ratio(padding, padding + computed),
        "cache_hit_rate": _ratio(cached, int(requests["prompt_tokens"][admitted].sum())),
        "utilization": _utilization(results, model, peak),
        "mean_latency_parts_s": mean_parts_s,
        "tiers": _by_label(requests, "tier", duration_s),
        "tenants": _by_label(requests, "tenant", duration_s),
        "replicas": _by_replica(results, duration_s),
        "fairness": fairness(requests),
        "overloaded": open_loop and queue_grows(requests),
        "unfinished": unfinished(requests),
        "used_oracle": results.record.used_oracle,
    }


def summarize_requests(requests: Table, duration_s: float) -> dict[str, Any]:
    """The part of a summary that needs only some requests, and of them only `SUMMARY_COLUMNS`.

    Tokens and latencies are those of finished requests. The others count against SLO attainment.
    """
    status = requests["status"]
    finished = status == "finished"
    endings = {ending: int((status == ending).sum()) for ending in ENDINGS}
    prompt_tokens = int(requests["prompt_tokens"][finished].sum())
    output_tokens = int(requests["output_tokens"][finished].sum())
    met_slo = int(requests["met_slo"].sum())
    return {
        "requests": {"submitted": len(status), **endings},
        "tokens": {"prompt": prompt_tokens, "output": output_tokens},
        **{name: distribution(requests[name][finished]) for name in LATENCIES},
        "output_tokens_per_s": _ratio(output_tokens, duration_s),
        "requests_per_s": _ratio(endings["finished"], duration_s),
        "goodput_per_s": _ratio(met_slo, duration_s),
        "slo_attainment": _ratio(met_slo, len(status)),
    }


def distribution(values: NDArray[Any]) -> Distribution:
    """The `STATISTICS` of the values that are not NaN. Each is None if there are no such values."""
    values = values[~np.isnan(values)]
    if not len(values):
        return dict.fromkeys(STATISTICS)
    statistics = [values.mean(), *np.percentile(values, PERCENTILES)]
    return {name: float(value) for name, value in zip(STATISTICS, statistics, strict=True)}


def weighted_distribution(values_ns: NDArray[np.int64], counts: NDArray[np.int64]) -> Distribution:
    """The `distribution`, in seconds, of each value taken `counts` times, without repeating any."""
    total = int(counts.sum())
    if not total:
        return dict.fromkeys(STATISTICS)
    mean_ns = int(values_ns @ counts) / total
    order = np.argsort(values_ns)
    seen = counts[order]
    seen.cumsum(out=seen)

    def at_ranks(ranks: NDArray[Any]) -> NDArray[np.int64]:
        return values_ns[order[np.searchsorted(seen, ranks, "right")]]

    # Interpolate between neighbouring ranks, as `np.percentile` does.
    ranks = np.divide(PERCENTILES, 100) * (total - 1)
    below = at_ranks(np.floor(ranks))
    above = at_ranks(np.ceil(ranks))
    statistics_ns = [mean_ns, *(below + (above - below) * (ranks % 1))]
    return {name: float(ns) / NS_PER_S for name, ns in zip(STATISTICS, statistics_ns, strict=True)}


def _summarize_rows(requests: Table, rows: Any, duration_s: float) -> dict[str, Any]:
    return summarize_requests({name: requests[name][rows] for name in SUMMARY_COLUMNS}, duration_s)


def _by_label(requests: Table, column: str, duration_s: float) -> dict[str, Any]:
    """A summary for each value of the column. Empty if it has only one."""
    groups = rows_by_label(requests[column])
    return {label: _summarize_rows(requests, rows, duration_s) for label, rows in groups.items()}


def _by_replica(results: Results, duration_s: float) -> dict[str, Any]:
    """Empty for one replica. A request that was handed off counts on both of its replicas."""
    steps = np.diff(results.replica_ends, prepend=0)
    if len(steps) == 1:
        return {}
    requests = results.requests
    span_s = float(requests["ended_s"].max())
    replicas = {}
    for index, busy_ns in enumerate(results.busy_ns()):
        served_here = (requests["replica"] == index) | (requests["prefill_replica"] == index)
        summary = _summarize_rows(requests, np.flatnonzero(served_here), duration_s)
        summary["steps"] = int(steps[index])
        summary["busy"] = _ratio(float(busy_ns) / NS_PER_S, span_s)
        replicas[str(index)] = summary
    return replicas


def useful_work(steps: Table, model: ModelShape, peak: Peak) -> tuple[NDArray[Any], NDArray[Any]]:
    """The FLOPs and the bytes that each step could not do without. Padding is left out."""
    tokens = steps["prefill_tokens"] + steps["decode_tokens"]
    logits = steps["logits"]
    real_share = tokens / np.maximum(tokens + steps["padding_tokens"], 1)
    layer_weights = float(model.layer_weights)
    head_weights = float(model.vocab * model.hidden)

    # Attention has two products for each pair of a query and a key.
    per_pair = 2.0 * model.layers * model.heads * model.head_dim
    attention = per_pair * steps["attention_pairs"] * real_share
    multiply_adds = layer_weights * tokens + head_weights * logits + attention

    weights = np.where(tokens > 0, layer_weights, 0.0) + np.where(logits > 0, head_weights, 0.0)
    kv_values = steps["context_tokens"] * real_share * model.kv_values_per_token
    return 2 * multiply_adds, weights * peak.weight_bytes + kv_values * peak.kv_bytes


def _utilization(
    results: Results, model: ModelShape | None, peak: Peak | None
) -> dict[str, float | None]:
    # Steps can outlast the last finish, when they serve requests that are then cancelled.
    span_s = float(np.nanmax(results.requests["ended_s"])) * len(results.replica_ends)
    busy = _ratio(int(results.plan_durations_ns().sum()) / NS_PER_S, span_s)
    if model is None or peak is None:
        return {"busy": busy, "compute": None, "bandwidth": None}
    total_flops = 0.0
    total_bytes = 0.0
    for plans in results.plan_pieces():
        steps = plans["steps"]
        # A plan's contexts grow evenly, so its average step stands for all of them.
        average = plans | contexts_after(plans, (steps - 1) / 2)
        step_flops, step_bytes = useful_work(average, model, peak)
        total_flops += float((step_flops * steps).sum())
        total_bytes += float((step_bytes * steps).sum())
    return {
        "busy": busy,
        "compute": _ratio(total_flops / peak.flops_per_s, span_s),
        "bandwidth": _ratio(total_bytes / peak.bytes_per_s, span_s),
    }


def _ratio(amount: float, whole: float) -> float:
    return amount / whole if whole else 0.0
