"""`python -m experiments.dashboard`: a ready W&B workspace for the project's runs."""

import json
import os
from typing import Any

from experiments import cli, folder
from experiments.config import Setup
from experiments.reports import terminal
from research.errors import HeadwayError, InputError

SUMMARIES = {
    "Mean TTFT (s)": "ttft_s/mean",
    "p99 TTFT (s)": "ttft_s/p99",
    "Mean TPOT (s)": "tpot_s/mean",
    "p99 gap between tokens (s)": "itl_s/p99",
    "SLO attainment": "slo_attainment",
    "Output tokens/s": "output_tokens_per_s",
}
SERIES = {
    "Waiting requests": "waiting",
    "Running requests": "running",
    "Share of the KV pool in use": "kv_use",
    "Share of time in steps": "busy",
    "Prefill tokens/s": "prefill_tokens_per_s",
    "Decode tokens/s": "decode_tokens_per_s",
}


def build_workspace(entity: str, project: str) -> Any:
    """Returns a workspace that plots only what runs log. Nothing is sent until it is saved."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    try:
        from wandb_workspaces import workspaces
        from wandb_workspaces.reports import v2 as panels
    except ImportError as error:
        raise InputError(
            'the dashboard needs the `dashboard` extra: pip install ".[dashboard]"'
        ) from error

    rate = panels.Config("workload.rate")
    against_load = []
    by_run = []
    for title, key in SUMMARIES.items():
        against_load.append(panels.ScatterPlot(title=title, x=rate, y=panels.SummaryMetric(key)))
        by_run.append(panels.BarPlot(title=title, metrics=[key]))
    over_time = []
    for title, key in SERIES.items():
        plot = panels.LinePlot(title=title, x="time_s", y=[f"series/{key}"], title_x="Time (s)")
        over_time.append(plot)
    reports = [
        panels.MediaBrowser(media_keys=["report"]),
        panels.WeavePanelSummaryTable(table_name="request_table"),
    ]
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="Headway",
        sections=[
            workspaces.Section(name="Against load", panels=against_load, is_open=True),
            workspaces.Section(name="By run", panels=by_run, is_open=True),
            workspaces.Section(name="Over time", panels=over_time, is_open=True),
            workspaces.Section(name="Reports", panels=reports, is_open=True),
        ],
        runset_settings=workspaces.RunsetSettings(groupby=[workspaces.Config("labels.policy")]),
    )


def dashboard(setup: Setup) -> None:
    """Writes the workspace's layout to a file, and saves it to W&B if that is online."""
    settings = setup.settings.wandb
    path = setup.invocation.folder / "workspace.json"
    if settings.mode == "online" and not settings.entity:
        raise InputError("wandb.entity must be set to save a workspace")
    workspace = build_workspace(settings.entity or "entity", settings.project)
    layout = []
    for section in workspace.sections:
        layout.append({"section": section.name, "panels": list(map(repr, section.panels))})
    folder.write_text(path, json.dumps(layout, indent=1))
    if settings.mode != "online":
        terminal.say(
            f"The workspace's layout is in {path}. "
            "To save it to W&B, add wandb.mode=online wandb.entity=NAME"
        )
        return
    try:
        terminal.say(f"Saved: {workspace.save().url}")
    except Exception as error:  # the client raises many kinds
        raise HeadwayError(f"W&B did not save the workspace: {error}") from error


if __name__ == "__main__":
    cli.main(dashboard)
