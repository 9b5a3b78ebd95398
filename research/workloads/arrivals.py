"""When the requests of an open-loop workload arrive."""

import numpy as np
from numpy.typing import NDArray

from research.errors import InputError
from research.workloads.settings import Traffic
from research.workloads.synthetic import stream

COLLAPSED = 1e-9  # a span of arrivals, in mean gaps


def arrival_times_s(
    count: int, traffic: Traffic, own_s: NDArray[np.float64] | None, seed: int
) -> NDArray[np.float64]:
    """The times of `count` arrivals. `own_s` is a trace's own, if it has any.

    A trace keeps its pattern, stretched to any `rate`, unless the settings name another.
    """
    rate = traffic.rate
    names_pattern = traffic.arrivals is not None or traffic.end_rate is not None
    if own_s is not None and own_s.max() > 0:
        own_rate = (count - 1) / own_s.max()
        if not names_pattern:
            return own_s if rate is None else own_s * (own_rate / rate)
        rate = rate or own_rate
    if traffic.arrivals == "all_at_once" or (rate is None and not names_pattern):
        return np.zeros(count)
    if rate is None:
        raise InputError("workload.rate must be set for these arrivals")

    at_unit_rate = _at_unit_rate(count, traffic, seed)
    if traffic.end_rate is None or traffic.end_rate == rate or count == 1:
        return at_unit_rate / rate
    # With the rate linear in time, the count so far is quadratic in it: solve for the time.
    slope = (traffic.end_rate**2 - rate**2) / (2 * at_unit_rate[-1])
    squared_rates = np.maximum(rate**2 + 2 * slope * at_unit_rate, 0)  # rounding can pass 0
    return np.asarray(2 * at_unit_rate / (rate + np.sqrt(squared_rates)))


def _at_unit_rate(count: int, traffic: Traffic, seed: int) -> NDArray[np.float64]:
    if traffic.arrivals == "uniform":
        gaps = np.ones(count)
    else:
        # Poisson arrivals are gamma arrivals with a variance of 1.
        variance = traffic.burstiness**2 if traffic.arrivals == "gamma" else 1.0
        gaps = stream(seed, "arrivals").gamma(1 / variance, variance, count)
    times = np.asarray(np.cumsum(gaps) - gaps[0])
    if count > 1 and times[-1] < COLLAPSED:
        raise InputError(
            f"with workload.burstiness={traffic.burstiness:g}, all {count:,} arrivals fall in one "
            "instant, so they have no rate; lower it, or raise workload.requests"
        )
    return times
