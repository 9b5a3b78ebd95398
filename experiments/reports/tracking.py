"""Weights & Biases. It is only a view: by the time anything is logged, the results are on disk."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from experiments import terminal
from experiments.config import Setup, WandbSettings
from experiments.folder import RunFolder
from experiments.reports.comparison import DETAILS, flatten
from research.results.tables import Table

TABLE_ROWS = 10_000  # where W&B cuts a table
TABLE_COLUMNS = (
    "id",
    "status",
    "tier",
    "arrival_s",
    "prompt_tokens",
    "output_tokens",
    "ttft_s",
    "tpot_s",
    "e2e_s",
)


def log_run(setup: Setup, run: RunFolder, requests: Table, series: Table) -> None:
    def log(wandb: Any, tracked: Any) -> None:
        tracked.define_metric("series/*", step_metric="time_s", summary="none")
        for row in zip(*(values.tolist() for values in series.values()), strict=True):
            tracked.log(
                {
                    name if name == "time_s" else f"series/{name}": value
                    for name, value in zip(series, row, strict=True)
                }
            )
        media = {
            "request_table": _table(
                wandb, {name: requests[name][:TABLE_ROWS].tolist() for name in TABLE_COLUMNS}
            )
        }
        for name in ("ttft_s", "tpot_s", "e2e_s"):
            if len(
                values := requests[name][
                    (requests["status"] == "finished") & ~np.isnan(requests[name])
                ]
            ):
                media[f"histogram/{name}"] = wandb.Histogram(values)
        tracked.log(media | _page(wandb, run.path))
        numbers = {key: value for key, value in run.summary.items() if key not in DETAILS}
        tracked.summary.update(flatten(numbers, "/"))

    invocation, labels = setup.invocation, setup.labels
    others = [
        override
        for override in invocation.overrides
        if not override.startswith(("policy=", "wandb.", "report="))
    ]
    name = " ".join([labels["policy"], *(override.rpartition("/")[2] for override in others)])[:120]
    _track(
        log,
        setup.wandb,
        run.path,
        invocation.sweep,
        name=name,
        job_type="run",
        config=run.summary["config"] | {"labels": labels},
    )


def log_comparison(settings: WandbSettings, sweep: Path, columns: Mapping[str, list[Any]]) -> None:
    def log(wandb: Any, tracked: Any) -> None:
        tracked.log({"comparison": _table(wandb, columns)} | _page(wandb, sweep))

    _track(log, settings, sweep, sweep, name="comparison", job_type="comparison")


def _track(
    log: Any, settings: WandbSettings, folder: Path, sweep: Path | None, **details: Any
) -> None:
    group = settings.group or (sweep and "/".join(sweep.resolve().parts[-2:]))
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # offline should mean offline
    try:
        import wandb

        quiet = wandb.Settings(
            silent=settings.mode == "offline",
            console="off",
            disable_git=True,
            x_disable_stats=True,
            x_disable_meta=True,
            x_save_requirements=False,
        )
        place: dict[str, Any] = {
            "project": settings.project,
            "entity": settings.entity,
            "group": group,
            "dir": folder,
        }
        with wandb.init(mode=settings.mode, settings=quiet, **place, **details) as tracked:
            log(wandb, tracked)
    except Exception as error:  # whatever goes wrong there must not fail a finished run
        terminal.notice(
            f"W&B logging failed ({type(error).__name__}: {error}); the results are in {folder}"
        )


def _table(wandb: Any, columns: Mapping[str, list[Any]]) -> Any:
    return wandb.Table(
        columns=list(columns),
        data=list(map(list, zip(*columns.values(), strict=True))),
        allow_mixed_types=True,
    )


def _page(wandb: Any, folder: Path) -> dict[str, Any]:
    page = folder / "report.html"
    return (
        {"report": wandb.Html(page.read_text(encoding="utf-8"), inject=False)}
        if page.exists()
        else {}
    )
