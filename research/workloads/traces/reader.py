"""From a trace file to the jobs that the settings ask for."""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from research.clock import NEVER, NS_PER_S, to_ns
from research.errors import InputError
from research.workloads.job import Job, Tier
from research.workloads.settings import MAX_REQUESTS, MAX_SPAN_S, Trace
from research.workloads.synthetic import draws
from research.workloads.traces.files import files_at, read_groups
from research.workloads.traces.formats import check_mapping, normal, recognise
from research.workloads.traces.jobs import JobParser, ParsedRow, PromptEncoder, how_to_link
from research.workloads.traces.latencies import Latency, check_measured, check_seconds
from research.workloads.traces.objects import group_objects
from research.workloads.traces.rows import NoHeader, RowGroup
from research.workloads.traces.turns import Linker

MAX_HEADER_CHARS = 300  # that a message shows


@dataclass(frozen=True)
class LoadedTrace:
    jobs: list[Job]  # in the file's order, the earliest arriving at 0
    timed: bool  # the file has arrival times
    source: str  # what was read, and what was left out
    fields: set[str]  # ours, that it has a column for
    unused_columns: list[str]  # which only a policy can use, as `extra`
    drawn_pauses: int  # later turns that have no think time of their own
    notices: list[str]  # what may not have been read as the user meant
    latencies: list[Latency]  # of each job, if they were asked for


def read_trace(
    settings: Trace,
    tokenizer: Callable[[], PromptEncoder],
    tiers: Mapping[str, Tier],
    seed: int = 0,
    *,
    measuring: bool = False,
) -> LoadedTrace:
    """Reads at least one job, or raises an `InputError` that names the file and the cause.

    A folder is read as one file after another. `tokenizer` is called only if there is text.
    If `measuring`, the file must also have the latencies that its requests met.
    """
    check_mapping(settings.columns)
    path = Path(settings.path).expanduser()
    parser = JobParser(settings, tokenizer, tiers, measuring=measuring)
    recogniser = partial(recognise, mapping=settings.columns)
    with _naming(path, settings):
        files = files_at(path)

    def scan(origin_ns: int | None) -> _Selection:
        selection = _Selection(settings, parser, origin_ns)
        for file in files:
            with _naming(file, settings):
                for group in read_groups(file, recogniser, settings.encoding):
                    selection.add(group)
            parser.next_file()
        return selection

    # A window counts from the earliest row, which is nearly always in the first group.
    selection = scan(None)
    if selection.windowed and selection.rows and selection.origin_ns != selection.earliest_ns:
        earliest_ns = selection.earliest_ns
        del selection  # so that two windows are never held at once
        selection = scan(earliest_ns)
    with _naming(path, settings):
        return selection.finish(seed)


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
    selection = _Selection(settings, JobParser(settings, tokenizer, tiers), None)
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


class _Selection:
    """The jobs in the window, or the earliest `workload.requests` of them, in one pass of a file.

    A turn counts as arriving when its session starts, so a session never loses its beginning.
    Other rows are checked and counted, but never held or tokenised.
    """

    def __init__(self, settings: Trace, parser: JobParser, origin_ns: int | None) -> None:
        """The window counts from `origin_ns`, or else from the first group's earliest row."""
        self.windowed = bool(settings.start_s or settings.end_s)
        self.origin_ns = origin_ns
        self.earliest_ns = NEVER
        self.rows = 0
        self._fields: set[str] = set()
        self._unused_columns: dict[str, None] = {}  # a set that keeps the file's order
        self._settings = settings
        self._parser = parser
        self._format_name = ""
        self._linking_advice = ""
        self._kept: list[ParsedRow] = []  # in the file's order
        self._without_output = 0
        self._cutoff_ns = NEVER  # enough requests are known to arrive by then

    def add(self, group: RowGroup) -> None:
        if self.rows and group.format.name != self._format_name:
            raise InputError(f"it is in {group.format.name} format, after {self._format_name}")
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
        self._fields.update(group.columns)
        if {"session_id", "think_s"} <= group.columns.keys() and "session" not in group.columns:
            self._linking_advice = how_to_link(group)
        self._unused_columns |= dict.fromkeys(self._parser.unused_columns(group))
        self.rows += len(group.lines)
        self._without_output += int((in_window & ~has_output).sum()) + len(chosen) - len(new)
        self._kept += new
        if limit and new and len(self._kept) >= limit:
            self._keep_earliest(limit)
        if len(self._kept) > MAX_REQUESTS:
            raise InputError(
                f"it has more than {MAX_REQUESTS:,} requests; "
                "set workload.requests or workload.end_s"
            )

    def finish(self, seed: int) -> LoadedTrace:
        """Gives up the jobs, in the file's order, with their times counted from the earliest."""
        kept = self._kept
        if not kept:
            raise InputError(self._why_empty())
        latencies = self._latencies() if self._parser.measuring else []
        start_ns = min(row.job.arrival_ns for row in kept)
        speedup = self._settings.speedup
        latest_ns = MAX_SPAN_S * NS_PER_S
        pauses_s = draws(self._settings.think_s, self._settings.think_sigma, seed, "think time")
        linker = Linker(map(to_ns, pauses_s))
        line_of: dict[str, int] = {}
        kept.reverse()
        while kept:  # popping frees each job as its copy is made
            job, line, turn, _ = kept.pop()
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
            if arrival_ns != job.arrival_ns:
                job = job.replace(arrival_ns=arrival_ns)
            linker.add(job, turn)
        return LoadedTrace(
            jobs=linker.jobs,
            timed=self._parser.timed,
            source=self._describe(),
            fields=self._fields,
            unused_columns=list(self._unused_columns),
            drawn_pauses=linker.drawn_pauses,
            notices=list(self._notices(linker)),
            latencies=latencies,
        )

    def _latencies(self) -> list[Latency]:
        latencies = [row.latency for row in self._kept if row.latency]
        lines = [row.line for row in self._kept]
        check_measured(latencies, lines)
        if not self._settings.latency_unit:
            check_seconds(latencies, [row.job.output_tokens for row in self._kept], lines)
        return latencies

    def _notices(self, linker: Linker) -> Iterator[str]:
        if sessions := list(linker.out_of_order):
            yield (
                f"turns are replayed in file order, which goes back in time in {len(sessions):,} "
                f"of the sessions, such as {sessions[0]!r}; sort the rows by time if that is wrong"
            )
        if cause := self._parser.unread_cap:
            yield f"a max_tokens that cannot be read means no cap. The first: {cause}"
        if self._linking_advice:
            yield f"turns arrive at their recorded times, whatever think_s; {self._linking_advice}"

    def _keep_earliest(self, limit: int) -> None:
        arrival_ns = np.array([row.job.arrival_ns for row in self._kept])
        earliest = np.argsort(arrival_ns, kind="stable")[:limit]
        self._cutoff_ns = int(arrival_ns[earliest[-1]])
        self._kept = [self._kept[at] for at in np.sort(earliest).tolist()]

    def _describe(self) -> str:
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
