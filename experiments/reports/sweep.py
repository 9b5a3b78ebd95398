"""The views of a sweep: `results.csv`, a table in the terminal, its report and its W&B run."""

import csv
import io
from pathlib import Path
from typing import Any

from experiments.config import SweepSettings, WandbSettings
from experiments.folder import as_text, write_text
from experiments.reports import sweep_tables as tables
from experiments.reports import terminal
from experiments.reports.comparison import Comparison
from research.settings import build


def report_sweep(
    path: Path,
    *,
    html: bool,
    sweep: dict[str, Any],
    wandb: dict[str, Any] | None = None,
    since: float = 0,
) -> bool:
    """Compares the runs in a sweep's folder, and returns whether every one succeeded.

    `sweep` and `wandb` are those sections of the config. Runs from before the timestamp `since`
    are left out.
    """
    comparison = Comparison(path, build(SweepSettings, sweep, "sweep"), since)
    columns = comparison.columns()
    results = path / "results.csv"
    if comparison.runs:
        _write_csv(results, columns)
    if comparison.finished:
        _show(comparison)
        if html:
            _write_report(path, comparison)
        if wandb and wandb["mode"] != "disabled":
            from experiments.reports.tracking import log_comparison

            log_comparison(build(WandbSettings, wandb, "wandb"), path, columns)
        terminal.say(f"Results are in {path}")
    if comparison.failed:
        count = f"{len(comparison.failed)} of {len(comparison.runs)}"
        terminal.error(f"{count} jobs failed; the reasons are in {results}")
    return not comparison.failed


def _write_csv(path: Path, columns: dict[str, list[Any]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(as_text, columns))
    for row in zip(*columns.values(), strict=True):
        writer.writerow(as_text(cell) if isinstance(cell, str) else cell for cell in row)
    write_text(path, text.getvalue())


def _show(comparison: Comparison) -> None:
    terminal.table(*tables.metrics(comparison, intervals=False), labels=len(comparison.keys))
    if comparison.claim:
        terminal.say(comparison.claim.title)
        findings = tables.findings(comparison, comparison.claim)
        terminal.table(*findings, labels=tables.FINDING_LABELS)
    for warning in tables.warnings(comparison):
        terminal.notice(warning)


def _write_report(path: Path, comparison: Comparison) -> None:
    """Writes `report.html`, and each of its figures as a PDF in `figures/`."""
    from experiments.reports.page import PageSection, write_page
    from experiments.reports.sweep_figures import draw

    sections = []
    (path / "figures").mkdir(exist_ok=True)
    for name, title, figure in draw(comparison):
        figure.savefig(path / "figures" / f"{name}.pdf")
        section = PageSection(title, figure=figure)
        if name == "claim" and comparison.claim:
            section.table = tables.findings(comparison, comparison.claim)
            section.labels = tables.FINDING_LABELS
        sections.append(section)

    if comparison.policy_key and comparison.baseline:
        text = f"The best, and any within {tables.TIE:.0%}."
        header, rows = tables.winners(comparison, comparison.policy_key)
        sections.append(PageSection("Who wins where", text, (header, rows), labels=len(header)))

    text = "TTFT, TPOT and E2E are means over finished requests."
    if "seed" in comparison.varied:
        text = f"Means over seeds, with 95% intervals. {text}"
    metrics = tables.metrics(comparison, intervals=True)
    sections.append(PageSection("Comparison", text, metrics, labels=len(comparison.keys)))

    if comparison.baseline:
        title = f"Against {comparison.baseline}"
        text = "The change in each latency, paired by seed. Negative is faster."
        changes = tables.changes(comparison)
        sections.append(PageSection(title, text, changes, labels=len(comparison.keys)))

    title = f"Sweep over {', '.join(comparison.varied) or 'one setting'}"
    runs = f"{len(comparison.runs)} runs, {tables.origin(comparison)}"
    lead = f"{runs}. results.csv has every number."
    failures = [f"job {run.folder} failed: {run.error}" for run in comparison.failed]
    write_page(path / "report.html", title, lead, failures + tables.warnings(comparison), sections)
