"""The numbers of `summary.json`. The definitions follow vLLM's serving benchmark, so that figures compare."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from research.clock import NS_PER_S
from research.models.shape import ModelShape
from research.results.record import ENDINGS
from research.results.tables import LATENCY_PARTS, PLANS_PER_CHUNK, Results, Table

STATISTICS = ("mean", "p50", "p90", "p99", "max")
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
    itl_s = weighted_distribution(*results.token_gaps())  # first, while little else takes memory
    requests, plans = results.requests, results.plans
    finished = requests["status"] == "finished"
    duration_s = float(np.nanmax(requests["finished_s" if finished.any() else "ended_s"]))

    def total(column: str) -> int:
        return int(plans[column] @ plans["steps"])

    overall = summarize_requests(requests, duration_s)
    absences = Counter(absence.how for absence in results.record.absences)
    admitted_prompt = int(
        requests["prompt_tokens"][finished | ~np.isnan(requests["scheduled_s"])].sum()
    )
    cached = int(requests["cached_tokens"].sum())
    tokens = overall["tokens"]
    tokens |= {
        "computed": total("prefill_tokens") + total("decode_tokens"),
        "cached": cached,
        "padding": total("padding_tokens"),
    }
    return overall | {
        "itl_s": itl_s,
        "duration_s": duration_s,
        "steps": results.record.steps,
        "preemptions": int(requests["preemptions"].sum()),
        "swaps": absences["swapped"],
        "kv_transfers": absences["transfer"],
        "padding_share": _ratio(tokens["padding"], tokens["padding"] + tokens["computed"]),
        "cache_hit_rate": _ratio(cached, admitted_prompt),
        "utilization": _utilization(results, model, peak),
        "mean_latency_parts_s": {
            part[:-2]: distribution(requests[part][finished])["mean"] for part in LATENCY_PARTS
        },
        "tiers": _by_group(requests, "tier", duration_s),
        "tenants": _by_group(requests, "tenant", duration_s),
        "replicas": _by_replica(results, duration_s),
        "fairness": fairness(requests),
        "overloaded": open_loop and queue_grows(requests),
        "unfinished": _unfinished(requests),
        "used_oracle": results.record.used_oracle,
    }


def summarize_requests(requests: Table, duration_s: float) -> dict[str, Any]:
    """Latencies are those of finished requests. The others count against SLO attainment."""
    status = requests["status"]
    finished = status == "finished"
    output, met = int(requests["output_tokens"][finished].sum()), int(requests["met_slo"].sum())
    return {
        "requests": {"submitted": len(status)}
        | {end: int((status == end).sum()) for end in ENDINGS},
        "tokens": {"prompt": int(requests["prompt_tokens"][finished].sum()), "output": output},
        **{
            name: distribution(requests[name][finished])
            for name in ("ttft_s", "tpot_s", "e2e_s", "queue_s")
        },
        "output_tokens_per_s": _ratio(output, duration_s),
        "requests_per_s": _ratio(int(finished.sum()), duration_s),
        "goodput_per_s": _ratio(met, duration_s),
        "slo_attainment": _ratio(met, len(status)),
    }


def distribution(values: NDArray[Any]) -> Distribution:
    values = values[~np.isnan(values)]
    if not len(values):
        return dict.fromkeys(STATISTICS)
    return dict(
        zip(
            STATISTICS,
            map(float, [values.mean(), *np.percentile(values, [50, 90, 99, 100])]),
            strict=True,
        )
    )


def weighted_distribution(values_ns: NDArray[np.int64], counts: NDArray[np.int64]) -> Distribution:
    """`distribution` of each value repeated `counts` times, without repeating them."""
    if not (total := int(counts.sum())):
        return dict.fromkeys(STATISTICS)
    mean = int(values_ns @ counts) / total
    order = np.argsort(values_ns)
    seen = counts[order]
    seen.cumsum(out=seen)
    ranks = np.array([0.5, 0.9, 0.99, 1]) * (total - 1)
    below, above = (
        values_ns[order[np.searchsorted(seen, rank, "right")]]
        for rank in (ranks // 1, -(-ranks // 1))
    )
    quantiles = below + (above - below) * (ranks % 1)
    return {
        name: float(value) / NS_PER_S
        for name, value in zip(STATISTICS, [mean, *quantiles], strict=True)
    }


def fairness(requests: Table) -> float | None:
    """Jain's index of the service that tenants got (prompt + 2 x output) until the first of them had no work left.

    Over a whole run every tenant gets what it asked for, whatever the policy.
    """
    groups = list(_groups(requests["tenant"]).values())
    if len(groups) < 2:
        return None
    cutoff = min(requests["ended_s"][rows].max() for rows in groups)
    service = (requests["prompt_tokens"] + 2.0 * requests["output_tokens"]) * (
        requests["finished_s"] <= cutoff
    )
    served = np.array([service[rows].sum() for rows in groups])
    return float(served.sum() ** 2 / (len(served) * (served**2).sum())) if served.any() else None


def queue_grows(requests: Table) -> bool:
    """Whether arrivals found an ever longer queue, as they do when work comes faster than it is done."""
    arrived = np.sort(requests["arrival_s"])
    if len(arrived) < 20 or arrived[-1] == arrived[0]:
        return False
    # After a hand-off, a request queues once more, for room on its decode replica.
    waited_s = requests["queue_s"] + requests["stall_s"] * ~np.isnan(requests["prefill_replica"])
    waited_s = np.where(
        np.isnan(waited_s), np.nan_to_num(requests["ttft_s"]), waited_s
    )  # all that a client can see
    started = np.sort(requests["arrival_s"] + waited_s)
    waiting = np.arange(len(arrived)) - np.searchsorted(started, arrived)
    first, _, third, last = quarters = [part.mean() for part in np.array_split(waiting, 4)]
    # At 2% over capacity, 2% of arrivals add to the queue. A burst that drains again does not count.
    return bool(
        last - first > max(0.02 * 0.75 * len(arrived), 3)
        and last == max(quarters)
        and third > first
    )


def _unfinished(requests: Table) -> dict[str, int]:
    """For each way of not finishing, the first request that went that way with its reason, and how many did."""
    rows = np.flatnonzero(requests["status"] != "finished")
    statuses, first, counts = np.unique(
        requests["status"][rows], return_index=True, return_counts=True
    )
    return {
        f"request {requests['id'][row]} ({status.replace('_', ' ')}): {requests['reason'][row]}": int(
            count
        )
        for status, row, count in zip(statuses, rows[first], counts, strict=True)
    }


def _groups(labels: NDArray[Any]) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {}
    if (labels != labels[0]).any():
        for row, label in enumerate(labels):
            groups.setdefault(label, []).append(row)
    return dict(sorted(groups.items()))


def _by_group(requests: Table, column: str, duration_s: float) -> dict[str, Any]:
    """Empty when there is only one group."""
    return {
        label: summarize_requests(
            {name: values[rows] for name, values in requests.items()}, duration_s
        )
        for label, rows in _groups(requests[column]).items()
    }


def _by_replica(results: Results, duration_s: float) -> dict[str, Any]:
    """Empty for one replica. A request that was handed off counts on both of its replicas."""
    requests, steps = results.requests, np.diff(results.replica_ends, prepend=0)
    if len(steps) == 1:
        return {}
    columns = (
        "status",
        "prompt_tokens",
        "output_tokens",
        "met_slo",
        "ttft_s",
        "tpot_s",
        "e2e_s",
        "queue_s",
    )
    span_s, replicas = float(requests["ended_s"].max()), {}
    for index, busy_ns in enumerate(results.busy_ns()):
        rows = np.flatnonzero(
            (requests["replica"] == index) | (requests["prefill_replica"] == index)
        )
        replicas[str(index)] = summarize_requests(
            {name: requests[name][rows] for name in columns}, duration_s
        )
        replicas[str(index)] |= {
            "steps": int(steps[index]),
            "busy": _ratio(float(busy_ns) / NS_PER_S, span_s),
        }
    return replicas


def useful_work(steps: Table, model: ModelShape, peak: Peak) -> tuple[NDArray[Any], NDArray[Any]]:
    """The FLOPs and bytes that each step could not do without. Padding's share of a step is left out."""
    tokens = steps["prefill_tokens"] + steps["decode_tokens"]
    real = tokens / np.maximum(tokens + steps["padding_tokens"], 1)
    head = float(model.vocab * model.hidden)
    attention = 2.0 * model.layers * model.heads * model.head_dim * steps["attention_pairs"] * real
    flops = 2 * (float(model.layer_weights) * tokens + head * steps["logits"] + attention)
    weights = float(model.layer_weights) * (tokens > 0) + head * (steps["logits"] > 0)
    kv_values = steps["context_tokens"] * real * model.kv_values_per_token
    return flops, weights * peak.weight_bytes + kv_values * peak.kv_bytes


