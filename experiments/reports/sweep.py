"""The views of a sweep: `results.csv`, the comparison in the terminal, its report and its W&B run."""

import csv
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

from experiments import terminal, wording
from experiments.config import SweepSettings, WandbSettings
from experiments.config.claims import Claim
from experiments.folder import as_text, write_text
from experiments.reports.comparison import Comparison, Estimate
from research.settings import build

METRICS: dict[str, tuple[str, Callable[[float | None], str]]] = {
    "ttft_s.mean": ("TTFT", wording.seconds),
    "ttft_s.p99": ("TTFT p99", wording.seconds),
    "tpot_s.mean": ("TPOT", wording.seconds),
    "itl_s.p99": ("ITL p99", wording.seconds),
    "e2e_s.mean": ("E2E", wording.seconds),
    "output_tokens_per_s": ("Tokens/s", wording.amount),
    "slo_attainment": ("SLO met", wording.percent),
}
PAIRED = ("ttft_s.mean", "ttft_s.p99", "tpot_s.mean", "itl_s.p99", "e2e_s.mean")
TIE = 0.01


def report_sweep(
    path: Path,
    *,
    html: bool,
    sweep: dict[str, Any],
    wandb: dict[str, Any] | None = None,
    since: float = 0,
) -> bool:
    """Returns whether every job succeeded."""
    options = build(SweepSettings, sweep, "sweep")
    comparison = Comparison(path, options, since)
    columns, failed = comparison.columns(), [point for point in comparison.points if point.error]
    if comparison.points:
        text = io.StringIO()
        rows = [list(columns), *zip(*columns.values(), strict=True)]
        csv.writer(text).writerows(
            [as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
        )
        write_text(path / "results.csv", text.getvalue())
    if comparison.finished:
        terminal.table(*_table(comparison, intervals=False), labels=len(comparison.keys))
        if comparison.claim:
            terminal.say(comparison.claim.title)
            terminal.table(*_findings(comparison, comparison.claim), labels=3)
        for warning in _warnings(comparison, options):
            terminal.notice(warning)
        if html:
            _write_report(path, comparison, options)
        if wandb and wandb["mode"] != "disabled":
            from experiments.reports.tracking import log_comparison

            log_comparison(build(WandbSettings, wandb, "wandb"), path, columns)
        terminal.say(f"Results are in {path}")
    if failed:
        terminal.error(
            f"{len(failed)} of {len(comparison.points)} jobs failed; the reasons are in {path / 'results.csv'}"
        )
    return not failed


def _shown(estimate: Estimate | None, show: Callable[[float | None], str], interval: bool) -> str:
    if estimate is None:
        return "-"
    if not (interval and estimate.half_width):
        return show(estimate.mean)
    if show in (wording.seconds, wording.amount):  # a share is shorter than a second unit
        return f"{show(estimate.mean)} ±{estimate.half_width / estimate.mean:.0%}"
    return f"{show(estimate.mean)} ±{show(estimate.half_width)[:-1]}"


def _findings(comparison: Comparison, claim: Claim) -> wording.Grid:
    rows = []
    for finding in claim.findings:
        lead = [finding.what, finding.published]
        for cell in comparison.in_order():
            settings = dict(zip(comparison.keys, cell, strict=True))
            if any(
                settings.pop(key, str(value)) != str(value) for key, value in finding.of.items()
            ):
                continue
            if finding.over or finding.per:
                ours = _shown(
                    comparison.ratio(cell, finding.metric, finding.over, finding.per),
                    wording.times,
                    True,
                )
            else:
                ours = _shown(
                    comparison.estimate(cell, finding.metric),
                    wording.format_of(finding.metric),
                    True,
                )
            if ours == "-":  # the cell that the others are divided by
                continue
            rows.append(
                [
                    *lead,
                    ", ".join(
                        f"{key.rpartition('.')[2]}={value}" for key, value in settings.items()
                    ),
                    ours,
                ]
            )
            lead = ["", ""]
    return ["", "Published", "At", f"Ours ({_kinds(comparison)})"], rows


def _kinds(comparison: Comparison) -> str:
    return " and ".join(
        sorted(
            {
                "simulated" if point.results["simulated"] else "measured"
                for point in comparison.finished
            }
        )
    )


def _table(comparison: Comparison, intervals: bool) -> wording.Grid:
    rows, metrics = [], METRICS
    if all("capacity.rate_per_s" in point.results for point in comparison.finished):
        metrics = {"capacity.rate_per_s": ("Capacity (requests/s)", wording.amount), **METRICS}
    for cell in comparison.in_order():
        finished, submitted = (
            sum(p.results[f"requests.{key}"] for p in comparison.cells[cell])
            for key in ("finished", "submitted")
        )
        values = [
            _shown(comparison.estimate(cell, metric), show, intervals)
            for metric, (_, show) in metrics.items()
        ]
        rows.append(
            [*cell, *values, f"{finished:,}/{submitted:,}" + " *" * comparison.overloaded(cell)]
        )
    return [
        *(key.removeprefix("workload.").removeprefix("policy.") for key in comparison.keys),
        *(name for name, _ in metrics.values()),
        "Finished",
    ], rows


def _winners(comparison: Comparison) -> wording.Grid:
    """The policy with the best mean, among those that share the other settings."""
    at = comparison.keys.index(comparison.rival_key or "")
    contests: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
    for cell in comparison.in_order():
        contests.setdefault((*cell[:at], *cell[at + 1 :]), []).append(cell)

    def best(cells: list[tuple[str, ...]], metric: str) -> str:
        sign = 1 if metric in PAIRED else -1
        costs = {
            cell[at]: sign * value.mean
            for cell in cells
            if (value := comparison.estimate(cell, metric))
        }
        least = min(costs.values(), default=0)
        return (
            ", ".join(name for name, cost in costs.items() if cost <= least + TIE * abs(least))
            or "-"
        )

    others = [*comparison.keys[:at], *comparison.keys[at + 1 :]]
    rows = [[*key, *(best(cells, metric) for metric in METRICS)] for key, cells in contests.items()]
    return [*others, *(name for name, _ in METRICS.values())], rows


def _warnings(comparison: Comparison, options: SweepSettings) -> list[str]:
    notes = []
    if any(map(comparison.overloaded, comparison.cells)):
        notes.append(
            "* overloaded: the queue kept growing, so latencies depend on how long the run was"
        )
    if oracles := {
        comparison.series_name(cell)
        for cell, points in comparison.cells.items()
        if points[0].results["used_oracle"]
    }:
        notes.append(
            f"told true output lengths, which no real server knows: {'; '.join(sorted(oracles))}"
        )
    if options.warmup_s:
        notes.append(
            f"requests that arrived in the first {options.warmup_s:g} s are left out, except from ITL"
        )
    return notes


def _write_report(path: Path, comparison: Comparison, options: SweepSettings) -> None:
    from experiments.reports.style import Section, write_page
    from experiments.reports.sweep_figures import draw

    labels = len(comparison.keys)
    sections = []
    (path / "figures").mkdir(exist_ok=True)
    for name, (title, figure) in draw(comparison).items():
        figure.savefig(path / "figures" / f"{name}.pdf")
        findings = (
            _findings(comparison, comparison.claim)
            if name == "claim" and comparison.claim
            else None
        )
        sections.append(Section(title, table=findings, figure=figure, labels=3))
    if comparison.baseline:
        winners = _winners(comparison)
        sections.append(
            Section(
                "Who wins where",
                f"The best, and any within {TIE:.0%}.",
                winners,
                labels=len(winners[0]),
            )
        )
    seeds = "Means over seeds, with 95% intervals. " * ("seed" in comparison.varied)
    sections.append(
        Section(
            "Comparison",
            f"{seeds}TTFT, TPOT and E2E are means over finished requests.",
            _table(comparison, True),
            labels=labels,
        )
    )
    if comparison.baseline:
        differences = {
            cell: [comparison.against_baseline(cell, metric) for metric in PAIRED]
            for cell in comparison.in_order()
        }
        rows = [
            [*cell, *(_shown(value, wording.percent, True) for value in values)]
            for cell, values in differences.items()
            if any(values)
        ]
        table = [*comparison.keys, *(METRICS[metric][0] for metric in PAIRED)], rows
        sections.append(
            Section(
                f"Against {comparison.baseline}",
                "The change in each latency, paired by seed. Negative is faster.",
                table,
                labels=labels,
            )
        )
    failures = [
        f"job {point.folder} failed: {point.error}" for point in comparison.points if point.error
    ]
    lead = f"{len(comparison.points)} runs, {_kinds(comparison)}. results.csv has every number."
    write_page(
        path / "report.html",
        f"Sweep over {', '.join(comparison.varied) or 'one setting'}",
        lead,
        failures + _warnings(comparison, options),
        sections,
    )
