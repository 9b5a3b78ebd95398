"""Writes a run, or its failure, to a folder."""

import io
import json
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from csv import writer as csv_writer
from dataclasses import dataclass
from datetime import datetime
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from experiments.folder.contents import Tables, to_arrow
from experiments.folder.files import (
    FORMULA,
    JOURNAL,
    POLICY_PROFILE,
    RESULT_FILES,
    TEXT_COLUMNS,
    as_text,
    atomic,
    write_json,
)
from experiments.folder.lock import LOCK_FILE
from research.results.custom import column_notices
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

    @classmethod
    def of(cls, results: Results, summary: dict[str, Any]) -> "Run":
        """Returns a new run, whose summary also says which columns hold its custom metrics."""
        about = summary["run"]
        columns = results.custom_column_names
        about["custom_columns"] = {name: column for name, column in columns.items() if column}
        about["notices"] += [
            text for text in column_notices(columns) if text not in about["notices"]
        ]
        return cls(results, summary)

    def other_files(self) -> dict[str, bytes]:
        """Returns the contents of its files that are neither its summary nor its tables."""
        texts = {}
        if self.outputs is not None:
            texts["outputs.jsonl"] = "".join(json.dumps(row) + "\n" for row in self.outputs)
        if self.profile:
            texts[POLICY_PROFILE] = self.profile.to_json()
        return {name: text.encode() for name, text in texts.items()}

    def mark_interrupted(self, cause: str) -> None:
        """Says in the summary that this is only the start of a run, and why."""
        about = self.summary["run"]
        about["interrupted"] = True
        about["notices"] = [f"{cause}. Requests in flight count as failed", *about["notices"]]


def write_run(folder: Path, run: Run) -> None:
    write_files(folder, run.summary, run.results, run.other_files())


def write_files(
    folder: Path, summary: dict[str, Any], tables: Tables, others: dict[str, bytes]
) -> None:
    """Writes the summary last, so a folder that has one is complete."""
    import_module("pyarrow.parquet")  # before two threads both try to
    with ThreadPoolExecutor(1) as pool:
        steps = pool.submit(_write_parquet, folder / "steps.parquet", tables.steps())
        _write_requests(folder / "requests.csv", tables.requests)
        _write_parquet(folder / "timeline.parquet", tables.timeline())
        if len(tables.custom["name"]):
            _write_parquet(folder / "custom.parquet", iter([tables.custom]))
        steps.result()
    for name, content in others.items():
        with atomic(folder / name) as partial:
            partial.write_bytes(content)
    write_json(folder / "summary.json", summary)


def write_policy_profile(folder: Path, profile: Profile) -> None:
    with atomic(folder / POLICY_PROFILE) as path:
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


def withdraw(job: Path, hydra_subfolder: str | None) -> None:
    """Removes what marks the start of a job that need not run, and its folder if that was all."""
    if hydra_subfolder:
        for name in ("config.yaml", "hydra.yaml", "overrides.yaml"):
            (job / hydra_subfolder / name).unlink(missing_ok=True)
        with suppress(OSError):
            (job / hydra_subfolder).rmdir()
    if [path.name for path in job.iterdir()] == [LOCK_FILE]:
        shutil.rmtree(job, ignore_errors=True)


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
    for name in (JOURNAL, POLICY_PROFILE):
        with suppress(FileNotFoundError):
            (folder / name).replace(own_folder / name)
    return own_folder


def _write_requests(path: Path, requests: Table) -> None:
    from pyarrow import csv

    with atomic(path) as partial, partial.open("wb") as file:
        file.write(_header(requests).encode())
        for start in range(0, len(requests["id"]), ROWS_PER_PIECE):
            rows = slice(start, start + ROWS_PER_PIECE)
            piece = {name: values[rows] for name, values in requests.items()}
            piece |= {name: _escaped(piece[name]) for name in TEXT_COLUMNS}
            csv.write_csv(to_arrow(piece), file, csv.WriteOptions(include_header=False))


def _header(names: Iterable[str]) -> str:
    """Quotes only the names that need it, which a policy's own metrics may."""
    line = io.StringIO()
    csv_writer(line).writerow(map(as_text, names))
    return line.getvalue().removesuffix("\r\n") + "\n"


def _escaped(cells: Any) -> Any:
    """Applies `as_text` to a column. Most columns have few distinct cells, and no formula."""
    formulas = set(filter(FORMULA.match, set(cells)))
    if not formulas:
        return cells
    return np.array([as_text(cell) if cell in formulas else cell for cell in cells], dtype=object)


def _write_parquet(path: Path, pieces: Iterator[Table]) -> None:
    from pyarrow import parquet, types

    tables = map(to_arrow, pieces)
    first = next(tables)
    integers = [field.name for field in first.schema if types.is_integer(field.type)]
    options = {
        "use_dictionary": ["activity", "name"],
        "write_statistics": False,
        "column_encoding": dict.fromkeys(integers, "DELTA_BINARY_PACKED"),
    }
    with (
        atomic(path) as partial,
        parquet.ParquetWriter(partial, first.schema, **options) as writer,
        ThreadPoolExecutor(1) as pool,
    ):
        writing = pool.submit(writer.write_table, first)
        for table in tables:  # each is made while the one before is written
            writing.result()
            writing = pool.submit(writer.write_table, table)
        writing.result()
