"""A run's folder: writing it, and reading it back."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from research.errors import InputError
from research.results.tables import Table

if TYPE_CHECKING:
    from experiments.backends.run import Run
    from experiments.config import Invocation

FORMAT_VERSION = 1
ROWS_PER_PIECE = 1 << 15
TEXT_COLUMNS = ("id", "status", "reason", "tenant", "tier")
RUN_FILES = (
    "summary.json",
    "requests.csv",
    "steps.parquet",
    "timeline.parquet",
    "outputs.jsonl",
    "trace.json",
)
COMMAND_FILES = ("capacity.json", "validation.json", "bench.json", "plan.json", "traffic.jsonl")
RESULT_FILES = (*RUN_FILES, *COMMAND_FILES, "error.json", "report.html")

# A spreadsheet would run such a cell as a formula; an apostrophe keeps it text. A plain number is left as it is.
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)'*\s*[=+\-@\t\r]")


def as_text(cell: str) -> str:
    return f"'{cell}" if _FORMULA.match(cell) else cell


def from_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell[1:]) else cell


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a path to write. The file appears whole or not at all."""
    partial = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_text(
        path,
        json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1, default=str) + "\n",
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
        version = content["format_version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or repr(error)}"
        ) from error
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version {version}, and this release reads {FORMAT_VERSION}"
        )
    return content


def set_aside_results(folder: Path) -> None:
    """Moves an earlier run's files to `previous/`, so that they are neither lost nor taken for this run's."""
    for name in RESULT_FILES:
        if (folder / name).exists():
            (folder / "previous").mkdir(exist_ok=True)
            (folder / name).replace(folder / "previous" / name)


def write_error(invocation: "Invocation", message: str) -> None:
    with suppress(OSError):  # the error may be that the disk is full; it has been printed
        write_json(
            invocation.folder / "error.json", {"error": message, "overrides": invocation.overrides}
        )


def _arrow(table: Table) -> Any:
    import pyarrow as pa

    columns = {
        name: pa.array(values, pa.string() if values.dtype == object else None, from_pandas=True)
        for name, values in table.items()
    }
    return pa.table(columns, metadata={"format_version": str(FORMAT_VERSION)})


def _write_requests(path: Path, requests: Table) -> None:
    from pyarrow import csv

    requests = dict(requests)
    for name in TEXT_COLUMNS:
        if changed := {cell: as_text(cell) for cell in set(requests[name]) if _FORMULA.match(cell)}:
            requests[name] = np.array(
                [changed.get(cell, cell) for cell in requests[name]], dtype=object
            )
    with atomic(path) as partial, partial.open("wb") as file:
        for at in range(0, len(requests["id"]), ROWS_PER_PIECE):
            piece = _arrow(
                {name: values[at : at + ROWS_PER_PIECE] for name, values in requests.items()}
            )
            csv.write_csv(
                piece, file, csv.WriteOptions(include_header=not at, quoting_header="none")
            )


def _write_parquet(path: Path, pieces: Iterator[Table]) -> None:
    from pyarrow import parquet, types

    tables = map(_arrow, pieces)
    first = next(tables)
    deltas = {
        field.name: "DELTA_BINARY_PACKED" for field in first.schema if types.is_integer(field.type)
    }
    options = {"use_dictionary": ["activity"], "write_statistics": False, "column_encoding": deltas}
    with atomic(path) as partial, parquet.ParquetWriter(partial, first.schema, **options) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def write_run(folder: Path, run: "Run") -> None:
    """The summary goes last: a folder that has one is complete."""
    import pyarrow.parquet  # noqa: F401 - before two threads both try to

    with ThreadPoolExecutor(1) as helper:
        steps = helper.submit(_write_parquet, folder / "steps.parquet", run.results.steps())
        _write_requests(folder / "requests.csv", run.results.requests)
        _write_parquet(folder / "timeline.parquet", run.results.timeline())
        steps.result()
    if run.outputs is not None:
        write_text(folder / "outputs.jsonl", "".join(json.dumps(row) + "\n" for row in run.outputs))
    if run.profile:
        with atomic(folder / "policy_profile.json") as path:
            run.profile.save(path)
    write_json(folder / "summary.json", run.summary)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.summary = read_json(path / "summary.json")

    def requests(self) -> Table:
        import pyarrow as pa
        from pyarrow import csv

        with self._reading("requests.csv") as path:
            with path.open(encoding="utf-8") as file:
                seconds = [
                    name for name in file.readline().strip().split(",") if name.endswith("_s")
                ]
            types = dict.fromkeys(TEXT_COLUMNS, pa.string()) | dict.fromkeys(
                [*seconds, "priority", "prefill_replica"], pa.float64()
            )
            options = {
                "parse_options": csv.ParseOptions(newlines_in_values=True),
                "convert_options": csv.ConvertOptions(column_types=types),
            }
            pieces = list(map(_numpy, csv.open_csv(path, **options)))
        unescape = cache(from_text)  # which also makes equal cells one object
        table = {
            name: np.concatenate([piece.pop(name) for piece in pieces]) for name in list(pieces[0])
        }
        return table | {
            name: np.array(list(map(unescape, table[name])), dtype=object) for name in TEXT_COLUMNS
        }

    def steps(self) -> Iterator[Table]:
        """In pieces."""
        from pyarrow import parquet

        with self._reading("steps.parquet") as path:
            yield from map(_numpy, parquet.ParquetFile(path).iter_batches(1 << 18))

    def all_steps(self) -> Table:
        from pyarrow import parquet

        with self._reading("steps.parquet") as path:
            return _numpy(parquet.ParquetFile(path).read())

    def timeline(self, requests: Any = None) -> Table:
        """Of all requests, or of those in these rows."""
        from pyarrow import parquet

        with self._reading("timeline.parquet") as path:
            file = parquet.ParquetFile(path)
            pieces = [_numpy(file.schema_arrow.empty_table())]
            for piece in file.iter_batches(1 << 18):
                rows = piece["request"].to_numpy()
                if (
                    keep := np.ones(len(rows), bool)
                    if requests is None
                    else np.isin(rows, requests)
                ).any():
                    pieces.append({name: values[keep] for name, values in _numpy(piece).items()})
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}

    def outputs(self) -> list[dict[str, Any]]:
        with self._reading("outputs.jsonl") as path, path.open(encoding="utf-8") as file:
            return [json.loads(line) for line in file]

    @contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        try:
            yield self.path / name
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {self.path / name}: {error}") from error


def _numpy(table: Any) -> Table:
    return {name: table[name].to_numpy(zero_copy_only=False) for name in table.schema.names}
