"""Simulates a measured run under any constants, and pairs its requests with their predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from experiments.accuracy.constants import WEIGHTS
from experiments.accuracy.measurements import METRICS, Measurement, finished_only
from experiments.backends.simulator import SimulatorBackend
from research.costs import Shape
from research.results.history import Table
from simulator.cost.profile import Overheads, Profile


class Times(NamedTuple):
    """What is typical of a run, in seconds."""

    decode_step: float
    prompt_step: float
    frontend: float


class Replay:
    """A run, and what its simulation with the starting profile shows of it."""

    def __init__(self, run: Measurement, profile: Profile) -> None:
        self.run = run
        self.profile = profile
        results = run.simulate(profile)
        requests = results.requests
        plans = results.plans
        self.uncorrected = finished_only(requests)
        self.order = np.argsort(requests["arrival_s"], kind="stable")  # in which they were sent
        self.prompt_tokens = requests["prompt_tokens"]
        self.output_tokens = requests["output_tokens"]
        # The largest step, under the names of a profile's `fitted_range`.
        self.reach = {
            "tokens": np.max(plans["prefill_tokens"] + plans["decode_tokens"], initial=0),
            "decodes": np.max(plans["running"], initial=0),
            "context": np.max(self.prompt_tokens + self.output_tokens),
        }
        # The batch that a token finds itself in, which is larger than that of the average step.
        tokens = plans["running"] * plans["steps"]
        self.batch = max(1, round(np.dot(plans["running"], tokens) / max(tokens.sum(), 1)))
        self._simulated = cache(self._simulate)

    def predict(self, constants: Overheads) -> Table:
        if constants == self.profile.overheads:
            return self.uncorrected
        return self._simulated(constants)

    def times(self, constants: Overheads) -> Times:
        timing = SimulatorBackend(self.run.setup, self._with(constants)).timing
        if self.run.setup.settings.policy.example.plan_ahead:
            timing = timing.planning_ahead()
        prompt = round(self.prompt_tokens.mean())
        context = prompt + round(self.output_tokens.mean() / 2)
        batch = self.batch
        decoding = Shape((), batch, batch * context, longest_context=context, logits=batch)
        prefilling = Shape([(prompt, 0)], logits=1)
        return Times(timing.step_s(decoding), timing.step_s(prefilling), timing.frontend_s(prompt))

    def _simulate(self, constants: Overheads) -> Table:
        return self.run.predict(self._with(constants))

    def _with(self, constants: Overheads) -> Profile:
        return replace(self.profile, overheads=constants)


@dataclass(frozen=True, eq=False)
class Part:
    """Some of a run's requests. The others still load the simulated server."""

    replay: Replay
    rows: Any  # in the order in which they were sent; only row 0 of a run that gives means
    description: str

    def pair(self, metric: str, predicted: Table) -> tuple[Any, Any]:
        """Returns the rows' measured and predicted values. One that either lacks is NaN in both."""
        values = predicted[metric]
        if self.replay.run.group:
            values = np.nanmean(values, keepdims=True)
        sides = np.array([self.replay.run.measured[metric][self.rows], values[self.rows]])
        sides[:, ~(sides > 0).all(axis=0)] = np.nan
        return sides[0], sides[1]


class Error(NamedTuple):
    """Both are relative and absolute, and averaged over runs."""

    of_mean: float
    per_request: float  # the median request's

    @property
    def systematic(self) -> float:
        """A stall inflates only the error of the mean, and chaos only that of each request."""
        return min(self)


Errors = dict[str, Error]  # by metric


def errors_of(parts: Sequence[Part], constants: Overheads) -> Errors:
    """Returns the error in each metric that was measured."""
    found: dict[str, list[Error]] = {metric: [] for metric in METRICS}
    for part in parts:
        for metric in METRICS:
            measured, predicted = part.pair(metric, part.replay.predict(constants))
            if not np.isnan(measured).all():
                of_mean = abs(np.nanmean(predicted) / np.nanmean(measured) - 1)
                found[metric].append(Error(of_mean, np.nanmedian(abs(predicted / measured - 1))))
    return {name: Error(*np.mean(each, axis=0).tolist()) for name, each in found.items() if each}


def total_error(errors: Errors) -> float:
    """Returns the weighted mean of all the errors."""
    weighted = sum(WEIGHTS[metric] * sum(error) / len(error) for metric, error in errors.items())
    return weighted / sum(WEIGHTS[metric] for metric in errors)
