"""The views of a sweep: `results.csv`, a table in the terminal, its report and its W&B run."""

import csv
import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

from experiments.config import SweepSettings, WandbSettings
from experiments.folder import as_text, write_text
from experiments.reports import sweep_notes as notes
from experiments.reports import sweep_tables as tables
from experiments.reports import terminal
from experiments.reports.comparison import TIE, Comparison
from experiments.reports.coverage import describe
from experiments.reports.theme import themed
from research.errors import InputError
from research.settings import build

if TYPE_CHECKING:
    from experiments.reports.page import PageSection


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
    comparison = Comparison([path], build(SweepSettings, sweep, "sweep"), since, sketch=html)
    publish_comparison(comparison, path, html=html)
    if comparison.finished and wandb and wandb["mode"] != "disabled":
        from experiments.reports.tracking import log_comparison

        log_comparison(build(WandbSettings, wandb, "wandb"), path, comparison.columns())
    return not _failures(comparison)


def publish_comparison(comparison: Comparison, out: Path, *, html: bool) -> None:
    """Prints a comparison, and writes its files to the folder `out`.

    Raises an `InputError`, and writes nothing, if the user's window leaves no run to compare.
    """
    missed = any(run.misses_window for run in comparison.runs)
    if comparison.window and missed and not comparison.finished:
        raise InputError(
            f"no request of any run arrived {describe(comparison.window)}; "
            "give `python -m experiments.report` an earlier window"
        )
    if comparison.runs:
        out.mkdir(parents=True, exist_ok=True)
        _write_csv(out / "results.csv", comparison.columns())
    if comparison.answered:
        _show(comparison)
        if html and comparison.finished:
            _write_report(out, comparison)
        terminal.say(f"Results are in {out}")
    if failures := _failures(comparison):
        count = f"{len(failures)} of {len(comparison.runs)}"
        terminal.error(f"{count} jobs failed; the reasons are in {out / 'results.csv'}")
        for failure in failures[: notes.MOST_NAMED]:
            terminal.notice(failure)


def _failures(comparison: Comparison) -> list[str]:
    failed = [run for run in comparison.runs if run.error and not run.misses_window]
    return [f"job {run.name} failed: {run.error}" for run in failed]


def _write_csv(path: Path, columns: dict[str, list[Any]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(as_text, columns))
    for row in zip(*columns.values(), strict=True):
        writer.writerow(as_text(cell) if isinstance(cell, str) else cell for cell in row)
    write_text(path, text.getvalue())


def _show(comparison: Comparison) -> None:
    terminal.table(*tables.metrics(comparison, intervals=False), labels=len(comparison.keys))
    if comparison.custom_metrics:
        terminal.table(
            *tables.custom_metrics(comparison, intervals=False), labels=len(comparison.keys)
        )
    if comparison.finished:
        terminal.say(notes.covered(comparison))
    if comparison.rival_key and not comparison.has_intervals:
        terminal.say(notes.ONE_SEED)
    if comparison.claim:
        terminal.say(comparison.claim.title)
        findings = tables.findings(comparison, comparison.claim)
        terminal.table(*findings, labels=tables.FINDING_LABELS)
    for warning in notes.warnings(comparison):
        terminal.notice(warning)


@themed()
def _write_report(out: Path, comparison: Comparison) -> None:
    """Writes `report.html`, and each of its figures as a PDF in `figures/`."""
    from experiments.reports.page import PageSection, write_page

    sections = []
    title = f"Sweep over {', '.join(comparison.varied) or 'one setting'}"
    if len(comparison.sweeps) > 1:
        title = f"{len(comparison.sweeps)} sweeps, over {', '.join(comparison.varied)}"
        header, rows = tables.sweeps(comparison)
        sections.append(PageSection("The sweeps", table=(header, rows), labels=len(header)))
    sections += _figure_sections(out / "figures", comparison)
    sections += _table_sections(comparison)

    versions = " and ".join(notes.versions(comparison.finished))
    runs = f"{len(comparison.runs)} runs, {notes.origin(comparison)} with Headway {versions}"
    lead = f"{runs}. {notes.covered(comparison)} results.csv has every number."
    warnings = _failures(comparison) + notes.warnings(comparison)
    write_page(out / "report.html", title, lead, warnings, sections)


def _figure_sections(folder: Path, comparison: Comparison) -> "list[PageSection]":
    from experiments.reports.page import PageSection
    from experiments.reports.sweep_figures import FIGURE_NAMES, draw

    folder.mkdir(exist_ok=True)
    for name in FIGURE_NAMES:  # an earlier report's figure would pass for one of these
        (folder / f"{name}.pdf").unlink(missing_ok=True)
    sections = []
    for name, title, figure in draw(comparison):
        figure.savefig(folder / f"{name}.pdf")
        section = PageSection(title, figure=figure)
        if name == "claim" and comparison.claim:
            section.table = tables.findings(comparison, comparison.claim)
            section.labels = tables.FINDING_LABELS
        sections.append(section)
    return sections


def _table_sections(comparison: Comparison) -> "list[PageSection]":
    from experiments.reports.page import PageSection

    sections = []
    header, rows = tables.winners(comparison)
    if rows and comparison.has_intervals:
        text = (
            f"A winner leads every other by more than {TIE:.0%}, and beyond the 95% interval of "
            "their difference, paired by seed. Otherwise those that nobody beats tie."
        )
        sections.append(PageSection("Who wins where", text, (header, rows), labels=len(header)))
    elif rows:
        text = f"{notes.ONE_SEED} A lead of up to {TIE:.0%} is a tie."
        title = "Who leads on this seed"
        sections.append(PageSection(title, text, (header, rows), labels=len(header)))

    text = "A latency with no percentile is the mean over finished requests."
    if comparison.has_intervals:
        text = f"Means over seeds, with 95% intervals. {text}"
    metrics = tables.metrics(comparison, intervals=True)
    sections.append(PageSection("Comparison", text, metrics, labels=len(comparison.keys)))
    if comparison.custom_metrics:
        own = tables.custom_metrics(comparison, intervals=True)
        title = "The policies' own metrics, in numbers"
        sections.append(PageSection(title, table=own, labels=len(comparison.keys)))

    header, rows = tables.changes(comparison)
    if rows:
        title = f"Against {comparison.baseline_name}"
        text = "The change in each metric, paired by seed, with both runs covered alike."
        sections.append(PageSection(title, text, (header, rows), labels=len(comparison.keys)))
    return sections
