"""Writes a run, or its failure, to a folder."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from experiments.folder.files import (
    FORMAT_VERSION,
    JOURNAL,
    RESULT_FILES,
    TEXT_COLUMNS,
    as_text,
    atomic,
    write_json,
    write_text,
)
from research.results.history import Table
from research.results.tables import Results
from simulator.cost.profile import Profile

ROWS_PER_PIECE = 1 << 15  # so that a table is never in memory twice


@dataclass
class Run:
    """What every backend gives back, and what a folder stores."""

    results: Results
    summary: dict[str, Any]
    outputs: list[dict[str, Any]] | None = None  # the rows of outputs.jsonl
    profile: Profile | None = None  # one that gave an engine's policy its estimates

    def mark_interrupted(self, cause: str) -> None:
        """Says in the summary that this is only the start of a run, and why."""
        about = self.summary["run"]
        about["interrupted"] = True
        about["notices"] = [f"{cause}. Requests in flight count as failed", *about["notices"]]


def write_run(folder: Path, run: Run) -> None:
    """Writes the summary last, so a folder that has one is complete."""
    import_module("pyarrow.parquet")  # before two threads both try to
    with ThreadPoolExecutor(1) as pool:
        steps = pool.submit(_write_parquet, folder / "steps.parquet", run.results.steps())
        _write_requests(folder / "requests.csv", run.results.requests)
        _write_parquet(folder / "timeline.parquet", run.results.timeline())
        steps.result()
    if run.outputs is not None:
        write_text(folder / "outputs.jsonl", "".join(json.dumps(row) + "\n" for row in run.outputs))
    if run.profile:
        write_policy_profile(folder, run.profile)
    write_json(folder / "summary.json", run.summary)


def write_policy_profile(folder: Path, profile: Profile) -> None:
    with atomic(folder / "policy_profile.json") as path:
        profile.save(path)


def write_error(folder: Path, message: str, overrides: list[str]) -> None:
    """Records a failure that has been printed. It never raises, since the disk may be full."""
    with suppress(OSError):
        write_json(folder / "error.json", {"error": message, "overrides": overrides})


def set_aside_results(folder: Path) -> None:
    """Moves an earlier run's files to `previous/`: they are neither lost nor taken for new ones."""
    previous = folder / "previous"
    for name in RESULT_FILES:
        if (folder / name).exists():
            previous.mkdir(exist_ok=True)
            (folder / name).replace(previous / name)


def set_aside_journal(folder: Path) -> Path | None:
    """Moves a killed server's journal to a folder of its own, and returns that.

    It does not go to `previous/`, where a supervisor's next restart would overwrite it.
    """
    journal = folder / JOURNAL
    if not journal.exists():
        return None
    last_written = datetime.fromtimestamp(journal.stat().st_mtime)
    own_folder = folder / f"killed_{last_written:%Y-%m-%d_%H-%M-%S}"
    own_folder.mkdir(exist_ok=True)
    for name in (JOURNAL, "policy_profile.json"):
        with suppress(FileNotFoundError):
            (folder / name).replace(own_folder / name)
    return own_folder


def _write_requests(path: Path, requests: Table) -> None:
    from pyarrow import csv

    requests = requests | {name: _escaped(requests[name]) for name in TEXT_COLUMNS}
    with atomic(path) as partial, partial.open("wb") as file:
        for start in range(0, len(requests["id"]), ROWS_PER_PIECE):
            rows = slice(start, start + ROWS_PER_PIECE)
            piece = _to_arrow({name: values[rows] for name, values in requests.items()})
            options = csv.WriteOptions(include_header=start == 0, quoting_header="none")
            csv.write_csv(piece, file, options)


def _escaped(cells: Any) -> Any:
    """Applies `as_text` to a column. Most columns have few distinct cells, and no formula."""
    formulas = {cell for cell in set(cells) if as_text(cell) != cell}
    if not formulas:
        return cells
    return np.array([as_text(cell) if cell in formulas else cell for cell in cells], dtype=object)


def _write_parquet(path: Path, pieces: Iterator[Table]) -> None:
    from pyarrow import parquet, types

    tables = map(_to_arrow, pieces)
    first = next(tables)
    integers = [field.name for field in first.schema if types.is_integer(field.type)]
    options = {
        "use_dictionary": ["activity"],
        "write_statistics": False,
        "column_encoding": dict.fromkeys(integers, "DELTA_BINARY_PACKED"),
    }
    with atomic(path) as partial, parquet.ParquetWriter(partial, first.schema, **options) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _to_arrow(table: Table) -> Any:
    import pyarrow as pa

    columns = {}
    for name, values in table.items():
        kind = pa.string() if values.dtype == object else None
        columns[name] = pa.array(values, kind, from_pandas=True)  # NaN is stored as null
    return pa.table(columns, metadata={"format_version": str(FORMAT_VERSION)})
