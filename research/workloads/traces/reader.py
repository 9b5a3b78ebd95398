"""From a trace file to the jobs that the settings ask for."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from research.clock import NEVER, NS_PER_S, to_ns
from research.errors import InputError
from research.workloads.job import Job, Tier
from research.workloads.settings import MAX_REQUESTS, MAX_SPAN_S, Trace
from research.workloads.traces.files import read_groups
from research.workloads.traces.formats import check_mapping, normal, recognise
from research.workloads.traces.jobs import JobParser, PromptEncoder
from research.workloads.traces.rows import NoHeader, RowGroup

MAX_HEADER_CHARS = 300  # that a message shows


@dataclass(frozen=True)
class LoadedTrace:
    jobs: list[Job]  # in the file's order, the earliest arriving at 0
    timed: bool  # the file has arrival times
    source: str  # what was read, and what was left out
    fields: set[str]  # ours, that it has a column for
    unused_columns: list[str]


def read_trace(
    settings: Trace, tokenizer: Callable[[], PromptEncoder], tiers: Mapping[str, Tier]
) -> LoadedTrace:
    """Reads at least one job, or raises an `InputError` that names the file and the cause.

    `tokenizer` is called only if the file has text.
    """
    check_mapping(settings.columns)
    path = Path(settings.path).expanduser()
    try:
        return _load(path, settings, JobParser(settings, tokenizer, tiers))
    except NoHeader as error:
        raise InputError(f"{path}: {_unrecognised(error.header, settings.columns)}") from None
    except InputError as error:
        joint = "," if str(error).startswith("line ") else ":"
        raise InputError(f"{path}{joint} {error}") from None
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"workload.path: cannot read {path}: {cause}") from None


def _load(path: Path, settings: Trace, parser: JobParser) -> LoadedTrace:
    def scan(origin_ns: int | None) -> _Selection:
        selection = _Selection(settings, parser, origin_ns)
        recogniser = partial(recognise, mapping=settings.columns)
        for group in read_groups(path, recogniser, settings.encoding):
            selection.add(group)
        return selection

    # A window counts from the earliest row, which is nearly always in the first group.
    selection = scan(None)
    if selection.windowed and selection.rows and selection.origin_ns != selection.earliest_ns:
        earliest_ns = selection.earliest_ns
        del selection  # so that two windows are never held at once
        selection = scan(earliest_ns)
    return LoadedTrace(
        jobs=selection.finish(),
        timed=parser.timed,
        source=selection.describe(),
        fields=selection.fields,
        unused_columns=list(selection.unused_columns),
    )


class _Selection:
    """The jobs in the window, or the earliest `workload.requests` of them, in one pass of a file.

    Other rows are checked and counted, but never held or tokenised.
    """

    def __init__(self, settings: Trace, parser: JobParser, origin_ns: int | None) -> None:
        """The window counts from `origin_ns`, or else from the first group's earliest row."""
        self.windowed = bool(settings.start_s or settings.end_s)
        self.origin_ns = origin_ns
        self.earliest_ns = NEVER
        self.rows = 0
        self.fields: set[str] = set()
        self.unused_columns: dict[str, None] = {}  # a set that keeps the file's order
        self._settings = settings
        self._parser = parser
        self._format_name = ""
        self._kept: list[tuple[Job, int]] = []  # each job with its line
        self._without_output = 0
        self._cutoff_ns = NEVER  # enough requests are known to arrive by then

    def add(self, group: RowGroup) -> None:
        numbers = self._parser.numbers(group, first=self.rows == 0)
        arrival_ns = numbers.arrival_ns
        self.earliest_ns = min(self.earliest_ns, int(arrival_ns.min()))
        if self.origin_ns is None:
            self.origin_ns = self.earliest_ns

        in_window = self._in_window(arrival_ns - self.origin_ns)
        has_output = numbers.output_tokens != 0
        chosen = np.flatnonzero(in_window & has_output & (arrival_ns < self._cutoff_ns))
        limit = self._settings.requests
        if limit:
            earliest_first = chosen[np.argsort(arrival_ns[chosen], kind="stable")]
            chosen = np.sort(earliest_first[:limit])
        new = list(self._parser.jobs(group, numbers, chosen, self.rows))

        self._format_name = group.format.name
        self.fields.update(group.columns)
        self.unused_columns |= dict.fromkeys(self._parser.unused_columns(group))
        self.rows += len(group.lines)
        self._without_output += int((in_window & ~has_output).sum()) + len(chosen) - len(new)
        self._kept += new
        if limit and new and len(self._kept) >= limit:
            self._kept.sort(key=_arrival_ns)
            del self._kept[limit:]
            self._cutoff_ns = _arrival_ns(self._kept[-1])
        if len(self._kept) > MAX_REQUESTS:
            raise InputError(
                f"it has more than {MAX_REQUESTS:,} requests; "
                "set workload.requests or workload.end_s"
            )

    def finish(self) -> list[Job]:
        """Gives up the jobs, in the file's order, with their times counted from the earliest."""
        kept = self._kept
        if not kept:
            raise InputError(self._why_empty())
        if self._settings.requests:
            kept.sort(key=_line)
        start_ns = min(map(_arrival_ns, kept))
        speedup = self._settings.speedup
        latest_ns = MAX_SPAN_S * NS_PER_S
        jobs = []
        line_of: dict[str, int] = {}
        kept.reverse()
        while kept:  # popping frees each job as its copy is made
            job, line = kept.pop()
            if job.id in line_of:
                raise InputError(
                    f"line {line}, column id: {job.id!r} is also the id on line {line_of[job.id]}"
                )
            line_of[job.id] = line
            arrival_ns = round((job.arrival_ns - start_ns) / speedup)
            if arrival_ns > latest_ns:
                raise InputError(
                    f"line {line}: it arrives more than {MAX_SPAN_S:g} s after the first request"
                )
            if job.follows is not None and job.follows not in line_of:
                job = job.replace(follows=None)  # the turn before was skipped
            if arrival_ns != job.arrival_ns:
                job = job.replace(arrival_ns=arrival_ns)
            jobs.append(job)
        return jobs

    def describe(self) -> str:
        text = f"{self._format_name} format, {self.rows:,} rows"
        if self._without_output:
            text += f", {self._without_output:,} skipped for having no output"
        return text

    def _in_window(self, elapsed_ns: NDArray[np.int64]) -> NDArray[np.bool_]:
        if not self.windowed:
            return np.ones(len(elapsed_ns), bool)
        start_ns = to_ns(min(self._settings.start_s, MAX_SPAN_S))
        end_ns = to_ns(min(self._settings.end_s or MAX_SPAN_S, MAX_SPAN_S))
        return (start_ns <= elapsed_ns) & (elapsed_ns < end_ns)

    def _why_empty(self) -> str:
        text = "it has no requests"
        if self.windowed and self.rows:
            text += " in the window of workload.start_s and workload.end_s"
        if self._without_output:
            text += f", only {self._without_output:,} rows with no output"
        return text


def _arrival_ns(entry: tuple[Job, int]) -> int:
    job, _ = entry
    return job.arrival_ns


def _line(entry: tuple[Job, int]) -> int:
    _, line = entry
    return line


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
