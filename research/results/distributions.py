"""The statistics that a summary gives."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from research.clock import NS_PER_S

STATISTICS = ("mean", "p50", "p90", "p99", "max")
PERCENTILES = (50, 90, 99, 100)  # the statistics after the mean
BINS = 1 << 16
VALUES_PER_PIECE = 1 << 16  # few enough to stay in the processor's cache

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
    # Interpolate between neighbouring ranks, as `np.percentile` does.
    ranks = np.divide(PERCENTILES, 100) * (total - 1)
    below, above = _at_ranks(values_ns, counts, np.array([np.floor(ranks), np.ceil(ranks)]))
    statistics_ns = [mean_ns, *(below + (above - below) * (ranks % 1))]
    return {name: float(ns) / NS_PER_S for name, ns in zip(STATISTICS, statistics_ns, strict=True)}


def _at_ranks(values: NDArray[Any], counts: NDArray[Any], ranks: NDArray[Any]) -> NDArray[Any]:
    """The value at each rank, from 0.

    Sorting millions of values is slow, so they go into bins, and only the bins that hold a rank
    are sorted. The bins are narrowest where the values are small, as most are.
    """
    scale = (BINS - 1) ** 2 / max(values.max(), 1)
    bins = np.empty(len(values), np.uint16)
    in_bin = np.zeros(BINS, np.int64)
    for start in range(0, len(values), VALUES_PER_PIECE):
        piece = slice(start, start + VALUES_PER_PIECE)
        bins[piece] = np.sqrt(np.maximum(values[piece], 0) * scale)
        np.add.at(in_bin, bins[piece], counts[piece])

    is_wanted = np.zeros(BINS, bool)
    bin_of_rank = np.searchsorted(in_bin.cumsum(), ranks, "right")
    is_wanted[bin_of_rank] = True
    kept = np.flatnonzero(is_wanted[bins])
    kept = kept[np.argsort(values[kept])]
    left_out_below = np.where(is_wanted, 0, in_bin).cumsum()[bin_of_rank]
    places = np.searchsorted(counts[kept].cumsum(), ranks - left_out_below, "right")
    return np.asarray(values[kept[places]])


def ratio(amount: float, whole: float) -> float:
    """A rate or a share, which is 0 if there is nothing to divide by."""
    return amount / whole if whole else 0.0
