"""The figures of a sweep. A series keeps its colour, marker and line in all of them."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from experiments.reports.comparison import Comparison
from experiments.reports.style import PALETTE, panels

LABELS = {
    "ttft_s.mean": "Mean TTFT (s)",
    "tpot_s.mean": "Mean TPOT (s)",
    "e2e_s.mean": "Mean E2E (s)",
    "ttft_s.p99": "p99 TTFT (s)",
    "itl_s.p99": "p99 gap between tokens (s)",
    "e2e_s.p99": "p99 E2E (s)",
    "output_tokens_per_s": "Output tokens/s",
    "slo_attainment": "Share within SLO",
    "goodput_per_s": "Goodput (requests/s)",
    "workload.rate": "Arrival rate (requests/s)",
    "workload.concurrency": "Closed-loop clients",
}
LATENCIES, SERVICE = list(LABELS)[:6], list(LABELS)[6:9]
Cell = tuple[str, ...]


def draw(comparison: Comparison) -> dict[str, tuple[str, Figure]]:
    """By file name, with their titles."""
    series: dict[str, list[Cell]] = {}
    for cell in comparison.cells:
        series.setdefault(comparison.series_name(cell), []).append(cell)
    if (key := comparison.axis) is None:
        return {
            "latency": ("Latency", _bars(comparison, series, LATENCIES)),
            "throughput": ("Throughput and SLO", _bars(comparison, series, SERVICE)),
        }
    for cells in series.values():
        cells.sort(key=lambda cell: float(cell[comparison.keys.index(key)]))
    pairs = [(key, "slo_attainment"), (key, "goodput_per_s"), ("output_tokens_per_s", "e2e_s.mean")]
    return {
        "latency": (f"Latency against {key}", _lines(comparison, series, [(key, metric) for metric in LATENCIES])),
        "throughput": ("SLO attainment, and latency against throughput", _lines(comparison, series, pairs)),
    }


def _values(comparison: Comparison, cells: list[Cell], name: str) -> Any:
    """Means and half-widths, of a metric or a swept key."""
    if name in comparison.keys:
        return np.array([[float(cell[comparison.keys.index(name)]), 0] for cell in cells]).T
    estimates = [comparison.estimate(cell, name) for cell in cells]
    return np.array([(value.mean, value.half_width or 0) if value else (np.nan, 0) for value in estimates]).T


def _lines(comparison: Comparison, series: dict[str, list[Cell]], pairs: list[tuple[str, str]]) -> Figure:
    columns = max(1, min(6, 125 // (max(map(len, series)) + 8)))
    rows, legend_inches = len(pairs) // 3, 0.25 + 0.2 * -(-(len(series) + 1) // columns)
    figure, axes = panels(3, rows, height=2.6 * rows + legend_inches, top=legend_inches)
    figure.subplots_adjust(hspace=0.3)
    for axis, (across, up) in zip(axes, pairs, strict=True):
        for index, (name, cells) in enumerate(series.items()):
            (x, _), (y, error) = _values(comparison, cells, across), _values(comparison, cells, up)
            colour, marker = PALETTE[index % len(PALETTE)], "osD^vP<"[index % 7]
            axis.plot(
                x, y, ("-", "--", ":")[index // len(PALETTE) % 3], color=colour, marker=marker, markersize=5, label=name
            )
            axis.vlines(x, np.maximum(y - error, y / 10), y + error, color=colour, linewidth=1)
            over = np.array([comparison.overloaded(cell) for cell in cells])
            axis.plot(x[over], y[over], marker, color=colour, markerfacecolor="white", markersize=5)
        axis.set(xlabel=LABELS.get(across, across), ylabel=LABELS[up])
        for side, spread in (("x", axis.dataLim.intervalx), ("y", axis.dataLim.intervaly)):
            if (up in LATENCIES if side == "y" else across in comparison.keys) and 0 < 20 * spread[0] < spread[1]:
                _logarithmic(axis, side)
    if any(map(comparison.overloaded, comparison.cells)):
        axes[0].plot([], [], "o", color="grey", markerfacecolor="white", label="overloaded")
    figure.legend(*axes[0].get_legend_handles_labels(), ncols=columns, loc="upper center")
    return figure


def _bars(comparison: Comparison, series: dict[str, list[Cell]], metrics: list[str]) -> Figure:
    rows, names = len(metrics) // 3, [name[-40:] for name in series]
    figure, axes = panels(
        3, rows, height=rows * (1.1 + 0.24 * len(series)), left=0.03 + 0.0072 * max(map(len, names)), top=0.1
    )
    cells = [cells[0] for cells in series.values()]
    for index, (axis, metric) in enumerate(zip(axes, metrics, strict=True)):
        values, errors = _values(comparison, cells, metric)
        axis.barh(range(len(cells)), values, xerr=errors, color=[PALETTE[i % len(PALETTE)] for i in range(len(cells))])
        axis.set_yticks(range(len(cells)), names if index % 3 == 0 else [""] * len(cells))
        axis.set(xlabel=LABELS[metric], ylim=(len(cells) - 0.4, -0.6))
        axis.locator_params("x", nbins=4)
    return figure


def _logarithmic(axis: Any, side: str) -> None:
    axis.set(**{f"{side}scale": "log"})
    scale = getattr(axis, f"{side}axis")
    scale.set_major_locator(LogLocator(numticks=7))
    scale.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    scale.set_minor_formatter(NullFormatter())
