"""How far a prediction is from a measurement, and fitting the constants that bring it closer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from experiments.accuracy.measurements import METRICS, Measurement
from research.errors import InputError
from research.results.tables import Table
from simulator.cost.profile import Profile

# A change in each constant that is small, but well above the simulation's own roughness.
NUDGES = {
    "kernel_scale": 0.02,
    "step_s": 3e-4,
    "row_s": 5e-6,
    "frontend_s": 1e-2,
    "frontend_token_s": 1e-5,
}
# TTFT is the noisiest, and under load a small error in step time is multiplied in it.
WEIGHTS = {"ttft_s": 0.25, "tpot_s": 1.0, "e2e_s": 1.0}
STATISTICS: dict[str, Callable[[Any], Any]] = {
    "mean": np.mean,
    "p50": np.median,
    "p99": lambda x: np.percentile(x, 99),
}


def score(measured: Table, predicted: Table) -> dict[str, Any]:
    """For each metric: both sides' statistics with the relative error, and the mean absolute error per request."""
    scores: dict[str, Any] = {}
    for name in METRICS:
        real, ours = measured[name], predicted[name]
        if np.isnan(real).all() or np.isnan(ours).all():
            continue
        per_request = len(real) == len(ours)
        scores[name] = {}
        for statistic in STATISTICS if per_request else ["mean"]:
            a, b = (
                float(STATISTICS[statistic](values[~np.isnan(values)])) for values in (real, ours)
            )
            scores[name][statistic] = {
                "measured": a,
                "predicted": b,
                "error": b / a - 1 if a else None,
            }
        if per_request:
            scores[name]["per_request"] = {
                "error": float(np.nanmean(np.abs(ours / np.where(real > 0, real, np.nan) - 1)))
            }
    return scores


def mean_errors(measurements: Sequence[Measurement], profile: Profile) -> dict[str, float]:
    """The absolute error of each metric's mean, averaged over the runs."""
    scores = [score(each.measured, each.predict(profile)) for each in measurements]
    return {
        name: round(float(np.mean([abs(each[name]["mean"]["error"]) for each in scores])), 4)
        for name in METRICS
    }


def fit_overheads(
    profile: Profile, measurements: Sequence[Measurement], names: Sequence[str]
) -> Profile:
    """Gauss-Newton on the log errors of the means. They are nearly linear in the constants, so one Jacobian serves."""
    from scipy.optimize import lsq_linear

    if not names or not set(names) <= set(NUDGES):
        raise InputError(
            f"calibrate.fit must be a list of some of {', '.join(NUDGES)}, not {list(names)}"
        )
    nudges = np.array([NUDGES[name] for name in names])
    least = np.array([0.1 if name == "kernel_scale" else 0 for name in names])

    def with_values(values: Any) -> Profile:
        constants = {
            name: float(f"{value:.4g}")
            for name, value in zip(names, np.maximum(values, least), strict=True)
        }
        return replace(profile, overheads=replace(profile.overheads, **constants))

    def residuals(values: Any) -> Any:
        scores = [score(each.measured, each.predict(with_values(values))) for each in measurements]
        return np.array(
            [
                WEIGHTS[name] * np.log1p(each[name]["mean"]["error"])
                for each in scores
                for name in each
            ]
        )

    values = np.array([getattr(profile.overheads, name) for name in names], dtype=float)
    errors = residuals(values)
    jacobian = np.column_stack([residuals(values + nudge) - errors for nudge in np.diag(nudges)])
    # A slight pull toward the present values settles constants that the runs cannot tell apart.
    system = np.vstack([jacobian, 1e-3 * np.eye(len(names))])
    for _ in range(5):
        move = lsq_linear(
            system, -np.pad(errors, (0, len(names))), ((least - values) / nudges, np.inf)
        ).x
        if (
            np.abs(move).max() < 0.05
            or (after := residuals(values + move * nudges)) @ after >= errors @ errors
        ):
            break
        values, errors = values + move * nudges, after
    fitted = [*profile.fitted_runs, *(each.fingerprint for each in measurements)]
    return replace(with_values(values), fitted_runs=list(dict.fromkeys(fitted)))
