"""How far a prediction is from a measurement."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from experiments.accuracy.measurements import METRICS, Measurement
from research.results.history import Table
from simulator.cost.profile import Profile

STATISTICS: dict[str, Callable[[Any], Any]] = {
    "mean": np.mean,
    "p50": np.median,
    "p99": partial(np.percentile, q=99),
}


def score(measured: Table, predicted: Table) -> dict[str, Any]:
    """Returns, for each metric that both sides have, their statistics and the relative errors.

    If only a mean was measured, only the mean is compared.
    """
    scores = {}
    for metric in METRICS:
        real = measured[metric]
        simulated = predicted[metric]
        if len(real) == len(simulated):  # a request that was not measured is there for its load
            simulated = np.where(np.isnan(real), np.nan, simulated)
        if (real > 0).any() and not np.isnan(simulated).all():
            scores[metric] = _score_metric(real, simulated)
    return scores


def _score_metric(measured: Any, predicted: Any) -> dict[str, Any]:
    if len(measured) != len(predicted):
        return {"mean": _compare("mean", measured, predicted)}
    scores = {statistic: _compare(statistic, measured, predicted) for statistic in STATISTICS}
    errors = predicted / np.where(measured > 0, measured, np.nan) - 1
    return scores | {"per_request": {"error": float(np.nanmean(np.abs(errors)))}}


def _compare(statistic: str, measured: Any, predicted: Any) -> dict[str, float | None]:
    of = STATISTICS[statistic]
    real = float(of(measured[~np.isnan(measured)]))
    simulated = float(of(predicted[~np.isnan(predicted)]))
    error = simulated / real - 1 if real else None
    return {"measured": real, "predicted": simulated, "error": error}


def absolute_errors(measurements: Sequence[Measurement], profile: Profile) -> Table:
    """Returns the absolute error of each metric's mean, in each run."""
    scores = [score(each.measured, each.predict(profile)) for each in measurements]
    return {name: np.abs([each[name]["mean"]["error"] for each in scores]) for name in METRICS}