def _utilization(
    results: Results, model: ModelShape | None, peak: Peak | None
) -> dict[str, float | None]:
    # Steps can outlast the last finish, when they serve requests that are then cancelled.
    span_s = float(np.nanmax(results.requests["ended_s"])) * len(results.replica_ends)
    shares: dict[str, float | None] = {
        "busy": _ratio(int(results.plan_durations_ns().sum()) / NS_PER_S, span_s)
    }
    if model is None or peak is None:
        return shares | {"compute": None, "bandwidth": None}
    flops = moved = 0.0
    for at in range(0, len(results.plans["steps"]), PLANS_PER_CHUNK):
        plans = {name: values[at : at + PLANS_PER_CHUNK] for name, values in results.plans.items()}
        growth = (
            (plans["steps"] - 1) / 2 * plans["decode_tokens"]
        )  # from a plan's first step to its average one
        average = plans | {
            name: plans[name] + growth for name in ("context_tokens", "attention_pairs")
        }
        work = useful_work(average, model, peak)
        flops, moved = (
            flops + float((work[0] * plans["steps"]).sum()),
            moved + float((work[1] * plans["steps"]).sum()),
        )
    return shares | {
        "compute": _ratio(flops / peak.flops_per_s, span_s),
        "bandwidth": _ratio(moved / peak.bytes_per_s, span_s),
    }


def _ratio(amount: float, whole: float) -> float:
    return amount / whole if whole else 0.0
