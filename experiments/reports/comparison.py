"""A sweep's runs side by side. It works out its axes from what varied."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from experiments.config import SweepSettings
from experiments.config.claims import Claim
from experiments.folder import RunFolder
from experiments.reports.sweep_runs import SweepRun, read_runs
from research.errors import InputError

# One value for each of `Comparison.keys`. The runs at a point differ only in their seeds.
Point = tuple[str, ...]

LOAD_KEYS = ("workload.rate", "workload.concurrency", "workload.speedup")
POLICY_KEYS = ("policy", "policy._target_")
CAPACITY = "capacity.rate_per_s"


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds."""

    mean: float
    half_width: float | None  # of Student's 95% interval; None from a single seed

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Estimate | None":
        """Estimates from the values that are not None. Returns None if there are none."""
        known = [value for value in values if value is not None]
        if not known:
            return None
        if len(known) == 1:
            return cls(known[0], None)
        from scipy.special import stdtrit

        standard_error = np.std(known, ddof=1) / math.sqrt(len(known))
        half_width = stdtrit(len(known) - 1, 0.975) * standard_error
        return cls(float(np.mean(known)), float(half_width))


class Comparison:
    """The runs in a sweep's folder, grouped into points.

    Attributes:
        runs: Every run, in order. Each is also in `finished` or in `failed`.
        varied: The overridden keys whose values differ between the runs.
        keys: The same without `seed`.
        claim: What an `experiment=` preset asks to be shown, if there was one.
        axis: The numeric key that goes across the figures, if any.
        points: Those that have a finished run. Points at the same place on the axis are adjacent.
        policy_key: The key that chooses the policy, if it varied.
        baseline: The value of `policy_key` that the others are compared with.
    """

    def __init__(self, sweep: Path, options: SweepSettings, since: float = 0) -> None:
        """`since` is a timestamp, to leave out what an earlier sweep wrote to the same folder."""
        self.warmup_s = options.warmup_s
        self.runs = read_runs(sweep, options.warmup_s, since)
        self.finished = [run for run in self.runs if not run.error]
        self.failed = [run for run in self.runs if run.error]
        self.varied = self._varied_keys()
        self.keys = [key for key in self.varied if key != "seed"]

        self.claim: Claim | None = None
        if self.finished:
            self.claim = Claim.of(RunFolder(sweep / self.finished[0].folder).summary["config"])
        self.axis = self._choose_axis()
        self.policy_key = next((key for key in POLICY_KEYS if key in self.keys), None)
        self.baseline = self._choose_baseline(options.baseline)

        self.runs_at: dict[Point, list[SweepRun]] = {}
        for run in self.finished:
            point = tuple(run.overrides.get(key, "default") for key in self.keys)
            self.runs_at.setdefault(point, []).append(run)
        self.points = list(self.runs_at)
        if axis := self.axis:
            self.points.sort(key=lambda point: float(self.overrides(point)[axis]))

    @property
    def has_capacity(self) -> bool:
        """Whether every finished run is the result of a search for capacity."""
        return all(CAPACITY in run.results for run in self.finished)

    @property
    def any_overloaded(self) -> bool:
        return any(self.overloaded(point) for point in self.points)

    def overloaded(self, point: Point) -> bool:
        return any(run.results["overloaded"] for run in self.runs_at[point])

    def overrides(self, point: Point) -> dict[str, str]:
        """Returns the point's value for each of `keys`, in a new dict."""
        return dict(zip(self.keys, point, strict=True))

    def estimate(self, point: Point, metric: str) -> Estimate | None:
        return Estimate.of(run.results.get(metric) for run in self.runs_at[point])

    def ratio(
        self, point: Point, metric: str, over: Mapping[str, Any], per: str | None = None
    ) -> Estimate | None:
        """Divides a metric by its value at the point that differs by the overrides in `over`.

        `per` names another metric to divide by. Runs are paired by seed: both saw the same
        arrivals, so their luck cancels. Returns None if there is nothing else to divide by.
        """
        other = tuple(str(over.get(key, value)) for key, value in self.overrides(point).items())
        if other not in self.runs_at:
            return None
        if other == point and not per:
            return None
        divisors = {run.seed: run.results.get(per or metric) for run in self.runs_at[other]}
        ratios = []
        for run in self.runs_at[point]:
            value = run.results.get(metric)
            divisor = divisors.get(run.seed)
            if value is not None and divisor:
                ratios.append(value / divisor)
        return Estimate.of(ratios)

    def against_baseline(self, point: Point, metric: str) -> Estimate | None:
        """Returns the relative difference from the baseline: -0.1 is 10% less."""
        if self.policy_key is None:
            return None
        ratio = self.ratio(point, metric, {self.policy_key: self.baseline})
        if ratio is None:
            return None
        return Estimate(ratio.mean - 1, ratio.half_width)

    def series_name(self, point: Point) -> str:
        """Names a point by all that sets it apart, but for its place on the axis."""
        parts = []
        for key, value in self.overrides(point).items():
            if key == self.axis:
                continue
            if "." in key and _is_number(value):  # a bare number would not say what it is
                parts.append(short_override(key, value))
            else:
                parts.append(value)
        return ", ".join(parts) or "all runs"

    def columns(self) -> dict[str, list[Any]]:
        """Returns the columns of `results.csv`, which has a row for each run, failed ones too."""
        rows = []
        for run in self.runs:
            overrides = {key: run.overrides.get(key) for key in self.varied}
            rows.append({"run": run.folder, **overrides, **run.results})
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row.get(name) for row in rows] for name in names}
        return columns | {"error": [run.error for run in self.runs]}

    def _varied_keys(self) -> list[str]:
        keys = dict.fromkeys(key for run in self.runs for key in run.overrides)
        return [key for key in keys if len({run.overrides.get(key) for run in self.runs}) > 1]

    def _choose_axis(self) -> str | None:
        """Prefers the claim's axis, then a measure of load, then any other numeric key."""
        claimed = list(self.claim.axis) if self.claim else []
        for key in (*claimed, *LOAD_KEYS, *self.keys):
            values = [run.overrides.get(key, "") for run in self.finished]
            if key in self.keys and all(map(_is_number, values)):
                return key
        return None

    def _choose_baseline(self, wanted: str | None) -> str | None:
        if self.policy_key is None:
            return None
        policies = [run.overrides.get(self.policy_key) for run in self.finished]
        if not wanted:
            return policies[0] if policies else None
        if wanted not in policies:
            raise InputError(
                f"sweep.baseline is {wanted}, which is not among the sweep's finished policies"
            )
        return wanted


def short_override(key: str, value: str) -> str:
    """Writes an override without its section: "rate=8" for `workload.rate`."""
    _, _, name = key.rpartition(".")
    return f"{name}={value}"


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False
