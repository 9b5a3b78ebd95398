"""Least squares for curves, with held-out error."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simulator.cost.profile import Curve

Curves = dict[str, Curve]
Floats = NDArray[np.float64]
FOLDS = 5


def knots(x: Iterable[float] = (0,), *, scales: bool = False) -> Curve:
    """A curve still to be fitted."""
    return Curve(sorted(set(x)), None, scales)


def fit(
    blank: Curves,
    predict: Callable[[Curves], Iterable[Any]],
    seconds: Sequence[float] | Floats,
    groups: Sequence[Any] | None = None,
    *,
    floor_s: float = 0.0,
    expected_s: Sequence[float] | None = None,
) -> tuple[Curves, float]:
    """Fills in the curves so that `predict` gives `seconds`. Returns them and the held-out mean relative error.

    Values cannot be negative, so more work never predicts less time. Errors are relative, but to at least `floor_s`:
    a kernel that is a small part of any step should not outweigh one that is most of it. Cross-validation holds
    out a fifth of the `groups` at a time, or of the rows. Given `expected_s`, errors are relative to that instead.
    """
    sizes = [len(curve.x) for curve in blank.values()]
    parts = np.split(np.eye(sum(sizes)), np.cumsum(sizes)[:-1])
    units = {
        name: Curve(curve.x, part, curve.scales)
        for (name, curve), part in zip(blank.items(), parts, strict=True)
    }
    design, measured = np.array(list(predict(units))), np.asarray(seconds, dtype=float)
    weights = 1 / np.maximum(measured if expected_s is None else expected_s, floor_s)

    _, group = np.unique(
        np.arange(len(measured)) if groups is None else [str(g) for g in groups],
        return_inverse=True,
    )
    fold = np.random.default_rng(0).permutation(group.max() + 1)[group] % FOLDS
    held_out = np.empty_like(measured)
    for k in np.unique(fold):
        train = fold != k
        held_out[~train] = design[~train] @ _solve(design[train], measured[train], weights[train])

    values = _solve(design, measured, weights)
    used = np.abs(design).sum(axis=0) > 0
    fitted = {}
    for (name, curve), part in zip(blank.items(), parts, strict=True):
        # A knot with no measurement near it is dropped, and its neighbours span the gap.
        kept = [
            (x, y) for x, y, seen in zip(curve.x, part @ values, part @ used, strict=True) if seen
        ]
        if any(y for _, y in kept):
            fitted[name] = Curve(
                [x for x, _ in kept], [float(f"{y:.4g}") for _, y in kept], curve.scales
            )
    return fitted, round(float(np.mean(np.abs(held_out / measured - 1))), 4)


def _solve(design: Floats, measured: Floats, weights: Floats) -> Floats:
    from scipy.optimize import nnls

    system = np.column_stack([design, measured]) * weights[:, None]
    norms = np.linalg.norm(system, axis=0)
    norms[norms == 0] = 1
    reduced: Any = np.linalg.qr(
        system / norms, mode="r"
    )  # the same problem, with one row per unknown
    solution: Floats = nnls(reduced[:, :-1], reduced[:, -1], maxiter=100 * len(norms))[0]
    return np.asarray(solution * norms[-1] / norms[:-1])
