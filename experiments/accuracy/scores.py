"""How far a prediction is from a measurement, and fitting the constants that bring it closer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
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

# A change in each constant that is small, but well above the simulation's own roughness.
NUDGES = {
    "kernel_scale": 0.02,
    "full_load_scale": 0.1,
    "host_s": 4e-4,
    "host_row_s": 1e-5,
    "launch_s": 6e-5,
    "graph_launch_s": 5e-5,
    "step_s": 3e-4,
    "row_s": 5e-6,
    "frontend_s": 1e-2,
    "frontend_token_s": 1e-5,
}
MIN_SCALE = 0.1  # the other constants may fall to 0
# TTFT is the noisiest, and under load a small error in step time is multiplied in it.
WEIGHTS = {"ttft_s": 0.25, "tpot_s": 1.0, "e2e_s": 1.0}
# A slight pull toward the present values settles constants that the runs cannot tell apart.
PULL_PER_NUDGE = 1e-3
MAX_EVALUATIONS = 12  # each one simulates every run
TOLERANCE = 2e-3  # it ends the fit at a step of a few hundredths of a nudge
# The solver counts in nudges, and the present values lie here on each axis. Its first step is no
# longer than its distance from zero, so from zero it would not get away.
ORIGIN = 10.0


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


def fit_overheads(
    profile: Profile, measurements: Sequence[Measurement], names: Sequence[str]
) -> Profile:
    """Returns the profile with the named constants fitted to the runs' mean latencies."""
    from scipy.optimize import least_squares

    nudges = np.array([NUDGES[name] for name in names])
    lowest = np.array([MIN_SCALE if name.endswith("_scale") else 0.0 for name in names])
    start = np.maximum([getattr(profile.overheads, name) for name in names], lowest)

    def profile_at(point: Any) -> Profile:
        moves = np.round(point - ORIGIN, 2)  # the solver stays a hair inside its bounds
        values = np.maximum(start + moves * nudges, lowest)
        rounded = [float(f"{value:.4g}") for value in values]
        constants = dict(zip(names, rounded, strict=True))
        return replace(profile, overheads=replace(profile.overheads, **constants))

    def residuals(point: Any) -> Any:
        pull = PULL_PER_NUDGE * (point - ORIGIN)
        return np.concatenate([log_errors(measurements, profile_at(point)), pull])

    # The errors are nearly linear in the constants, so one Jacobian serves for the whole fit.
    origin = np.full(len(names), ORIGIN)
    at_origin = residuals(origin)
    slopes = [residuals(origin + nudge) - at_origin for nudge in np.eye(len(names))]
    solution = least_squares(
        residuals,
        origin,
        jac=lambda point: np.column_stack(slopes),
        bounds=(origin - (start - lowest) / nudges, np.inf),
        xtol=TOLERANCE,
        max_nfev=MAX_EVALUATIONS,
    )
    fitted_runs = [*profile.fitted_runs, *(each.fingerprint for each in measurements)]
    return replace(profile_at(solution.x), fitted_runs=list(dict.fromkeys(fitted_runs)))


def log_errors(measurements: Sequence[Measurement], profile: Profile) -> list[float]:
    """Returns the weighted log error of each mean of each run."""
    errors = []
    for each in measurements:
        for metric, scored in score(each.measured, each.predict(profile)).items():
            errors.append(WEIGHTS[metric] * np.log1p(scored["mean"]["error"]))
    return errors
