"""A plan's figures."""

import math
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from experiments.config import Settings
from experiments.config.settings import percentile_key
from experiments.planning.advice import Advice
from experiments.planning.layouts import Layout
from experiments.planning.periods import Scaling
from experiments.planning.trial import Trial
from experiments.reports import wording
from experiments.reports.style import BLACK, BLUE, GREY, PALETTE, logarithmic, panels

LEGEND_COLUMNS = 5
LIMIT: dict[str, Any] = {"color": BLACK, "linestyle": "--", "linewidth": 1}
STAR: dict[str, Any] = {"markeredgecolor": "black", "markersize": 15, "zorder": 3}


def cost_figure(
    tried: list[Trial], advised: list[Advice], prices: dict[str, float], settings: Settings
) -> Figure:
    """Plots attainment and tail latencies against cost, with the SLOs as lines."""
    tiers = settings.tiers.values()
    latencies = ["ttft_s", "tpot_s"]
    if any(tier.e2e_s for tier in tiers):
        latencies.append("e2e_s")
    legend_rows = math.ceil((len(prices) + 3) / LEGEND_COLUMNS)  # three entries explain the marks
    figure, axes = panels(1 + len(latencies), height=3.6, top=0.3 + 0.2 * legend_rows)
    advised_layouts = {advice.layout for advice in advised}
    colours = {gpu: PALETTE[index % len(PALETTE)] for index, gpu in enumerate(prices)}
    for trial in tried:
        layout = trial.layout
        colour = colours[layout.gpu]
        marker = {
            "marker": "o",
            "markersize": 5,
            "markerfacecolor": "none" if trial.broken else colour,
        }
        if layout in advised_layouts:
            marker = {"marker": "*", **STAR}
        tails_s = [trial.metrics[latency]["p99"] or math.nan for latency in latencies]
        for axis, value in zip(axes, [trial.attainment, *tails_s], strict=True):
            axis.plot(prices[layout.gpu] * layout.gpus, value, color=colour, **marker)

    attainment_axis, *latency_axes = axes
    attainment_axis.axhline(settings.slo.attainment, **LIMIT)
    attainment_axis.set(ylabel="Requests within the SLOs", ylim=(-0.04, 1.06))
    attainment_axis.yaxis.set_major_formatter(PercentFormatter(1))
    for axis, latency in zip(latency_axes, latencies, strict=True):
        for limit_s in {getattr(tier, latency) for tier in tiers} - {None}:
            axis.axhline(limit_s, **LIMIT)
        axis.set(ylabel=f"p99 {wording.LATENCIES[latency]} (s)")
        if percentile := getattr(settings.slo, percentile_key(latency)):
            axis.set_title(f"The SLO is for p{percentile:g}", fontsize="medium")
        if 0 < axis.dataLim.y0 < math.inf:
            logarithmic(axis, "y")
    for axis in axes:
        axis.margins(x=0.1)
        axis.set(xlabel="Cost per hour", xlim=(0, None))
    uncalibrated = {trial.layout.gpu for trial in tried if not trial.calibrated}
    _add_legend(figure, attainment_axis, colours, uncalibrated)
    return figure


def _add_legend(
    figure: Figure, axis: Axes, colours: dict[str, str], uncalibrated: set[str]
) -> None:
    for gpu, colour in colours.items():
        label = f"{gpu} (uncalibrated)" if gpu in uncalibrated else gpu
        axis.plot([], [], "*", color=colour, label=label, **STAR)
    axis.plot([], [], "o", color=GREY, label="met the SLOs")
    axis.plot([], [], "o", color=GREY, markerfacecolor="none", label="missed them")
    axis.plot([], [], label="SLO", **LIMIT)
    figure.legend(*axis.get_legend_handles_labels(), ncols=LEGEND_COLUMNS, loc="upper center")


def periods_figure(scaling: Scaling, fixed: Layout) -> Figure:
    """Plots the load, and the GPUs that it needs, over time."""
    periods = scaling.periods
    edges_min = [period.start_s / 60 for period in periods] + [periods[-1].end_s / 60]
    figure, axes = panels(2)
    load_axis, gpus_axis = axes
    load_axis.stairs(
        [period.requests_per_s for period in periods],
        edges_min,
        baseline=None,
        color=GREY,
        linewidth=1.5,
    )
    load_axis.set(ylabel="Requests/s")
    needed = [period.gpus for period in periods]
    gpus_axis.stairs(needed, edges_min, baseline=None, color=BLUE, linewidth=2, label="needed")
    gpus_axis.axhline(fixed.gpus, label="the fixed fleet", **LIMIT)
    gpus_axis.set(ylabel="GPUs")
    gpus_axis.yaxis.set_major_locator(MaxNLocator(nbins=5, integer=True))
    gpus_axis.legend(ncols=2, loc="lower left", bbox_to_anchor=(0, 1))
    for axis in axes:
        axis.set(xlabel="Time (min)", ylim=(0, 1.1 * axis.dataLim.y1))
    return figure
