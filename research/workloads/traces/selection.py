"""Picks the rows of one run that the settings ask for, and says what was left out."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from research.clock import NEVER, NS_PER_S, to_ns
from research.errors import InputError
from research.workloads.job import Job
from research.workloads.pace import Pace
from research.workloads.settings import MAX_REQUESTS, MAX_SPAN_S, Trace
from research.workloads.synthetic import draws
from research.workloads.traces.benchmarks import Run
from research.workloads.traces.formats import NATIVE
from research.workloads.traces.jobs import JobParser, ParsedRow
from research.workloads.traces.latencies import (
    Latency,
    check_columns,
    check_measured,
    check_seconds,
)
from research.workloads.traces.remarks import Remarks
from research.workloads.traces.rows import RowGroup
from research.workloads.traces.turns import Linker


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
    lost: int  # requests of a measured log that did not finish, and are not among the jobs
    models: list[str]  # that a log says its requests went to
    pace: Pace | None  # that a benchmark recorded
    run: int | None = None  # its number from 1, if the file has several


class Selection:
    """The jobs in the window, or the earliest `workload.requests` of them, in one pass of a file.

    A turn counts as arriving when its session starts, so a session never loses its beginning.
    Other rows are checked and counted, but never held or tokenised.
    """

    def __init__(
        self, settings: Trace, parser: JobParser, origin_ns: int | None, run: Run | None = None
    ) -> None:
        """The window counts from `origin_ns`, or else from the first group's earliest row."""
        self.windowed = bool(settings.start_s or settings.end_s)
        self.origin_ns = origin_ns
        self.earliest_ns = NEVER
        self.rows = 0  # but for those that its format skips
        self._run = run
        self._fields: set[str] = set()
        self._unused_columns: dict[str, None] = {}  # a set that keeps the file's order
        self._settings = settings
        self._parser = parser
        self._format = NATIVE
        self._remarks = Remarks(settings, run, measuring=parser.measuring)
        self._linking_advice = ""
        self._kept: list[ParsedRow] = []  # in the file's order
        self._without_output = 0
        self._cutoff_ns = NEVER  # enough requests are known to arrive by then

    def add(self, group: RowGroup) -> None:
        if self.rows and group.format.name != self._format.name:
            raise InputError(f"it is in {group.format.name} format, after {self._format.name}")
        self._format = group.format
        if self._run and self._run.problem:
            raise InputError(f"line {group.lines[0]}: {self._run.problem}")
        if group.format.skips:
            group = self._remarks.without_skipped(group)
        if group.lines:
            self._add_requests(group)

    def _add_requests(self, group: RowGroup) -> None:
        for field in group.format.mapped:
            if group.format.records and not self.rows and field not in group.columns:
                raise InputError(
                    f"its requests have no column {group.format.columns[field]!r} for "
                    f"workload.columns.{field}; they have {', '.join(group.header)}"
                )
        if self._parser.measuring and not self.rows:
            check_columns(group)
        numbers = self._parser.numbers.read(group)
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

        self._remarks.note(group, chosen.tolist())
        self._fields.update(group.columns)
        if {"session_id", "think_s"} <= group.columns.keys() and "session" not in group.columns:
            self._linking_advice = group.how_to_link()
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

    def next_file(self) -> None:
        self._parser.next_file()

    def finish(self, seed: int) -> LoadedTrace:
        """Gives up the jobs, in the file's order, with their times counted from the earliest."""
        kept = self._kept
        if not kept:
            raise InputError(self._why_empty())
        latencies = self._latencies() if self._parser.measuring else []
        linker = _link(kept, self._settings, seed)
        jobs = linker.jobs
        if self._format.is_tool_log and not any(job.turn for job in jobs):
            jobs = [job.replace(session="") for job in jobs]  # a tool calls every request a session
        return LoadedTrace(
            jobs=jobs,
            timed=self._parser.numbers.times is not None,
            source=self._describe(),
            fields=self._fields,
            unused_columns=list(self._unused_columns),
            drawn_pauses=linker.drawn_pauses,
            notices=[*self._notices(linker), *self._remarks.notices(jobs, latencies)],
            latencies=latencies,
            lost=self._lost(),
            models=list(self._remarks.models),
            pace=self._remarks.pace(),
        )

    def _lost(self) -> int:
        """Counts those in the window. One without a time may have been there."""
        if not self._format.is_tool_log:  # whose only sign of a failure is an output of 0
            return self._without_output
        assert self.origin_ns is not None
        times_ns = [self._parser.numbers.time_ns(cell) for cell in self._remarks.lost_at]
        known_ns = np.array([each for each in times_ns if each is not None], np.int64)
        # The window counts from the first request that finished, and failures may precede that.
        elapsed_ns = np.maximum(known_ns - self.origin_ns, 0)
        return times_ns.count(None) + int(self._in_window(elapsed_ns).sum())

    def _latencies(self) -> list[Latency]:
        latencies = [row.latency for row in self._kept if row.latency]
        lines = [row.line for row in self._kept]
        columns = self._format.columns
        check_measured(latencies, lines, columns.get("e2e_s") or columns.get("finished_s", ""))
        unit = self._settings.latency_unit or self._format.latency_unit
        if not unit and "e2e_s" in self._fields:
            check_seconds(latencies, [row.job.output_tokens for row in self._kept], lines)
        return latencies

    def _notices(self, linker: Linker) -> Iterator[str]:
        if sessions := list(linker.out_of_order):
            yield (
                f"turns are replayed in file order, which goes back in time in {len(sessions):,} "
                f"of the sessions, such as {sessions[0]!r}; sort the rows by time if that is wrong"
            )
        if cause := self._parser.fields.unread_cap:
            yield f"a max_tokens that cannot be read means no cap. The first: {cause}"
        if self._linking_advice:
            yield f"turns arrive at their recorded times, whatever think_s; {self._linking_advice}"

    def _keep_earliest(self, limit: int) -> None:
        arrival_ns = np.array([row.job.arrival_ns for row in self._kept])
        earliest = np.argsort(arrival_ns, kind="stable")[:limit]
        self._cutoff_ns = int(arrival_ns[earliest[-1]])
        self._kept = [self._kept[at] for at in np.sort(earliest).tolist()]

    def _describe(self) -> str:
        text = f"{self._format.name} format, {self.rows + self._remarks.skipped.total():,} rows"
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
        if self._remarks.skipped:
            text += f", only {self._remarks.reasons_for_skipping()}"
        return text


def _link(kept: list[ParsedRow], settings: Trace, seed: int) -> Linker:
    """Empties `kept` into a linker, with times counted from the earliest and sped up."""
    start_ns = min(row.job.arrival_ns for row in kept)
    speedup = settings.speedup
    latest_ns = MAX_SPAN_S * NS_PER_S
    pauses_s = draws(settings.think_s, settings.think_sigma, seed, "think time")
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
    return linker
