"""A plan in the terminal and as a page."""

import math
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from experiments.planning.advice import Advice, describe
from experiments.planning.trials import Trial
from experiments.reports import terminal, wording

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Plan:
    """The outcome of a search over several GPU types."""

    advice: list[Advice]  # the cheapest first
    hopeless: list[str]  # for each GPU that will not do, why not
    screened: list[Trial]  # all that were tried on the sample
    prices: dict[str, float]


def show_plan(plan: Plan, terms: str) -> None:
    """`terms` says what the layouts were held to."""
    terminal.say(f"\n{terms}")
    if plan.advice:
        terminal.table(*_table(plan.advice))
    for advice in plan.advice:
        terminal.say(describe(advice.layout))
        for name, text in _details(advice):
            terminal.say(f"  {name:<15}{text}")


def write_plan_report(folder: Path, plan: Plan, terms: str, *, model: str, workload: str) -> None:
    """Writes report.html, and its figure as plan.pdf."""
    from experiments.reports.page import PageSection, write_page

    figure = _figure(plan)
    figure.savefig(folder / "plan.pdf")
    sections = [
        PageSection("The cheapest of each GPU", terms, _table(plan.advice)),
        PageSection("Cost against latency", "Stars are from the whole workload.", figure=figure),
    ]
    for advice in plan.advice:
        sections.append(
            PageSection(describe(advice.layout), table=([], _details(advice)), labels=2)
        )
    write_page(folder / "report.html", f"A plan for {model}", workload, plan.hopeless, sections)


def _table(ranked: list[Advice]) -> wording.Grid:
    header = ["GPU", "Count", "TP", "Replicas", "Budget", "Cap"]
    header += ["Cost/h", "Per 1M tokens", "Per 1M output", "SLO met", "At busiest"]
    return header, [_row(advice) for advice in ranked]


def _row(advice: Advice) -> list[str]:
    layout = advice.layout
    replicas = str(layout.replicas)
    if layout.prefill_replicas:
        replicas = f"{layout.prefill_replicas}P + {layout.replicas}D"
    return [
        layout.gpu,
        str(layout.gpus),
        str(layout.tensor_parallel),
        replicas,
        str(layout.token_budget),
        str(layout.max_batch_size),
        wording.amount(advice.cost_per_hour),
        wording.amount(advice.cost_per_million_tokens),
        wording.amount(advice.cost_per_million_output_tokens),
        wording.percent(advice.slo_attainment),
        wording.percent(advice.busiest_window_attainment),
    ]


def _details(advice: Advice) -> list[list[str]]:
    return [
        *(["One fewer", reason] for reason in advice.one_fewer),
        ["Profile error", advice.profile_error],
        *(["Note", notice] for notice in advice.notices),
        ["Each replica", advice.vllm],
        ["Simulate it", shlex.join(["python", "-m", "experiments.run", *advice.overrides])],
    ]


def _figure(plan: Plan) -> "Figure":
    from experiments.reports.style import GREY, PALETTE, logarithmic, panels

    figure, axes = panels(2, height=3.8)
    for axis, metric in zip(axes, ("ttft_s", "tpot_s"), strict=True):
        for index, gpu in enumerate(plan.prices):
            _plot_gpu(axis, plan, gpu, metric, PALETTE[index % len(PALETTE)])
        label = wording.LATENCIES[metric]
        axis.set(xlabel="Cost per hour", ylabel=f"p99 {label} (s)", xlim=(0, None))
        if 0 < axis.dataLim.y0 < math.inf:
            logarithmic(axis, "y")
    left, _ = axes
    left.plot([], [], "o", color=GREY, label="met the SLOs in screening")
    left.plot([], [], "o", color=GREY, markerfacecolor="none", label="missed them")
    figure.legend(*left.get_legend_handles_labels(), ncols=7, loc="upper center")
    return figure


def _plot_gpu(axis: Any, plan: Plan, gpu: str, metric: str, colour: str) -> None:
    """Draws a dot for each layout that was screened, and a star for each that is advised."""
    for trial in plan.screened:
        if trial.layout.gpu == gpu and trial.summary:
            cost = plan.prices[gpu] * trial.layout.gpus
            p99_s = trial.summary[metric]["p99"] or math.nan
            fill = "none" if trial.broken else colour
            axis.plot(cost, p99_s, "o", color=colour, markerfacecolor=fill, markersize=5)
    advised = [advice for advice in plan.advice if advice.layout.gpu == gpu]
    costs = [advice.cost_per_hour for advice in advised]
    p99s_s = [getattr(advice, metric)["p99"] or math.nan for advice in advised]
    star = {"markeredgecolor": "black", "markersize": 15, "zorder": 3}
    axis.plot(costs, p99s_s, "*", color=colour, label=gpu, **star)
