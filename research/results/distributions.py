"""The statistics that a summary gives."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from research.clock import NS_PER_S

STATISTICS = ("mean", "p50", "p90", "p99", "max")
PERCENTILES = (50, 90, 99, 100)  # the statistics after the mean

Distribution = dict[str, float | None]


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


def ratio(amount: float, whole: float) -> float:
    """A rate or a share, which is 0 if there is nothing to divide by."""
    return amount / whole if whole else 0.0
