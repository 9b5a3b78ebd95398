"""The figures of a sweep.

A policy keeps its colour in all of them, and its variants differ in marker and line.
"""

import math
from dataclasses import dataclass
from itertools import chain, cycle
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from experiments.reports.comparison import CAPACITY, Comparison, Estimate, Point
from experiments.reports.style import PALETTE, logarithmic, panels

LATENCY_LABELS = {
    "ttft_s.mean": "Mean TTFT (s)",
    "tpot_s.mean": "Mean TPOT (s)",
    "e2e_s.mean": "Mean E2E (s)",
    "ttft_s.p99": "p99 TTFT (s)",
    "itl_s.p99": "p99 gap between tokens (s)",
    "e2e_s.p99": "p99 E2E (s)",
}
SERVICE_LABELS = {
    "output_tokens_per_s": "Output tokens/s",
    "slo_attainment": "Share within SLO",
    "goodput_per_s": "Goodput (requests/s)",
}
LABELS = {
    **LATENCY_LABELS,
    **SERVICE_LABELS,
    CAPACITY: "Capacity (requests/s)",
    "workload.rate": "Arrival rate (requests/s)",
    "workload.concurrency": "Closed-loop clients",
}
USUAL_POLICIES = ("chunked_prefill", "fcfs", "sjf", "static", "priority", "prefill_first", "vllm")
USUAL_COLOURS = dict(zip(USUAL_POLICIES, PALETTE, strict=False))
LINE_STYLES = ("-", "--", ":", "-.")
MARKERS = "osD^vP<"

PANELS_PER_ROW = 3
LOG_SPAN = 20  # a scale is logarithmic if its values span more than this factor
ALWAYS_LINEAR = ("slo_attainment", "goodput_per_s")  # they fall to zero under overload
LEGEND_CHARACTERS = 125  # that fit across a figure
HANDLE_CHARACTERS = 8  # the room that a legend's entry takes besides its name
MAX_LEGEND_COLUMNS = 6
MAX_BAR_NAME = 40


class SweepFigure(NamedTuple):
    name: str  # of its file
    title: str
    figure: Figure


def draw(comparison: Comparison) -> list[SweepFigure]:
    """Returns the figures that suit the sweep: lines if it has an axis, and bars if not."""
    painter = _Painter(comparison)
    key = comparison.axis
    figures = []
    if comparison.claim:
        figure = painter.metrics(list(comparison.claim.panels))
        figures.append(SweepFigure("claim", comparison.claim.title, figure))
    elif comparison.has_capacity:
        figure = painter.metrics([CAPACITY, "output_tokens_per_s"])
        figures.append(SweepFigure("capacity", "Capacity, and the throughput at it", figure))

    title = f"Latency against {key}" if key else "Latency"
    figures.append(SweepFigure("latency", title, painter.metrics(list(LATENCY_LABELS))))

    if key:
        title = "SLO attainment, and latency against throughput"
        latency_by_throughput = ("output_tokens_per_s", "e2e_s.mean")
        pairs = [(key, "slo_attainment"), (key, "goodput_per_s"), latency_by_throughput]
        figure = painter.lines(pairs)
    else:
        title = "Throughput and SLO"
        figure = painter.metrics(list(SERVICE_LABELS))
    return [*figures, SweepFigure("throughput", title, figure)]


@dataclass(frozen=True)
class _Series:
    """The points that differ only in their place on the axis, and how they are drawn."""

    name: str
    points: list[Point]
    colour: str
    line_style: str
    marker: str


def _make_series(comparison: Comparison) -> list[_Series]:
    points_of: dict[str, list[Point]] = {}
    owner_of: dict[str, str] = {}  # whose colour a series has: its policy's, or else its own
    for point in comparison.points:
        name = comparison.series_name(point)
        points_of.setdefault(name, []).append(point)
        if comparison.policy_key:
            owner_of[name] = comparison.overrides(point)[comparison.policy_key]
        else:
            owner_of[name] = name

    colours = _assign_colours(list(owner_of.values()))
    line_styles = {colour: cycle(LINE_STYLES) for colour in PALETTE}
    markers = cycle(MARKERS)
    series = []
    for name, points in points_of.items():
        colour = colours[owner_of[name]]
        series.append(_Series(name, points, colour, next(line_styles[colour]), next(markers)))
    return series


def _assign_colours(owners: list[str]) -> dict[str, str]:
    """Gives the usual policies their own colours, and the rest those that are left over first."""
    colours = {owner: USUAL_COLOURS[owner] for owner in owners if owner in USUAL_COLOURS}
    unused = [colour for colour in PALETTE if colour not in colours.values()]
    spare = chain(unused, cycle(PALETTE))
    for owner in owners:
        if owner not in colours:
            colours[owner] = next(spare)
    return colours


