"""Reads a run's folder back."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypedDict

import msgspec
import numpy as np
from numpy.typing import NDArray

from experiments.folder.contents import joined
from experiments.folder.files import OTHER_FILES, TEXT_COLUMNS, as_text, from_text, read_json
from research.clock import NS_PER_S
from research.errors import InputError
from research.models.reading import stored_model
from research.results.custom import no_custom_values
from research.results.history import History, Table
from research.results.metrics import summarize_window
from research.results.tables import with_frontend
from research.results.window import Window
from research.results.work import Peak

ROWS_PER_BATCH = 1 << 18


class _About(TypedDict):
    labels: dict[str, str]
    notices: list[str]
    simulated: bool


class _Summary(TypedDict):
    """The parts that every run's summary has, whatever its release or backend."""

    run: _About
    config: dict[str, Any]
    requests: dict[str, int]
    tokens: dict[str, int | None]
    ttft_s: dict[str, float | None]
    tpot_s: dict[str, float | None]
    e2e_s: dict[str, float | None]
    duration_s: float
    steps: int | None
    tiers: dict[str, Any]
    tenants: dict[str, Any]
    replicas: dict[str, Any]
    unfinished: dict[str, int]


class RunFolder:
    """A finished run on disk. Each method reads a file, or raises an `InputError` that names it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.summary = read_json(path / "summary.json")

    def check_summary(self) -> None:
        try:
            msgspec.convert(self.summary, _Summary)
        except msgspec.ValidationError as error:
            raise InputError(f"{self.path / 'summary.json'} is damaged: {error}") from error

    def requests(self) -> Table:
        from pyarrow import csv

        with self._reading("requests.csv") as path:
            batches = csv.open_csv(
                path,
                parse_options=csv.ParseOptions(newlines_in_values=True),
                convert_options=csv.ConvertOptions(column_types=self._column_types(path)),
            )
            pieces = [_to_numpy(batch) for batch in batches]
            rows = sum(len(piece["id"]) for piece in pieces)
            submitted = self.summary["requests"]["submitted"]
            if rows != submitted:
                raise ValueError(f"it has {rows:,} rows, but the run had {submitted:,} requests")
            table = {from_text(name): values for name, values in joined(pieces).items()}
            if "frontend_s" not in table:  # the first release did not write it
                table = with_frontend(table)
            table.setdefault("host_cached_tokens", np.zeros(rows, np.int64))  # nor this
            if "session" not in table:  # nor these
                table |= {"session": np.full(rows, ""), "turn": np.zeros(rows, np.int64)}
            unescape = cache(from_text)  # which also makes equal cells one object
            for name in TEXT_COLUMNS:
                table[name] = np.array(list(map(unescape, table[name])), dtype=object)
        return table

    def summarize(self, window: Window) -> dict[str, Any]:
        """Returns the metrics of a window, as `steady` has them. Some request must arrive in it."""
        history = _StoredHistory(self)
        arrival_s = history.requests["arrival_s"]
        if not window.holds(arrival_s).any():
            until = "on" if math.isinf(window.end_s) else f"to {window.end_s:g} s"
            raise InputError(
                f"no request arrived from {window.start_s:g} s {until} in {self.path}, "
                f"whose last came at {arrival_s.max():g} s"
            )
        about = self.summary["run"]
        peak = Peak(**about["peak"]) if about["peak"] else None
        return summarize_window(history, window, stored_model(about["model_shape"]), peak)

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
                if requests is not None:  # before the conversion, which is the slow part
                    batch = batch.filter(np.isin(batch["request"].to_numpy(), requests))
                pieces.append(_to_numpy(batch))
        return joined(pieces)

    def custom(self) -> Table:
        """Returns the values that the policy logged. There is no file if it logged none."""
        from pyarrow import parquet

        if not self.summary.get("custom"):
            return no_custom_values()
        with self._reading("custom.parquet") as path:
            # As a dictionary, each name is one object for all of its rows.
            table = _to_numpy(parquet.ParquetFile(path, read_dictionary=["name"]).read())
            logged = sum(metric["count"] for metric in self.summary["custom"].values())
            if len(table["name"]) != logged:
                raise ValueError(f"it has {len(table['name']):,} rows, but the run had {logged:,}")
            return {name: table[name] for name in no_custom_values()}

    def other_files(self) -> dict[str, bytes]:
        """Returns the contents of those of the `OTHER_FILES` that it has."""
        contents = {}
        for name in OTHER_FILES:
            with self._reading(name) as path:
                if path.exists():
                    contents[name] = path.read_bytes()
        return contents

    def outputs(self) -> list[dict[str, Any]]:
        with self._reading("outputs.jsonl") as path, path.open(encoding="utf-8") as file:
            return [json.loads(line) for line in file]

    def _column_types(self, requests_csv: Path) -> dict[str, Any]:
        """Returns the types that the first rows cannot show, since they may be whole or empty."""
        import pyarrow as pa

        with requests_csv.open(encoding="utf-8") as file:
            header = [name.strip('"') for name in file.readline().strip().split(",")]
        counts = [name for name in header if name.endswith("_tokens")]
        seconds = [name for name in header if name.endswith("_s")]
        custom = map(as_text, self.summary["run"].get("custom_columns", {}).values())
        floats = [*seconds, *custom, "priority", "prefill_replica"]
        types = dict.fromkeys(TEXT_COLUMNS, pa.string()) | dict.fromkeys(counts, pa.int64())
        return types | dict.fromkeys(floats, pa.float64())

    @contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        try:
            yield self.path / name
        except KeyError as error:
            raise InputError(f"cannot read {self.path / name}: it has no {error}") from error
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {self.path / name}: {error}") from error


class StoredTables:
    """All of a folder's `Tables`, read at once, so that they outlast it."""

    def __init__(self, run: RunFolder) -> None:
        self.requests = run.requests()
        self.custom = run.custom()
        self._steps = run.all_steps()
        self._timeline = run.timeline()

    def steps(self) -> Iterator[Table]:
        yield self._steps

    def timeline(self) -> Iterator[Table]:
        yield self._timeline


class _StoredHistory(History):
    """In a folder, every step is a plan by itself."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._timeline = run.timeline()
        self.sees_steps = run.summary["steps"] is not None
        self.origin_ns = 0
        end_s = np.concatenate([np.empty(0), *(steps["end_s"] for steps in run.steps())])
        self.end_ns = np.rint(end_s * NS_PER_S).astype(np.int64)
        replica_steps = [replica["steps"] for replica in run.summary["replicas"].values()]
        self.replica_ends = np.cumsum(replica_steps or [len(end_s)])

    @cached_property
    def requests(self) -> Table:
        return self._run.requests()

    @cached_property
    def custom(self) -> Table:
        return self._run.custom()

    def plan_pieces(self) -> Iterator[Table]:
        for steps in self._run.steps():
            yield steps | {"first_step": steps["step"], "steps": np.ones_like(steps["step"])}

    def emissions(self) -> Table:
        return self._timeline_where(self._timeline["emitted"] > 0)

    def absences(self) -> Table:
        return self._timeline_where(self._timeline["steps"] == 0)

    def _timeline_where(self, chosen: NDArray[np.bool_]) -> Table:
        return {name: values[chosen] for name, values in self._timeline.items()}


def _to_numpy(table: Any) -> Table:
    return {name: table[name].to_numpy(zero_copy_only=False) for name in table.schema.names}
