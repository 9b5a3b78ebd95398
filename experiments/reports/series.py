"""A run over time, as averages in equal bins of its own clock.

Each quantity is first totalled up to every edge of the bins. The difference between two edges,
over the width of the bin, is then its average there.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from experiments.folder import RunFolder
from experiments.reports.wording import Summary
from research.models.reading import stored_model
from research.results.history import Table
from research.results.window import time_since
from research.results.work import Peak, useful_work

BINS = 120
SHORTEST_RUN_S = 1e-9  # so that the bins have a width even if no time passed
TOKEN_RATES = ("prefill_tokens_per_s", "decode_tokens_per_s", "padding_tokens_per_s")


def time_series(run: RunFolder, requests: Table) -> Table:
    """Returns `time_s`, the middle of each bin, and a column for each quantity.

    Counts are summed over a cluster's replicas, and shares averaged. A run that saw no steps has
    only `in_flight`.
    """
    end_s = max(float(requests["ended_s"].max()), SHORTEST_RUN_S)
    edges, bin_s = np.linspace(0, end_s, BINS + 1, retstep=True)
    each_once = np.ones(len(requests["id"]))
    in_flight = time_since(requests["arrival_s"], edges, each_once)
    in_flight -= time_since(requests["ended_s"], edges, each_once)
    if run.summary["steps"] is None:
        totals = {"in_flight": in_flight}
    else:
        totals = _step_totals(run, edges)
        totals["waiting"] = in_flight - totals["running"]
    averages = {name: np.maximum(np.diff(total) / bin_s, 0) for name, total in totals.items()}
    return {"time_s": (edges[1:] + edges[:-1]) / 2, **averages}


def _step_totals(run: RunFolder, edges: NDArray[Any]) -> Table:
    """Returns what the steps add up to at each edge.

    A step that straddles bins is shared between them, so that short runs do not flicker.
    """
    totals = {name: np.zeros_like(edges) for name in ("running", "kv_use", "busy", *TOKEN_RATES)}
    for steps in _steps_by_replica(run):
        times = _interleave(steps["start_s"], steps["end_s"])
        for name, amounts in _step_amounts(steps, run.summary).items():
            at_ends = np.cumsum(amounts)
            at_starts = np.concatenate([[0], at_ends[:-1]])
            at_edges = np.interp(edges, times, _interleave(at_starts, at_ends))
            totals[name] = totals.get(name, 0) + at_edges
    return totals


def _step_amounts(steps: Table, summary: Summary) -> Table:
    """Returns what each step adds to each quantity's total."""
    about = summary["run"]
    replicas = len(summary["replicas"]) or 1
    duration_s = steps["end_s"] - steps["start_s"]
    amounts = {
        "running": steps["running"] * duration_s,
        "busy": duration_s / replicas,
        "kv_use": steps["kv_blocks"] / about["kv_blocks"] * duration_s / replicas,
    }
    for rate in TOKEN_RATES:
        amounts[rate] = steps[rate.removesuffix("_per_s")]
    if about["peak"]:
        peak = Peak(**about["peak"])
        flops, bytes_moved = useful_work(steps, stored_model(about["model_shape"]), peak)
        amounts["compute"] = flops / peak.flops_per_s / replicas
        amounts["bandwidth"] = bytes_moved / peak.bytes_per_s / replicas
    return amounts


def _steps_by_replica(run: RunFolder) -> Iterator[Table]:
    """Yields the steps in pieces that are each of one replica, and so never overlap in time."""
    for steps in run.steps():
        replica = steps["replica"]
        changes = np.flatnonzero(np.diff(replica)) + 1
        for start, stop in pairwise([0, *changes, len(replica)]):
            yield {name: values[start:stop] for name, values in steps.items()}


def _interleave(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    return np.column_stack([first, second]).ravel()