class _Painter:
    """Draws one comparison's figures, with the same series in each."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        self._series = _make_series(comparison)
        self._labels = dict(LABELS)
        if comparison.claim:
            self._labels |= comparison.claim.panels | comparison.claim.axis

    def metrics(self, metrics: list[str]) -> Figure:
        """Draws a panel for each metric, against the sweep's axis if it has one."""
        key = self._comparison.axis
        if key:
            return self.lines([(key, metric) for metric in metrics])
        return self._bars(metrics)

    def lines(self, pairs: list[tuple[str, str]]) -> Figure:
        """Draws a panel for each pair of what goes across and what goes up."""
        entry_characters = max(len(series.name) for series in self._series) + HANDLE_CHARACTERS
        legend_columns = max(1, min(MAX_LEGEND_COLUMNS, LEGEND_CHARACTERS // entry_characters))
        entries = len(self._series) + 1  # one may explain the hollow markers
        legend_inches = 0.25 + 0.2 * math.ceil(entries / legend_columns)
        columns, rows = _arrangement(len(pairs))
        figure, axes = panels(columns, rows, height=2.6 * rows + legend_inches, top=legend_inches)
        figure.subplots_adjust(hspace=0.3)

        for axis, (across, up) in zip(axes, pairs, strict=False):
            for series in self._series:
                self._plot(axis, series, across, up)
            axis.set(xlabel=self._labels.get(across, across), ylabel=self._labels[up])
            self._scale(axis, across, up)

        if self._comparison.any_overloaded:
            axes[0].plot([], [], "o", color="grey", markerfacecolor="white", label="overloaded")
        handles, names = axes[0].get_legend_handles_labels()
        if len(handles) > 1:
            figure.legend(handles, names, ncols=legend_columns, loc="upper center")
        return figure

    def _plot(self, axis: Axes, series: _Series, across: str, up: str) -> None:
        x, _ = self._values(series.points, across)
        y, error = self._values(series.points, up)
        look: dict[str, Any] = {"color": series.colour, "marker": series.marker, "markersize": 5}
        axis.plot(x, y, linestyle=series.line_style, label=series.name, **look)
        lower = np.maximum(y - error, y / 10)  # a logarithmic scale cannot reach zero
        axis.vlines(x, lower, y + error, color=series.colour, linewidth=1)
        hollow = np.array([self._comparison.overloaded(point) for point in series.points])
        axis.plot(x[hollow], y[hollow], linestyle="none", markerfacecolor="white", **look)

    def _scale(self, axis: Axes, across: str, up: str) -> None:
        left, right = axis.dataLim.intervalx
        low, high = axis.dataLim.intervaly
        if across in self._comparison.keys and 0 < LOG_SPAN * left < right:
            logarithmic(axis, "x")
        if up == "ratio":
            axis.axhline(1, color="grey", linewidth=0.8)
        elif up not in ALWAYS_LINEAR and 0 < LOG_SPAN * low < high:
            logarithmic(axis, "y")
        elif low >= 0:
            axis.set_ylim(0, 1.05 * high if high else 1)

    def _bars(self, metrics: list[str]) -> Figure:
        names = [series.name[-MAX_BAR_NAME:] for series in self._series]
        points = [series.points[0] for series in self._series]  # without an axis, each has one
        colours = [series.colour for series in self._series]
        columns, rows = _arrangement(len(metrics))
        height = rows * (1.1 + 0.24 * len(names))
        room_for_names = 0.03 + 0.0072 * max(map(len, names))
        figure, axes = panels(columns, rows, height=height, left=room_for_names, top=0.1)

        places = range(len(points))
        for index, (axis, metric) in enumerate(zip(axes, metrics, strict=False)):
            means, errors = self._values(points, metric)
            axis.barh(places, means, xerr=errors if errors.any() else None, color=colours)
            starts_a_row = index % PANELS_PER_ROW == 0
            axis.set_yticks(places, names if starts_a_row else [""] * len(names))
            axis.set(xlabel=self._labels[metric], ylim=(len(points) - 0.4, -0.6), xlim=(0, None))
            axis.locator_params("x", nbins=4)
        return figure

    def _values(self, points: list[Point], name: str) -> tuple[NDArray[Any], NDArray[Any]]:
        """Returns the means and half-widths at these points. An unknown mean is NaN."""
        unknown = Estimate(math.nan, None)
        estimates = [self._estimate(point, name) or unknown for point in points]
        means = np.array([estimate.mean for estimate in estimates], dtype=float)
        half_widths = np.array([estimate.half_width or 0.0 for estimate in estimates])
        return means, half_widths

    def _estimate(self, point: Point, name: str) -> Estimate | None:
        """`name` is a swept key, a metric, or "ratio" for that of the claim's first finding."""
        comparison = self._comparison
        if name in comparison.keys:
            return Estimate(float(comparison.overrides(point)[name]), None)
        if name == "ratio" and comparison.claim:
            finding = comparison.claim.findings[0]
            return comparison.ratio(point, finding.metric, finding.over, finding.per)
        return comparison.estimate(point, name)


def _arrangement(panel_count: int) -> tuple[int, int]:
    """Returns the columns and rows that hold this many panels."""
    return min(panel_count, PANELS_PER_ROW), math.ceil(panel_count / PANELS_PER_ROW)
