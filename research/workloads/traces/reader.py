"""From a trace file to the jobs that the settings ask for."""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from research.errors import InputError
from research.workloads.job import Tier
from research.workloads.settings import Trace
from research.workloads.traces.benchmarks import Run
from research.workloads.traces.fields import PromptEncoder
from research.workloads.traces.files import files_at, read_groups
from research.workloads.traces.filters import RowFilter, some_of
from research.workloads.traces.formats import FILTER_PREFIX, check_mapping, recognise
from research.workloads.traces.jobs import JobParser
from research.workloads.traces.objects import group_objects
from research.workloads.traces.paths import normal
from research.workloads.traces.rows import NoHeader
from research.workloads.traces.selection import LoadedTrace, Selection

MAX_HEADER_CHARS = 300  # that a message shows


def read_trace(
    settings: Trace,
    tokenizer: Callable[[], PromptEncoder],
    tiers: Mapping[str, Tier],
    seed: int = 0,
) -> LoadedTrace:
    """Reads at least one job, or raises an `InputError` that names the file and the cause.

    A folder is read as one file after another. `tokenizer` is called only if there is text.
    """
    traces = read_runs(settings, tokenizer, tiers, seed, measuring=False)
    if len(traces) > 1:
        runs = "; ".join(f"{trace.run}: {trace.pace or trace.source}" for trace in traces)
        raise InputError(
            f"{settings.path} has {len(traces)} runs; "
            f"choose one with +workload.where.run=NUMBER ({runs})"
        )
    return traces[0]


def read_runs(
    settings: Trace,
    tokenizer: Callable[[], PromptEncoder],
    tiers: Mapping[str, Tier],
    seed: int,
    *,
    measuring: bool,
) -> list[LoadedTrace]:
    """As `read_trace`, for each benchmark that the file holds. Any other file is one run.

    If `measuring`, the file must also have the latencies that its requests met.
    """
    check_mapping(settings.columns)
    new_parser = partial(JobParser, settings, tokenizer, tiers, measuring=measuring)
    # A window counts from the earliest row, which is nearly always in the first group.
    scan = _Scan(settings, new_parser, origins_ns={})
    if origins_ns := scan.missed_origins():
        del scan  # so that two windows are never held at once
        scan = _Scan(settings, new_parser, origins_ns)
    return scan.finish(seed)


class _Scan:
    """One pass of a file or a folder, which deals the rows that pass the filter to their runs."""

    def __init__(
        self, settings: Trace, new_parser: Callable[[], JobParser], origins_ns: Mapping[int, int]
    ) -> None:
        self._settings = settings
        self._new_parser = new_parser
        self._origins_ns = origins_ns
        self._filter = RowFilter(settings.where)
        self._path = Path(settings.path).expanduser()
        self._numbers: dict[Run, int] = {}
        self._selections: dict[int, Selection] = {}  # by the run's number, or 0 if it is of none
        with _naming(self._path, settings):
            files = files_at(self._path)
        for file in files:
            with _naming(file, settings):
                self._read(file)

    def _read(self, file: Path) -> None:
        settings = self._settings
        recogniser = partial(recognise, mapping=settings.columns, filtered=self._filter.columns)
        for group in read_groups(file, recogniser, settings.encoding):
            number = 0
            if group.run:
                number = self._numbers.setdefault(group.run, len(self._numbers) + 1)
                group.columns[FILTER_PREFIX + "run"] = [number] * len(group.lines)
            if not (passing := self._filter.apply(group)):
                continue
            if number not in self._selections:
                origin_ns = self._origins_ns.get(number)
                self._selections[number] = Selection(
                    settings, self._new_parser(), origin_ns, group.run
                )
            with self._offering_other_runs(number):
                self._selections[number].add(passing)
        for selection in self._selections.values():
            selection.next_file()

    def missed_origins(self) -> dict[int, int]:
        """The earliest time of each run, if a window has to be counted again from there."""
        timed = {number: each for number, each in self._selections.items() if each.rows}
        if any(each.windowed and each.origin_ns != each.earliest_ns for each in timed.values()):
            return {number: each.earliest_ns for number, each in timed.items()}
        return {}

    def finish(self, seed: int) -> list[LoadedTrace]:
        traces = []
        with _naming(self._path, self._settings):
            if not self._selections and self._filter.left_out:
                raise InputError(self._filter.why_none_passed())
            if not self._selections:
                raise InputError("it has no requests")
            for number, selection in self._selections.items():
                with self._offering_other_runs(number):
                    traces.append(self._described(selection.finish(seed), number))
        return traces

    def _described(self, trace: LoadedTrace, number: int) -> LoadedTrace:
        """Adds what only the whole file shows."""
        unused = [name for name in trace.unused_columns if not self._filter.names(name)]
        trace = replace(trace, unused_columns=unused)
        if len(self._numbers) > 1:
            source = f"run {number} of {len(self._numbers)}, {trace.source}"
            trace = replace(trace, run=number, source=source)
        elif self._filter.left_out:
            source = f"{trace.source}, and {self._filter.left_out:,} left out by workload.where"
            trace = replace(trace, source=source)
        if len(trace.models) < 2 or self._filter.names("model"):
            return trace
        mixed = f"its requests went to {len(trace.models)} models ({some_of(trace.models)})"
        advice = "+workload.where.model=NAME keeps one, and a list of names keeps those"
        if trace.latencies:
            raise InputError(f"{mixed}, and one server is compared at a time; {advice}")
        return replace(trace, notices=[*trace.notices, f"{mixed}, and all are replayed; {advice}"])

    @contextmanager
    def _offering_other_runs(self, number: int) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if len(self._numbers) < 2:
                raise
            raise InputError(
                f"{error}. That is run {number}; +workload.where.run=[...] chooses others"
            ) from None


