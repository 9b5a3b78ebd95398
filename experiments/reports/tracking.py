"""Weights & Biases. It is only a view: by the time anything is logged, the results are on disk."""

import os
from collections.abc import Callable, Mapping
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from experiments.config import Setup, WandbSettings
from experiments.config.presets import flatten
from experiments.folder import RunFolder
from experiments.reports import terminal
from experiments.reports.sketches import SKETCHED
from experiments.reports.sweep_runs import compared
from research.results.history import Table

MAX_NAME_LENGTH = 120
TABLE_ROWS = 10_000  # where W&B cuts a table
TABLE_COLUMNS = ("id", "status", "tier", "arrival_s", "prompt_tokens", "output_tokens", *SKETCHED)

# Is given the `wandb` module, which is slow to import, and the open W&B run.
Log = Callable[[Any, Any], None]


def log_run(setup: Setup, run: RunFolder, requests: Table, series: Table) -> None:
    """Logs a run's config, summary, time series, requests and report."""

    def log(wandb: Any, tracked: Any) -> None:
        _log_series(tracked, series)
        own_columns = run.summary["run"].get("custom_columns", {}).values()
        media = _request_media(wandb, requests, [*TABLE_COLUMNS, *own_columns])
        tracked.log(media | _page(wandb, run.path))
        numbers = compared(run.summary) | {"interrupted": run.summary["run"]["interrupted"]}
        tracked.summary.update(flatten(numbers, "/"))

    _track(
        log,
        setup.settings.wandb,
        run.path,
        setup.invocation.sweep,
        name=_run_name(setup),
        job_type="run",
        config=run.summary["config"] | {"labels": asdict(setup.labels)},
    )


def log_comparison(settings: WandbSettings, sweep: Path, columns: Mapping[str, list[Any]]) -> None:
    """Logs a sweep's table and report, as one more run of its group."""

    def log(wandb: Any, tracked: Any) -> None:
        tracked.log({"comparison": _table(wandb, columns)} | _page(wandb, sweep))

    _track(log, settings, sweep, sweep, name="comparison", job_type="comparison")


def _track(
    log: Log,
    settings: WandbSettings,
    folder: Path,
    sweep: Path | None,
    *,
    name: str,
    job_type: str,
    config: dict[str, Any] | None = None,
) -> None:
    """Opens a W&B run for `log`. Whatever goes wrong is a notice, since the results are safe."""
    group = settings.group or None
    if sweep and not group:
        date_and_time = sweep.resolve().parts[-2:]
        group = "/".join(date_and_time)
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # offline should mean offline
    try:
        import wandb

        quiet: dict[str, Any] = {
            "silent": settings.mode == "offline",
            "console": "off",
            "disable_git": True,
        }
        not_given = {key: value for key, value in quiet.items() if not _variable(key.upper())}
        options = wandb.Settings(
            **not_given,
            x_disable_stats=True,
            x_disable_meta=True,
            x_save_requirements=False,
        )
        with wandb.init(
            mode=settings.mode,
            project=settings.project,
            entity=settings.entity,
            group=group,
            dir=_variable("DIR") or folder,
            id=_id(folder, sweep),
            name=_name(name, sweep),
            job_type=_variable("JOB_TYPE") or job_type,
            config=config,
            settings=options,
        ) as tracked:
            log(wandb, tracked)
    except Exception as error:
        terminal.notice(
            f"W&B logging failed ({type(error).__name__}: {error}); the results are in {folder}"
        )


def _variable(name: str) -> str | None:
    """Returns one of W&B's own variables, which an argument of ours would otherwise overrule."""
    return os.environ.get(f"WANDB_{name}") or None


def _id(folder: Path, sweep: Path | None) -> str | None:
    """In a sweep WANDB_RUN_ID is only a prefix, since runs that share an id are one run."""
    given = _variable("RUN_ID")
    if not (given and sweep):
        return given
    job = os.path.relpath(folder, sweep)
    if job == os.curdir:
        return f"{given}-comparison"
    if job.isdecimal():
        return f"{given}-{job}"
    digest = sha256(os.fsencode(job)).hexdigest()  # an id may not hold every character
    return f"{given}-{digest[:8]}"


def _name(ours: str, sweep: Path | None) -> str:
    given = _variable("NAME")
    if given and sweep:
        return f"{given} {ours}"
    return given or ours


def _run_name(setup: Setup) -> str:
    """Returns the policy and the overrides that bear on results, with paths cut to a file name."""
    words = [setup.labels.policy]
    for override in setup.invocation.overrides:
        if not override.startswith(("policy=", "wandb.", "report=")):
            _, _, last_part = override.rpartition("/")
            words.append(last_part)
    return " ".join(words)[:MAX_NAME_LENGTH]


def _log_series(tracked: Any, series: Table) -> None:
    """Logs the time series against the run's own clock."""
    tracked.define_metric("series/*", step_metric="time_s", summary="none")
    keys = [name if name == "time_s" else f"series/{name}" for name in series]
    columns = [values.tolist() for values in series.values()]
    for row in zip(*columns, strict=True):
        tracked.log(dict(zip(keys, row, strict=True)))


def _request_media(wandb: Any, requests: Table, columns: list[str]) -> dict[str, Any]:
    first_rows = {name: requests[name][:TABLE_ROWS].tolist() for name in columns}
    media = {"request_table": _table(wandb, first_rows)}
    finished = requests["status"] == "finished"
    for name in SKETCHED:
        values = requests[name][finished & ~np.isnan(requests[name])]
        if len(values):
            media[f"histogram/{name}"] = wandb.Histogram(values)
    return media


def _table(wandb: Any, columns: Mapping[str, list[Any]]) -> Any:
    rows = [list(row) for row in zip(*columns.values(), strict=True)]
    return wandb.Table(columns=list(columns), data=rows, allow_mixed_types=True)


def _page(wandb: Any, folder: Path) -> dict[str, Any]:
    page = folder / "report.html"
    if not page.exists():
        return {}
    return {"report": wandb.Html(page.read_text(encoding="utf-8"), inject=False)}
