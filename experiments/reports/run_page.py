"""A run's `report.html`."""

from pathlib import Path
from typing import Any

import numpy as np

from experiments.folder import RunFolder
from experiments.reports import coverage, wording
from experiments.reports import run_figures as figures
from experiments.reports.page import PageSection, write_page
from experiments.reports.theme import themed
from experiments.reports.wording import Summary
from research.results.history import Table

MOST_GROUP_ROWS = 100


@themed()
def write_report(
    run: RunFolder, summary: Summary, requests: Table, series: Table, out: Path
) -> None:
    """Writes `report.html` in the folder `out`. It covers the window of `summary`, if any."""
    rows = np.flatnonzero(coverage.window_of(summary).holds(requests["arrival_s"]))
    headlines = [list(line) for line in wording.headlines(summary)]
    if "capacity" in summary:
        headlines.insert(0, ["Capacity", wording.capacity(summary)])
    latencies = wording.latency_table(summary)
    distributions = figures.distributions(summary, requests)
    seats = "What each request was doing at each moment."
    if len(rows) > figures.SEATS:
        seats += (
            f" These are the {figures.SEATS} of {len(rows):,} "
            "that arrived around the one with the worst TTFT."
        )
    sections = [
        PageSection("Headline numbers", table=([], headlines), labels=2),
        PageSection("Latency", "Of finished requests.", latencies, distributions),
    ]
    if summary.get("custom"):
        table = wording.custom_table(summary, most=MOST_GROUP_ROWS)
        sections.append(PageSection("The policy's own metrics", table=table))
    chart = figures.seat_chart(run.timeline, summary, requests, rows)
    sections.append(PageSection("Seat chart", seats, figure=chart))

    if summary["steps"] is None:
        text = "A client sees no steps, so in the seat chart a request waits until its first token."
        sections.append(PageSection("Over time", text, figure=figures.in_flight(summary, series)))
    else:
        text = "Busy is time in steps. Useful is needed work over the device's peak."
        sections.append(PageSection("Over time", text, figure=figures.over_time(summary, series)))
        breakdown = figures.where_it_went(run, summary, requests, rows)
        sections.append(PageSection("Where latency and compute went", figure=breakdown))

    for kind in wording.GROUPS:
        if summary[kind]:
            table = wording.group_table(summary, kind, most=MOST_GROUP_ROWS)
            sections.append(PageSection(kind.title(), table=table, labels=2))
    sections.append(PageSection("Overrides", " ".join(summary["run"]["overrides"]) or "None."))
    sections.append(PageSection("Made by", _made_by(summary["run"])))
    write_page(
        out / "report.html",
        wording.title(summary),
        summary["run"]["workload"],
        wording.warnings(summary),
        sections,
    )


def _made_by(about: dict[str, Any]) -> str:
    text = f"Headway {wording.version(about)}."
    if about.get("policy_hash"):
        text += f" The hash of the policy's code is {about['policy_hash']}."
    return text
