"""The statistics that a summary gives."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from research.clock import NS_PER_S

STATISTICS = ("mean", "p50", "p90", "p99", "max")
PERCENTILES = (50, 90, 99, 100)  # the statistics after the mean
BINS = 1 << 16

Distribution = dict[str, float | None]


class Weighted(NamedTuple):
    values_ns: NDArray[np.int64]
    counts: NDArray[np.int64]  # how often each occurred


def distribution(values: NDArray[Any]) -> Distribution:
    """The `STATISTICS` of the values that are not NaN. Each is None if there are no such values."""
    values = values[~np.isnan(values)]
    if not len(values):
        return dict.fromkeys(STATISTICS)
    statistics = [values.mean(), *np.percentile(values, PERCENTILES)]
    return {name: float(value) for name, value in zip(STATISTICS, statistics, strict=True)}


def weighted_distribution(pieces: Callable[[], Iterable[Weighted]]) -> Distribution:
    """The `distribution`, in seconds, of each value taken `counts` times, without repeating any.

    There may be too many to hold or to sort, so it goes through the pieces twice: to count them
    into bins, and then to sort the few bins that hold a percentile.
    """
    in_bin = np.zeros(BINS, np.int64)
    sum_ns = 0
    for values_ns, counts in pieces():
        np.add.at(in_bin, _bins(values_ns), counts)
        sum_ns += int(values_ns @ counts)
    total = int(in_bin.sum())
    if not total:
        return dict.fromkeys(STATISTICS)
    # Interpolate between neighbouring ranks, as `np.percentile` does.
    ranks = np.divide(PERCENTILES, 100) * (total - 1)
    below, above = _at_ranks(pieces(), in_bin, np.array([np.floor(ranks), np.ceil(ranks)]))
    statistics_ns = [sum_ns / total, *(below + (above - below) * (ranks % 1))]
    return {name: float(ns) / NS_PER_S for name, ns in zip(STATISTICS, statistics_ns, strict=True)}


def _bins(values: NDArray[np.int64]) -> NDArray[Any]:
    """A float's leading bits rise with it, and make bins that are each under 0.4% wide."""
    return np.maximum(values, 0).astype(np.float32).view(np.int32) >> 15


def _at_ranks(
    pieces: Iterable[Weighted], in_bin: NDArray[Any], ranks: NDArray[Any]
) -> NDArray[Any]:
    """The value at each rank, from 0."""
    bin_of_rank = np.searchsorted(in_bin.cumsum(), ranks, "right")
    is_wanted = np.zeros(BINS, bool)
    is_wanted[bin_of_rank] = True
    kept = []
    for piece in pieces:
        rows = np.flatnonzero(is_wanted[_bins(piece.values_ns)])
        kept.append([piece.values_ns[rows], piece.counts[rows]])
    values, counts = np.hstack(kept)
    order = np.argsort(values)
    left_out_below = np.where(is_wanted, 0, in_bin).cumsum()[bin_of_rank]
    places = np.searchsorted(counts[order].cumsum(), ranks - left_out_below, "right")
    return np.asarray(values[order[places]])


def ratio(amount: float, whole: float) -> float:
    """A rate or a share, which is 0 if there is nothing to divide by."""
    return amount / whole if whole else 0.0
