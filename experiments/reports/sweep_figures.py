"""The figures of a sweep. A policy keeps its colour in all of them, and its variants differ in marker and line."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments.reports.comparison import Comparison
from experiments.reports.style import PALETTE, logarithmic, panels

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
    "capacity.rate_per_s": "Capacity (requests/s)",
    "workload.rate": "Arrival rate (requests/s)",
    "workload.concurrency": "Closed-loop clients",
}
LATENCIES, SERVICE = list(LABELS)[:6], list(LABELS)[6:9]
USUAL_COLOURS = dict(
    zip(
        ("chunked_prefill", "fcfs", "sjf", "static", "priority", "prefill_first", "vllm"),
        PALETTE,
        strict=False,
    )
)
Cell = tuple[str, ...]


def draw(comparison: Comparison) -> dict[str, tuple[str, Figure]]:
    """By file name, with their titles."""
    chart, key, figures = _Chart(comparison), comparison.axis, {}
    if claim := comparison.claim:
        figures["claim"] = claim.title, chart.of(list(claim.panels))
    elif all("capacity.rate_per_s" in point.results for point in comparison.finished):
        figures["capacity"] = (
            "Capacity, and the throughput at it",
            chart.of(["capacity.rate_per_s", SERVICE[0]]),
        )
    figures["latency"] = f"Latency against {key}" if key else "Latency", chart.of(LATENCIES)
    if key is None:
        return figures | {"throughput": ("Throughput and SLO", chart.of(SERVICE))}
    pairs = [(key, "slo_attainment"), (key, "goodput_per_s"), ("output_tokens_per_s", "e2e_s.mean")]
    return figures | {
        "throughput": ("SLO attainment, and latency against throughput", chart.lines(pairs))
    }


class _Chart:
    def __init__(self, comparison: Comparison) -> None:
        self._comparison, claim = comparison, comparison.claim
        self._labels = LABELS | (claim.panels | claim.axis if claim else {})
        self._series: dict[str, list[Cell]] = {}
        for cell in comparison.in_order():
            self._series.setdefault(comparison.series_name(cell), []).append(cell)

        rival = comparison.rival_key
        owners = [
            cells[0][comparison.keys.index(rival)] if rival else name
            for name, cells in self._series.items()
        ]
        colours = {owner: USUAL_COLOURS[owner] for owner in owners if owner in USUAL_COLOURS}
        spare = [colour for colour in PALETTE if colour not in colours.values()] + list(
            PALETTE
        ) * len(owners)
        colours |= zip(
            dict.fromkeys(owner for owner in owners if owner not in colours), spare, strict=False
        )
        self._colours = [colours[owner] for owner in owners]

    def of(self, metrics: list[str]) -> Figure:
        key = self._comparison.axis
        return self.lines([(key, metric) for metric in metrics]) if key else self._bars(metrics)

    def lines(self, pairs: list[tuple[str, str]]) -> Figure:
        comparison, series = self._comparison, self._series
        columns = max(1, min(6, 125 // (max(map(len, series)) + 8)))
        rows, legend_inches = -(-len(pairs) // 3), 0.25 + 0.2 * -(-(len(series) + 1) // columns)
        figure, axes = panels(
            min(len(pairs), 3), rows, height=2.6 * rows + legend_inches, top=legend_inches
        )
        figure.subplots_adjust(hspace=0.3)
        for axis, (across, up) in zip(axes, pairs, strict=False):
            for index, ((name, cells), colour) in enumerate(
                zip(series.items(), self._colours, strict=True)
            ):
                (x, _), (y, error) = self._values(cells, across), self._values(cells, up)
                line, marker = (
                    ("-", "--", ":", "-.")[self._colours[:index].count(colour) % 4],
                    "osD^vP<"[index % 7],
                )
                axis.plot(x, y, line, color=colour, marker=marker, markersize=5, label=name)
                axis.vlines(x, np.maximum(y - error, y / 10), y + error, color=colour, linewidth=1)
                over = np.array([comparison.overloaded(cell) for cell in cells])
                axis.plot(
                    x[over], y[over], marker, color=colour, markerfacecolor="white", markersize=5
                )
            axis.set(xlabel=self._labels.get(across, across), ylabel=self._labels[up])
            (left, right), (low, high) = axis.dataLim.intervalx, axis.dataLim.intervaly
            if across in comparison.keys and 0 < 20 * left < right:
                logarithmic(axis, "x")
            if up == "ratio":
                axis.axhline(1, color="grey", linewidth=0.8)
            elif up not in SERVICE[1:] and 0 < 20 * low < high:
                logarithmic(axis, "y")
            elif low >= 0:
                axis.set_ylim(0, 1.05 * high or 1)
        if any(map(comparison.overloaded, comparison.cells)):
            axes[0].plot([], [], "o", color="grey", markerfacecolor="white", label="overloaded")
        if len((legend := axes[0].get_legend_handles_labels())[0]) > 1:
            figure.legend(*legend, ncols=columns, loc="upper center")
        return figure

    def _bars(self, metrics: list[str]) -> Figure:
        rows, names = -(-len(metrics) // 3), [name[-40:] for name in self._series]
        height, left = rows * (1.1 + 0.24 * len(names)), 0.03 + 0.0072 * max(map(len, names))
        figure, axes = panels(min(len(metrics), 3), rows, height=height, left=left, top=0.1)
        cells = [cells[0] for cells in self._series.values()]
        for index, (axis, metric) in enumerate(zip(axes, metrics, strict=False)):
            values, errors = self._values(cells, metric)
            axis.barh(
                range(len(cells)),
                values,
                xerr=errors if errors.any() else None,
                color=self._colours,
            )
            axis.set_yticks(range(len(cells)), names if index % 3 == 0 else [""] * len(cells))
            axis.set(xlabel=self._labels[metric], ylim=(len(cells) - 0.4, -0.6), xlim=(0, None))
            axis.locator_params("x", nbins=4)
        return figure

    def _values(self, cells: list[Cell], name: str) -> Any:
        """Means and half-widths, of a metric or a swept key."""
        comparison = self._comparison
        if name in comparison.keys:
            return np.array([[float(cell[comparison.keys.index(name)]), 0] for cell in cells]).T
        if name == "ratio" and comparison.claim:
            first = comparison.claim.findings[0]
            estimates = [
                comparison.ratio(cell, first.metric, first.over, first.per) for cell in cells
            ]
        else:
            estimates = [comparison.estimate(cell, name) for cell in cells]
        return np.array(
            [(value.mean, value.half_width or 0) if value else (np.nan, 0) for value in estimates]
        ).T
