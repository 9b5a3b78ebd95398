"""Moves the constants that the runs determine, and leaves the others where they are.

Which requests share a step is chaotic, so single requests are not compared, but bins of them.
Bins by prompt length tell the front end from the kernels. Bins by time differ in load, which tells
the kernels from a step's fixed cost.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import combinations
from typing import Any

import numpy as np

from experiments.accuracy.constants import NUDGES, WEIGHTS
from experiments.accuracy.correction.replays import Part
from experiments.accuracy.measurements import METRICS
from simulator.cost.profile import Overheads

MOST_BINS = 6  # of each kind, in a run
REQUESTS_PER_BIN = 8  # at least
TRIMMED = 0.125  # of a bin, at each end: a cold start or a stall is not the server's speed
NUDGED_STEP_S = 0.01  # the nudges suit steps of about this length
# A constant moves only if it makes the errors e^(PRICE / 2) times as likely. Chance and the overlap
# of bins seldom do.
PRICE = 10.0
# Moves that slow a step and speed it up again mostly chase what the model of a step gets wrong.
PRICE_OF_CANCELLING = 40.0
NEGLIGIBLE_ERROR = 0.002
# Slopes are taken over so many nudges. Over a short span, chaos in a closed loop can swamp them.
SPANS = (12, 3)
MOST_ROUNDS = 4  # with each span
RIVALS = 3  # sets of constants that a round simulates, beside the set of them all
LEAST_GAIN = PRICE  # for another round to be worth its time

Values = Any  # an array with one value for each constant that may change


def fit_constants(parts: Sequence[Part], start: Overheads, names: Sequence[str]) -> Overheads:
    """Returns `start` with some of the named constants changed, or none."""
    problem = _Problem(parts, start, names)
    tried = [problem.origin]
    # The search pays no prices, since the way to a cheap answer may lead through dear ones.
    for span in SPANS:
        for _ in range(MOST_ROUNDS):
            closest = min(tried, key=problem.misfit)
            tried += problem.proposals(closest, span)
            if problem.misfit(closest) - min(map(problem.misfit, tried)) < LEAST_GAIN:
                break
    return problem.constants(min(tried, key=problem.cost))


class _Problem:
    def __init__(self, parts: Sequence[Part], start: Overheads, names: Sequence[str]) -> None:
        self._parts = parts
        self._start = start
        self._names = names
        self._errors_with = cache(self._binned)
        self._is_scale = np.array([name.endswith("_scale") for name in names])
        self.origin: Values = np.array([getattr(start, name) for name in names], dtype=float)

    def constants(self, values: Values) -> Overheads:
        return replace(self._start, **dict(zip(self._names, values.tolist(), strict=True)))

    def misfit(self, values: Values) -> float:
        return _misfit(self._errors(values))

    def cost(self, values: Values) -> float:
        return self.misfit(values) + self._price(values)

    def proposals(self, values: Values, span: float) -> Iterator[Values]:
        """Yields the answers of a linear fit around `values`, for the likeliest sets of constants.

        It bends where the host starts to bound a step, so its own ranking is only a first one.
        """
        from scipy.optimize import lsq_linear

        origin = self.origin
        step_s = self._parts[0].replay.times(self.constants(values)).decode_step
        sizes = np.where(self._is_scale, values, max(1, step_s / NUDGED_STEP_S))
        nudges = span * sizes * [NUDGES[name] for name in self._names]
        errors = self._errors(values)
        slopes = np.column_stack([self._errors(values + each) - errors for each in np.diag(nudges)])
        lowest = np.where(self._is_scale, np.minimum(origin, values / 3), 0)

        def solve(chosen: list[int], around: Values) -> tuple[float, Values]:
            at_origin = self._errors(around) + slopes @ ((origin - around) / nudges)
            bounds = (((lowest - origin) / nudges)[chosen], np.inf)
            fit = lsq_linear(slopes[:, chosen], -at_origin, bounds, method="bvls")
            answer = origin.copy()
            moved = np.maximum(origin[chosen] + fit.x * nudges[chosen], lowest[chosen])
            answer[chosen] = [float(f"{value:.4g}") for value in moved]
            return _misfit(fit.fun) + self._price(answer), answer

        felt = np.flatnonzero(slopes.any(axis=0)).tolist()
        sets = [list(each) for size in range(len(felt)) for each in combinations(felt, size + 1)]
        rivals = sorted(sets[:-1], key=lambda chosen: solve(chosen, values)[0])[:RIVALS]
        for chosen in [*rivals, *sets[-1:]]:
            _, answer = solve(chosen, values)
            yield answer
            yield solve(chosen, answer)[1]

    def _price(self, values: Values) -> float:
        moves = values - self.origin
        in_steps = moves[[not name.startswith("frontend") for name in self._names]]
        cancel = (in_steps > 0).any() and (in_steps < 0).any()
        return float(PRICE * np.count_nonzero(moves) + (PRICE_OF_CANCELLING if cancel else 0))

    def _errors(self, values: Values) -> Any:
        return self._errors_with(self.constants(values))

    def _binned(self, constants: Overheads) -> Any:
        return np.concatenate([_binned_errors(part, constants) for part in self._parts])


def _misfit(errors: Any) -> float:
    """Twice the negative log likelihood, under noise of unknown size."""
    return float(len(errors) * np.log(np.mean(errors**2) + NEGLIGIBLE_ERROR**2))


def _binned_errors(part: Part, constants: Overheads) -> Any:
    """Returns the weighted log error of each metric in each bin, or 0 where there is none."""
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
            measured, predicted = np.sort(sides[:, rows[~np.isnan(sides[0, rows])]])
            cut = int(TRIMMED * len(measured))
            differences = (predicted - measured)[cut : len(measured) - cut]
            errors.append(WEIGHTS[metric] * differences.sum() / max(len(differences), 1))
    return np.array(errors)
