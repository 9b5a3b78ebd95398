"""Moves the constants that the runs determine, and leaves the others where they are.

Which requests share a step is chaotic, so single requests are not compared, but bins of them.
Bins by prompt length tell the front end from the kernels. Bins by time differ in load, which tells
the kernels from a step's fixed cost.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from experiments.accuracy.correction.replays import Part
from experiments.accuracy.measurements import METRICS
from experiments.accuracy.scores import NUDGES, WEIGHTS
from simulator.cost.profile import Overheads

MOST_BINS = 6  # of each kind, in a run
REQUESTS_PER_BIN = 8  # at least
TRIMMED = 0.125  # of a bin, at each end: a cold start or a stall is not the server's speed
NUDGED_STEP_S = 0.01  # the nudges suit steps of about this length
# A constant moves only if it makes the errors e^(PRICE / 2) times as likely. Chance and the overlap
# of bins seldom do.
PRICE = 10.0
NEGLIGIBLE_ERROR = 0.002
MOST_ROUNDS = 8  # each simulates every run once for each constant, and once or twice more
STRIDES = (1, 0.5, 0.2)  # shares of the way to a linear fit's answer
LEAST_GAIN = 1.0  # in the units of PRICE, for another round to be worth its time


def fit_constants(parts: Sequence[Part], start: Overheads, names: Sequence[str]) -> Overheads:
    """Returns `start` with some of the named constants changed, or none."""
    origin = np.array([getattr(start, name) for name in names])
    is_scale = np.array([name.endswith("_scale") for name in names])

    def constants_at(values: Any) -> Overheads:
        return replace(start, **dict(zip(names, values.tolist(), strict=True)))

    def errors_at(values: Any) -> Any:
        return np.concatenate([_binned_errors(part, constants_at(values)) for part in parts])

    def cost_at(values: Any) -> float:
        return _cost(errors_at(values), moved=np.count_nonzero(values != origin))

    values = origin
    for _ in range(MOST_ROUNDS):
        step_s = parts[0].replay.times(constants_at(values)).decode_step
        sizes = np.where(is_scale, values, max(1, step_s / NUDGED_STEP_S))
        nudges = sizes * [NUDGES[name] for name in names]
        errors = errors_at(values)
        slopes = np.column_stack([errors_at(values + nudge) - errors for nudge in np.diag(nudges)])
        lowest = np.where(is_scale, np.minimum(origin, values / 3), 0)
        at_origin = errors + slopes @ ((origin - values) / nudges)
        moves = _best_moves(at_origin, slopes, (lowest - origin) / nudges)
        target = np.maximum(origin + moves * nudges, lowest)

        cost = cost_at(values)
        tries = (_rounded(target + (values - target) * (1 - stride), origin) for stride in STRIDES)
        values = next((tried for tried in tries if cost_at(tried) < cost), values)
        if cost - cost_at(values) < LEAST_GAIN:
            break
    return constants_at(values)


def _best_moves(errors: Any, slopes: Any, lowest: Any) -> Any:
    """Solves the linear problem for each set of constants, and returns the cheapest answer."""
    from scipy.optimize import lsq_linear

    count = len(lowest)
    answers = [np.zeros(count)]
    for size in range(1, count + 1):
        for chosen in map(list, combinations(range(count), size)):
            moves = np.zeros(count)
            bounds = (lowest[chosen], np.inf)
            moves[chosen] = lsq_linear(slopes[:, chosen], -errors, bounds, method="bvls").x
            answers.append(moves)
    return min(answers, key=lambda moves: _cost(errors + slopes @ moves, np.count_nonzero(moves)))


def _cost(errors: Any, moved: int) -> float:
    """Twice the negative log likelihood under noise of unknown size, and each move's price."""
    return float(len(errors) * np.log(np.mean(errors**2) + NEGLIGIBLE_ERROR**2) + PRICE * moved)


def _rounded(values: Any, origin: Any) -> Any:
    return np.where(values == origin, origin, [float(f"{value:.4g}") for value in values])


def _binned_errors(part: Part, constants: Overheads) -> Any:
    """Returns the weighted log error of each metric in each bin, or 0 where there is none."""
    from scipy.stats import trim_mean

    count = np.clip(len(part.rows) // REQUESTS_PER_BIN, 1, MOST_BINS)
    by_time = np.arange(len(part.rows))
    by_prompt = np.argsort(part.replay.prompt_tokens[part.rows], kind="stable")
    bins = np.array_split(by_time, count)
    if (by_prompt != by_time).any():
        bins += np.array_split(by_prompt, count)

    errors = []
    for metric in METRICS:
        if np.isnan(part.replay.run.measured[metric]).all():
            continue
        sides = np.log(part.pair(metric, part.replay.predict(constants)))
        for rows in bins:
            known = rows[~np.isnan(sides[0, rows])]
            measured, predicted = trim_mean(sides[:, known], TRIMMED, 1) if len(known) else (0, 0)
            errors.append(WEIGHTS[metric] * (predicted - measured))
    return np.array(errors)
