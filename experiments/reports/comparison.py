"""The runs of one sweep or of several, side by side. It works out its axes from what varied."""

import math
from collections.abc import Collection, Iterable, Mapping
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from experiments.config import Claim, SweepSettings
from experiments.reports import metric_names
from experiments.reports.coverage import Coverage, chosen_window
from experiments.reports.estimates import NOT_NEGATIVE, UNBOUNDED, Bounds, Estimate
from experiments.reports.metric_names import CAPACITY, DEFAULT_METRICS, SESSION_TIME
from experiments.reports.sweep_jobs import find_jobs
from experiments.reports.sweep_merging import UNSET, canonical, merge
from experiments.reports.sweep_runs import (
    ABSENT,
    SweepRun,
    ended_without_a_run,
    mark_absent_settings,
    read_run,
    share_steady_windows,
)
from research.errors import InputError

# One value for each of `Comparison.keys`. The runs at a point differ only in their seeds. A point
# whose policy lacks a key is a reference: it stands beside every value of that key.
Point = tuple[str, ...]

LOAD_KEYS = ("workload.rate", "workload.concurrency", "workload.speedup")
POLICY_KEYS = ("policy", "policy._target_")
MOST_CUSTOM_METRICS = 6
TIE = 0.01  # a lead of no more than this share is no win, however sure


