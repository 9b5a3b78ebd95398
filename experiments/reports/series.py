"""A run over time, as averages in equal bins of its own clock."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from experiments.folder import RunFolder
from research.models.shape import ModelShape
from research.results.metrics import Peak, useful_work
from research.results.tables import Table

BINS = 120


def time_series(run: RunFolder, requests: Table) -> Table:
    """Counts are summed over a cluster's replicas, and shares averaged."""
    edges = np.linspace(0, max(float(requests["ended_s"].max()), 1e-9), BINS + 1)
    present = _time_since(requests["arrival_s"], edges) - _time_since(requests["ended_s"], edges)
    if run.summary["steps"] is None:
        totals = {"in_flight": present}
    else:
        totals = _step_totals(run, edges)
        totals["waiting"] = present - totals["running"]
    rates = {name: np.maximum(np.diff(total) / edges[1], 0) for name, total in totals.items()}
    return {"time_s": (edges[1:] + edges[:-1]) / 2, **rates}


def _step_totals(run: RunFolder, edges: NDArray[Any]) -> Table:
    """Up to each edge. A step that straddles bins is shared between them, so short runs do not flicker."""
    about, replicas = run.summary["run"], len(run.summary["replicas"]) or 1
    peak = about["peak"] and Peak(**about["peak"])
    totals: dict[str, Any] = dict.fromkeys(
        ("running", "kv_use", "busy", "prefill_tokens_per_s"), np.zeros(BINS + 1)
    )
    totals |= dict.fromkeys(("decode_tokens_per_s", "padding_tokens_per_s"), np.zeros(BINS + 1))
    for steps in _by_replica(run):
        duration = steps["end_s"] - steps["start_s"]
        shares = {"busy": duration, "kv_use": steps["kv_blocks"] / about["kv_blocks"] * duration}
        if peak:
            flops, moved = useful_work(steps, ModelShape(**about["model_shape"]), peak)
            shares |= {"compute": flops / peak.flops_per_s, "bandwidth": moved / peak.bytes_per_s}
        amounts = {"running": steps["running"] * duration} | {
            name: each / replicas for name, each in shares.items()
        }
        amounts |= {
            f"{kind}_tokens_per_s": steps[f"{kind}_tokens"]
            for kind in ("prefill", "decode", "padding")
        }
        times = np.column_stack([steps["start_s"], steps["end_s"]]).ravel()
        for name, amount in amounts.items():
            so_far = np.repeat(np.cumsum(amount), 2)
            totals[name] = totals.get(name, 0) + np.interp(
                edges, times, np.concatenate([[0], so_far[:-1]])
            )
    return totals


def _by_replica(run: RunFolder) -> Iterator[Table]:
    """Pieces in which the steps follow each other."""
    for steps in run.steps():
        cuts = [0, *(np.flatnonzero(np.diff(steps["replica"])) + 1), len(steps["replica"])]
        for first, last in pairwise(cuts):
            yield {name: values[first:last] for name, values in steps.items()}


def _time_since(moments: NDArray[Any], edges: NDArray[Any]) -> NDArray[Any]:
    """At each edge, the time since each of the moments before it, summed."""
    moments = np.sort(moments)
    count = np.searchsorted(moments, edges)
    return count * edges - np.concatenate([[0], np.cumsum(moments)])[count]  # type: ignore[no-any-return]
