"""The views of one run: its HTML report, its Perfetto trace and its W&B run."""

import gc
import json
from typing import Any

from experiments import wording
from experiments.config import Setup
from experiments.folder import RunFolder, write_text
from experiments.reports.series import time_series
from research.results.tables import Table


def publish(setup: Setup) -> None:
    gc.collect()  # the run's record, whose actors refer to each other
    run = RunFolder(setup.invocation.folder)
    requests = run.requests()
    series = time_series(run, requests)
    if setup.config["report"]:
        write_report(run, requests, series)
    if setup.config["perfetto"]:
        write_perfetto(run, requests)
    if setup.wandb.mode != "disabled":
        from experiments.reports.tracking import log_run

        log_run(setup, run, requests, series)


def write_report(run: RunFolder, requests: Table, series: Table) -> None:
    from experiments.reports import run_figures as figures
    from experiments.reports.style import Section, write_page

    summary, total = run.summary, len(requests["id"])
    shown = (
        f"These are the {figures.SEATS} of {total:,} that arrived around the one with the worst TTFT."
        * (total > figures.SEATS)
    )
    sections = [
        Section(
            "Headline numbers",
            table=([], [list(line) for line in wording.headlines(summary)]),
            labels=2,
        ),
        Section(
            "Latency",
            "Of finished requests.",
            wording.latency_table(summary),
            figures.distributions(requests),
        ),
        Section(
            "Seat chart",
            f"What each request was doing at each moment. {shown}",
            figure=figures.seat_chart(run, requests),
        ),
    ]
    if summary["steps"] is None:
        about = (
            "A client sees no steps, so in the seat chart a request waits until its first token."
        )
        sections.append(Section("Over time", about, figure=figures.in_flight(series)))
    else:
        about = "Busy is time in steps. Useful is needed work over the device's peak."
        sections.append(Section("Over time", about, figure=figures.over_time(series)))
        sections.append(
            Section(
                "Where latency and compute went", figure=figures.where_it_went(summary, requests)
            )
        )
    for kind in (kind for kind in wording.GROUPS if summary[kind]):
        sections.append(
            Section(kind.title(), table=wording.group_table(summary, kind, most=100), labels=2)
        )
    sections.append(Section("Overrides", " ".join(summary["run"]["overrides"]) or "None."))
    write_page(
        run.path / "report.html",
        wording.title(summary),
        summary["run"]["workload"],
        wording.warnings(summary),
        sections,
    )


def write_perfetto(run: RunFolder, requests: Table) -> None:
    """Chrome's trace event format, with one track for each request."""

    def event(name: str, row: int, start_s: float, end_s: float, **args: Any) -> dict[str, Any]:
        return {
            "name": name,
            "ph": "X",
            "pid": 1,
            "tid": row + 1,
            "ts": start_s * 1e6,
            "dur": (end_s - start_s) * 1e6,
            "args": args,
        }

    events = []
    for row, (name, arrival_s, queue_s) in enumerate(
        zip(requests["id"], requests["arrival_s"], requests["queue_s"], strict=True)
    ):
        events.append(
            {
                "name": "thread_name",
                "ph": "M",
                "pid": 1,
                "tid": row + 1,
                "args": {"name": f"request {name}"},
            }
        )
        events.append(event("waiting", row, arrival_s, arrival_s + queue_s))
    timeline = run.timeline()
    columns = (
        timeline[key].tolist()
        for key in ("activity", "request", "start_s", "end_s", "steps", "tokens")
    )
    events += [
        event(*span, steps=steps, tokens_per_step=tokens)
        for *span, steps, tokens in zip(*columns, strict=True)
    ]
    write_text(run.path / "trace.json", json.dumps({"traceEvents": events}))
