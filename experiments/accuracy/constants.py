"""Fits a profile's constants to the mean latencies of a few runs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from experiments.accuracy.measurements import Measurement
from experiments.accuracy.scores import score
from simulator.cost.profile import Profile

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