class Comparison:
    """The runs in sweeps' folders, grouped into points.

    Attributes:
        window: The user's, if there is one.
        sweeps: The runs of each sweep, in order.
        runs: All of those. Each is also in `answered` or has an error.
        answered: Those in `finished`, and the searches that found no capacity.
        earlier: The jobs that an earlier sweep left in a folder. They are no part of this one.
        runless: The jobs that ended well, but with no run to compare.
        varied: The keys whose values differ between the runs.
        keys: The same without `seed`.
        claim: What an `experiment=` preset asks to be shown, if there was one.
        axis: The numeric key that goes across the figures, if any.
        points: Those that have an answer. Points at the same place on the axis are adjacent.
        policy_key: The key that chooses the policy, if it varied.
        rival_key: The key whose values compete: the policy's, or else another choice.
        baseline: The value of `rival_key` that the others are compared with.
    """

    def __init__(
        self, folders: list[Path], options: SweepSettings, since: float = 0, *, sketch: bool = False
    ) -> None:
        """Jobs older than the timestamp `since` are left out. `sketch` reads distributions too."""
        self.options = options
        self.window = chosen_window(options)
        self.earlier: list[str] = []
        self.runless: list[str] = []
        self.sweeps: dict[str, list[SweepRun]] = {}
        for folder in folders:
            self._read(folder, since, sketch, alone=len(folders) == 1)
        if len(folders) > 1:
            merge(self.sweeps)
        self.runs = [run for runs in self.sweeps.values() for run in runs]
        self.answered = [run for run in self.runs if not run.error]
        self.finished = [run for run in self.answered if not run.no_capacity]
        share_steady_windows(self.finished)
        self.varied = self._varied_keys()
        self.keys = [key for key in self.varied if key != "seed"]
        self.claim = self._shared_claim()
        self.axis = self._choose_axis()

        self.runs_at: dict[Point, list[SweepRun]] = {}
        for run in self.answered:
            point = tuple(run.settings.get(key, UNSET) for key in self.keys)
            self.runs_at.setdefault(point, []).append(run)
        self.points = list(self.runs_at)
        self.policy_key = next((key for key in POLICY_KEYS if key in self.keys), None)
        self.rival_key, self.baseline = self._choose_baseline()
        if self.axis:
            self.points.sort(key=self._order_on_axis)

    @property
    def has_capacity(self) -> bool:
        """Whether every finished run is the result of a search for capacity."""
        return all(CAPACITY in run.results for run in self.finished)

    @property
    def metrics(self) -> list[str]:
        """The metrics to tabulate: those that the user chose and some run has, or the usual."""
        chosen = [metric for metric in self.options.metrics or [] if self.has(metric)]
        if chosen:
            return list(dict.fromkeys(chosen))
        if self.has_capacity:
            return [CAPACITY, *DEFAULT_METRICS]
        if any(SESSION_TIME in run.results for run in self.finished):
            return [SESSION_TIME, *DEFAULT_METRICS]
        return list(DEFAULT_METRICS)

    @property
    def custom_metrics(self) -> list[str]:
        """The means of the policies' own first few metrics, unless the user has chosen others."""
        if self.options.metrics:
            return []
        names = dict.fromkeys(name for run in self.finished for name in run.results)
        means = [name for name in names if name.startswith("custom.") and name.endswith(".mean")]
        return means[:MOST_CUSTOM_METRICS]

    @property
    def has_intervals(self) -> bool:
        return any(len({run.seed for run in runs}) > 1 for runs in self.runs_at.values())

    @property
    def baseline_name(self) -> str:
        return _name({str(self.rival_key): str(self.baseline)}, without=[])

    def has(self, metric: str) -> bool:
        return any(run.results.get(metric) is not None for run in self.finished)

    def settings(self, point: Point) -> dict[str, str]:
        """Returns the point's value for each of `keys`, in a new dict."""
        return dict(zip(self.keys, point, strict=True))

    def spans_axis(self, point: Point) -> bool:
        """Whether it is a reference that has no one place on the axis."""
        return self.axis is not None and self.settings(point)[self.axis] == ABSENT

    def values_of(self, key: str) -> list[str]:
        values = dict.fromkeys(self.settings(point)[key] for point in self.points)
        return [value for value in values if value != ABSENT] or list(values)

    def counterpart(self, point: Point, changes: Mapping[str, Any]) -> Point | None:
        """Returns the point that differs from this one by these settings, if there is one."""
        wanted = [str(changes.get(key, value)) for key, value in self.settings(point).items()]
        for other in self.points:
            if all(theirs in (value, ABSENT) for value, theirs in zip(wanted, other, strict=True)):
                return other
        return None

    def coverage(self, points: Iterable[Point]) -> Coverage:
        """Returns the best that every run at these points has, so that like is set beside like."""
        return min(max(run.figures) for point in points for run in self.runs_at[point])

    def estimate(
        self, point: Point, metric: str, coverage: Coverage | None = None
    ) -> Estimate | None:
        """Returns the mean over seeds, by default with the best coverage that the point has."""
        if coverage is None:
            coverage = self.coverage([point])
        values = self._by_seed(point, metric, coverage).values()
        return Estimate.of(values, metric_names.bounds(metric))

    def ratio(
        self, point: Point, metric: str, over: Mapping[str, Any], per: str | None = None
    ) -> Estimate | None:
        """Divides a metric by its value at the point that differs by the settings in `over`.

        `per` names another metric to divide by. Runs are paired by seed. Returns None if there is
        nothing else to divide by.
        """
        other = self.counterpart(point, over)
        if other is None or (other == point and not per):
            return None
        pairs = self._pairs(point, metric, other, per or metric)
        ratios = [value / divisor for value, divisor in pairs if divisor]
        is_signed = metric_names.is_custom(metric) or metric_names.is_custom(per or metric)
        return Estimate.of(ratios, UNBOUNDED if is_signed else NOT_NEGATIVE)

    def change(self, point: Point, other: Point, metric: str) -> Estimate | None:
        """Returns how far a metric is above its value at the other point, paired by seed.

        For a share that is the plain difference. Otherwise it is relative to the other's mean:
        -0.1 is 10% less. Returns None if they have no seed in common, or that mean is 0.
        """
        pairs = self._pairs(point, metric, other, metric)
        differences = [value - theirs for value, theirs in pairs]
        if metric_names.is_share(metric):
            return Estimate.of(differences, Bounds(-1, 1))
        scale = abs(fmean(theirs for _, theirs in pairs)) if pairs else 0
        if not scale:
            return None
        bounds = UNBOUNDED if metric_names.is_custom(metric) else Bounds(-1, math.inf)
        return Estimate.of([each / scale for each in differences], bounds)

    def beats(self, point: Point, other: Point, metric: str) -> bool:
        """Whether a point is better than the other by more than `TIE`, and beyond its interval.

        Only where there are no intervals at all is a lead on a single seed enough.
        """
        pairs = self._pairs(point, metric, other, metric)
        direction = metric_names.direction(metric)
        lead = Estimate.of(direction * (value - theirs) for value, theirs in pairs)
        if lead is None or lead.mean <= TIE * fmean(value for value, _ in pairs):
            return False
        return lead.excludes_zero or not self.has_intervals

    def contests(self) -> dict[tuple[str, ...], dict[str, Point]]:
        """Groups the points that differ only as rivals. Each is under its value of `rival_key`."""
        contests: dict[tuple[str, ...], dict[str, Point]] = {}
        if self.rival_key is None:
            return contests
        conditions = self.condition_keys()
        values = {key: self.values_of(key) for key in conditions}
        for point in self.points:
            settings = self.settings(point)
            entered = [
                values[key] if settings[key] == ABSENT else [settings[key]] for key in values
            ]
            for shared in product(*entered):
                contests.setdefault(shared, {})[settings[self.rival_key]] = point
        return contests

    def condition_keys(self) -> list[str]:
        """Returns the keys that rivals must share. One that follows the rival is part of it."""
        if self.rival_key is None:
            return self.keys
        rows = [self.settings(point) for point in self.points]
        rivals = len(self.values_of(self.rival_key))
        return [
            key
            for key in self.keys
            if key == self.axis or len({(row[self.rival_key], row[key]) for row in rows}) > rivals
        ]

    def series_name(self, point: Point) -> str:
        """Names a point by all that sets it apart, but for its place on the axis."""
        return _name(self.settings(point), without=[self.axis]) or "all runs"

    def rival_name(self, point: Point) -> str:
        """Names a point by all that sets it apart from its rivals."""
        return _name(self.settings(point), without=self.condition_keys())

    def columns(self) -> dict[str, list[Any]]:
        """Returns the columns of `results.csv`, which has a row for each run, failed ones too."""
        rows = []
        for run in self.runs:
            had = {key: value for key, value in run.settings.items() if value != ABSENT}
            settings = {key: had.get(key) for key in self.varied}
            rows.append({"run": run.name, **settings, **run.results})
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row.get(name) for row in rows] for name in names}
        return columns | {"error": [run.error for run in self.runs]}

    def _read(self, folder: Path, since: float, sketch: bool, *, alone: bool) -> None:
        def name(job: Path) -> str:
            return str(job.relative_to(folder) if alone else job)

        jobs, earlier = find_jobs(folder, since)
        self.earlier += map(name, earlier)
        runs = self.sweeps[str(folder)] = []
        for job in jobs:
            if ended_without_a_run(job):
                self.runless.append(name(job))
            else:
                runs.append(read_run(job, name(job), self.window, sketch=sketch))
        mark_absent_settings(runs)

    def _by_seed(
        self, point: Point, metric: str, coverage: Coverage, *, paired: bool = False
    ) -> dict[int, float]:
        """Runs of one seed are not independent, so they count once, as their mean."""
        values: dict[int, list[float]] = {}
        for run in self.runs_at[point]:
            figures = run.figures[coverage]
            if paired and coverage == Coverage.STEADY:
                figures = run.paired
            value = figures.get(metric)
            if value is not None:
                values.setdefault(run.seed, []).append(value)
        return {seed: fmean(repeats) for seed, repeats in values.items()}

    def _pairs(
        self, point: Point, metric: str, other: Point, their_metric: str
    ) -> list[tuple[float, float]]:
        """Runs of one seed saw the same arrivals, so their luck cancels."""
        coverage = self.coverage([point, other])
        ours = self._by_seed(point, metric, coverage, paired=True)
        theirs = self._by_seed(other, their_metric, coverage, paired=True)
        return [(ours[seed], theirs[seed]) for seed in ours if seed in theirs]

    def _varied_keys(self) -> list[str]:
        known = [run.settings for run in self.runs if run.settings or not run.error]
        keys = dict.fromkeys(key for settings in known for key in settings)
        return [key for key in keys if len({settings.get(key) for settings in known}) > 1]

    def _shared_claim(self) -> Claim | None:
        titles = {(run.config.get("experiment") or {}).get("title") for run in self.finished}
        if len(titles) != 1:
            return None
        return Claim.of(self.finished[0].config)

    def _choose_axis(self) -> str | None:
        """Prefers the claim's axis, then a measure of load, then any other numeric key."""
        claimed = list(self.claim.axis) if self.claim else []
        for key in (*claimed, *LOAD_KEYS, *self.keys):
            values = {run.settings.get(key, "") for run in self.answered} - {ABSENT}
            if key in self.keys and all(map(_is_number, values)) and self._was_swept(key):
                return key
        return None

    def _was_swept(self, key: str) -> bool:
        """False of a key that differs only between sweeps, of which none draws a curve."""
        by_sweep = [{run.settings.get(key) for run in runs} for runs in self.sweeps.values()]
        return any(len(values - {ABSENT}) > 1 for values in by_sweep)

    def _order_on_axis(self, point: Point) -> float:
        """References come first."""
        return -math.inf if self.spans_axis(point) else float(self.settings(point)[str(self.axis)])

    def _choose_baseline(self) -> tuple[str | None, str | None]:
        """Returns a key and its value: the user's, or else the first policy or other choice.

        Workloads compete only if the user's baseline is one.
        """
        keys = [key for key in self.keys if key != self.axis]
        keys.sort(key=lambda key: key not in POLICY_KEYS)
        choices = [(key, value) for key in keys for value in self.values_of(key)]
        wanted = self.options.baseline
        for key, value in choices:
            if wanted is None and not key.startswith("workload"):
                return key, value
            if wanted is not None and canonical(value) == canonical(wanted):
                return key, value
        if wanted is None or not choices:
            return None, None
        known = ", ".join(value for _, value in choices)
        raise InputError(f"sweep.baseline is {wanted}, which is not among what finished: {known}")


def short_override(key: str, value: str) -> str:
    """Writes an override without its section: "rate=8" for `workload.rate`."""
    _, _, name = key.rpartition(".")
    return f"{name}={value}"


def _name(settings: dict[str, str], without: Collection[str | None]) -> str:
    parts = [
        short_override(key, value) if _is_bare(value) else value
        for key, value in settings.items()
        if key not in without and value != ABSENT
    ]
    return ", ".join(parts)


def _is_bare(value: str) -> bool:
    """Whether a value would not say by itself what it is the value of."""
    is_word = value.lower() in ("true", "false", "null", "infinity", "-infinity", UNSET)
    return is_word or _is_number(value) or value.startswith(("[", "{"))


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False
