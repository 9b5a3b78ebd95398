"""Reads a run's folder back."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from experiments.folder.files import TEXT_COLUMNS, from_text, read_json
from research.errors import InputError
from research.results.tables import Table

ROWS_PER_BATCH = 1 << 18


class RunFolder:
    """A finished run on disk. Each method reads a file, or raises an `InputError` that names it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.summary = read_json(path / "summary.json")

    def requests(self) -> Table:
        from pyarrow import csv

        with self._reading("requests.csv") as path:
            batches = csv.open_csv(
                path,
                parse_options=csv.ParseOptions(newlines_in_values=True),
                convert_options=csv.ConvertOptions(column_types=_column_types(path)),
            )
            table = _joined([_to_numpy(batch) for batch in batches])
        unescape = cache(from_text)  # which also makes equal cells one object
        for name in TEXT_COLUMNS:
            table[name] = np.array(list(map(unescape, table[name])), dtype=object)
        return table

    def steps(self) -> Iterator[Table]:
        """Yields the steps in pieces, since a long run's may not fit in memory."""
        from pyarrow import parquet

        with self._reading("steps.parquet") as path:
            yield from map(_to_numpy, parquet.ParquetFile(path).iter_batches(ROWS_PER_BATCH))

    def all_steps(self) -> Table:
        from pyarrow import parquet

        with self._reading("steps.parquet") as path:
            return _to_numpy(parquet.ParquetFile(path).read())

    def timeline(self, requests: Any = None) -> Table:
        """Returns the timeline of all requests, or of those in these rows of `requests.csv`."""
        from pyarrow import parquet

        with self._reading("timeline.parquet") as path:
            file = parquet.ParquetFile(path)
            pieces = [_to_numpy(file.schema_arrow.empty_table())]
            for batch in file.iter_batches(ROWS_PER_BATCH):
                if requests is None:
                    pieces.append(_to_numpy(batch))
                    continue
                wanted = np.isin(batch["request"].to_numpy(), requests)
                if wanted.any():
                    piece = _to_numpy(batch)
                    pieces.append({name: values[wanted] for name, values in piece.items()})
        return _joined(pieces)

    def outputs(self) -> list[dict[str, Any]]:
        with self._reading("outputs.jsonl") as path, path.open(encoding="utf-8") as file:
            return [json.loads(line) for line in file]

    @contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        try:
            yield self.path / name
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {self.path / name}: {error}") from error


def _column_types(requests_csv: Path) -> dict[str, Any]:
    """Returns the types that cannot be guessed from the first rows, which may be whole or empty."""
    import pyarrow as pa

    with requests_csv.open(encoding="utf-8") as file:
        header = file.readline().strip().split(",")
    seconds = [name for name in header if name.endswith("_s")]
    floats = [*seconds, "priority", "prefill_replica"]
    return dict.fromkeys(TEXT_COLUMNS, pa.string()) | dict.fromkeys(floats, pa.float64())


def _to_numpy(table: Any) -> Table:
    return {name: table[name].to_numpy(zero_copy_only=False) for name in table.schema.names}


def _joined(pieces: list[Table]) -> Table:
    """Joins the pieces, and empties them as it goes, so that only one column is held twice."""
    names = list(pieces[0])
    return {name: np.concatenate([piece.pop(name) for piece in pieces]) for name in names}
