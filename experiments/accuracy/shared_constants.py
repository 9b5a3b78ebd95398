"""Fits one set of constants to the runs of many models and GPUs, and to parts of those runs.

Simulating them all takes a minute, and each fit that leaves a group out would need that many
times. But the errors are nearly linear in the constants, so each run is simulated once for each
constant, and every fit is then a linear one.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from experiments.accuracy.constants import NUDGES, log_errors
from experiments.accuracy.measurements import Measurement
from simulator.cost.profile import Overheads, Profile


class Response(NamedTuple):
    """A run's errors at the starting constants, and what a nudge of each constant adds to them."""

    run: Measurement
    errors: Any
    slopes: Any  # a row for each error, and a column for each constant


def response_of(run: Measurement, profile: Profile, names: Sequence[str]) -> Response:
    """The starting constants are the profile's."""
    errors = np.array(log_errors([run], profile))
    slopes = []
    for nudge in np.eye(len(names)):
        nudged = replace(profile, overheads=_moved(profile.overheads, names, nudge))
        slopes.append(log_errors([run], nudged) - errors)
    return Response(run, errors, np.column_stack(slopes))


def fit_shared(start: Overheads, responses: Sequence[Response], names: Sequence[str]) -> Overheads:
    """Returns the constants that suit these runs best. Large and small groups count alike."""
    from scipy.optimize import lsq_linear

    sizes = Counter(each.run.group for each in responses)
    weights = {group: size**-0.5 for group, size in sizes.items()}
    slopes = np.concatenate([each.slopes * weights[each.run.group] for each in responses])
    errors = np.concatenate([each.errors * weights[each.run.group] for each in responses])
    lowest = [-getattr(start, name) / NUDGES[name] for name in names]
    return _moved(start, names, lsq_linear(slopes, -errors, bounds=(lowest, np.inf)).x)


def _moved(start: Overheads, names: Sequence[str], nudges: Any) -> Overheads:
    constants = {}
    for name, count in zip(names, nudges, strict=True):
        value = getattr(start, name) + count * NUDGES[name]
        constants[name] = float(f"{value:.3g}")
    return replace(start, **constants)