def read_rows(
    rows: Iterable[Any],
    settings: Trace,
    tokenizer: Callable[[], PromptEncoder],
    tiers: Mapping[str, Tier],
    seed: int = 0,
) -> LoadedTrace:
    """As `read_trace`, of dicts that are the rows of a file, which `settings.path` only names.

    It takes no more than `settings.requests` of them, so they need have no end.
    """
    selection = Selection(settings, JobParser(settings, tokenizer, tiers), None)
    numbered = enumerate(map(_as_json, islice(rows, settings.requests)), 1)
    try:
        for group in group_objects(numbered, partial(recognise, mapping={})):
            selection.add(group)
        return selection.finish(seed)
    except NoHeader as error:
        found = f"its keys are {error.header}" if error.header else "it is not"
        raise InputError(
            f"{settings.path}, row 1: a row is a dict with prompt_tokens and output_tokens, "
            f"and {found}"
        ) from None
    except InputError as error:
        message = re.sub(r"(^|on )line (?=\d)", r"\1row ", str(error))
        joint = "," if message.startswith("row ") else ":"
        raise InputError(f"{settings.path}{joint} {message}") from error.__cause__


def _as_json(row: Any) -> Any:
    """A copy of a row as a file would give it, since its maker may use numpy, or use it again."""
    if not isinstance(row, Mapping):
        return row
    copy = {}
    for key, value in row.items():
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        elif isinstance(value, list | tuple | range):
            value = [each.item() if isinstance(each, np.generic) else each for each in value]
        copy[str(key)] = value
    return copy


@contextmanager
def _naming(path: Path, settings: Trace) -> Iterator[None]:
    """Turns whatever goes wrong with a file into an `InputError` that names it."""
    try:
        yield
    except NoHeader as error:
        raise InputError(f"{path}: {_unrecognised(error.header, settings.columns)}") from None
    except InputError as error:
        joint = "," if str(error).startswith("line ") else ":"
        raise InputError(f"{path}{joint} {error}") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"workload.path: cannot read {path}: {cause}") from None


def _unrecognised(header: Sequence[Any], mapping: Mapping[str, Any]) -> str:
    if not header:
        return "it has no requests"
    names = ", ".join(map(str, header))[:MAX_HEADER_CHARS]
    if "\0" in names:
        return "it is not text in UTF-8, UTF-16 or Windows-1252; set workload.encoding"
    found = f"its columns seem to be {names!r}"
    for field, column in mapping.items():
        if normal(column) not in map(normal, header):
            return f"it has no column {column!r} for workload.columns.{field}; {found}"
    return (
        f"no known format; {found}. Name them with +workload.columns.prompt_tokens=NAME, "
        "+workload.columns.output_tokens=NAME and +workload.columns.arrival_s=NAME"
    )
