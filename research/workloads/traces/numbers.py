"""Reads the arrival and the lengths of every row, a column at a time."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from research.errors import InputError
from research.workloads.settings import Trace
from research.workloads.traces import cells
from research.workloads.traces.cells import BadCell, is_blank, is_missing
from research.workloads.traces.formats import CONTENT_FIELDS, LATENCY_FIELDS
from research.workloads.traces.paths import normal
from research.workloads.traces.rows import RowGroup
from research.workloads.traces.times import TimeParser
from research.workloads.traces.turns import Session, SessionFinder

FROM_CONTENT = -1  # in place of a length that the row's text or token ids will give
DECIMAL_MARKS = {"point": ".", "comma": ",", None: None}
NUMBER_FIELDS = ("arrival_s", "prompt_tokens", "output_tokens")
TIME_WORDS = (
    "time",
    "timestamp",
    "ts",
    "arrival",
    "arrivaltime",
    "arrivedat",
    "arrivalms",
    "date",
    "datetime",
)


class RowNumbers(NamedTuple):
    """The numbers of every row in a group. They are enough to choose which rows become jobs."""

    arrival_ns: NDArray[np.int64]  # a turn has its session's, so that they are chosen together
    prompt_tokens: NDArray[np.int64]
    output_tokens: NDArray[np.int64]
    sessions: list[Session | None]  # empty if the group has no such column
    own_ns: NDArray[np.int64]  # a turn's own time, if it has one


class NumberParser:
    """Parses the groups of one run, in order. The first sets how numbers and times are read."""

    def __init__(self, settings: Trace) -> None:
        self.mark = DECIMAL_MARKS[settings.decimal]
        self.times: TimeParser | None = None  # if the file has arrival times
        self._settings = settings
        self._sessions = SessionFinder()
        self._is_first = True

    def next_file(self) -> None:
        self._sessions.next_file()

    def time_ns(self, cell: Any) -> int | None:
        """Reads the time of a row that is no job, and so may have none that can be read."""
        with suppress(BadCell):
            if self.times and not is_missing(cell):
                return self.times.read(cell)
        return None

    def read(self, group: RowGroup) -> RowNumbers:
        self.mark = self.mark or _decimal_mark(group)
        if self._is_first:
            self.times = self._time_parser(group)
            self._is_first = False

        blank_prompt = FROM_CONTENT if group.columns.keys() & CONTENT_FIELDS else None
        blank_output = FROM_CONTENT if "answer" in group.columns else self._settings.output_tokens
        prompts = self._lengths(group, "prompt_tokens", blank_prompt)
        outputs = self._lengths(group, "output_tokens", blank_output)
        sessions = list(self._sessions.of(group)) if "session" in group.columns else []
        if not sessions or self.times is None:
            arrival_ns = self._arrivals(group)
            return RowNumbers(arrival_ns, prompts, outputs, sessions, arrival_ns)
        arrival_ns, own_ns = self._session_times(group, sessions)
        return RowNumbers(arrival_ns, prompts, outputs, sessions, own_ns)

    def _time_parser(self, group: RowGroup) -> TimeParser | None:
        if "arrival_s" not in group.columns:
            self._refuse_unread_times(group)
            return None
        return TimeParser(
            group.columns["arrival_s"],
            mark=self.mark,
            unit=self._settings.time_unit,
            usual_unit=group.format.time_unit,
            day_first=self._settings.day_first,
        )

    def _session_times(
        self, group: RowGroup, sessions: list[Session | None]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """When each row's session starts, and its own time. A later turn may leave that blank."""
        starts = []
        own_times = []
        for session, time in zip(sessions, group.cells("arrival_s"), strict=True):
            start = session.start if session else time
            starts.append(start)
            own_times.append(start if is_missing(time) else time)
        own_ns = self._arrivals(replace(group, columns={"arrival_s": own_times}))
        return self._arrivals(replace(group, columns={"arrival_s": starts})), own_ns

    def _lengths(self, group: RowGroup, field: str, if_blank: int | None) -> NDArray[np.int64]:
        def read(cell: Any) -> int:
            if if_blank is not None and is_blank(cell):
                return if_blank
            return cells.count(cell, self.mark)

        plain = cells.plain_counts(group.columns.get(field, ()))
        return _read_column(group, field, read) if plain is None else plain

    def _arrivals(self, group: RowGroup) -> NDArray[np.int64]:
        if self.times is None:
            if "arrival_s" in group.columns:
                raise InputError(
                    f"line {group.lines[0]} or a later one has an arrival time, "
                    "and those before have none"
                )
            return np.zeros(len(group.lines), np.int64)
        group.read("arrival_s", 0, self.times.read)
        plain = self.times.plain_times(group.columns["arrival_s"])
        return _read_column(group, "arrival_s", self.times.read) if plain is None else plain

    def _refuse_unread_times(self, group: RowGroup) -> None:
        """A time column that went unrecognised must not silently send everything at once."""
        settings = self._settings
        if settings.start_s or settings.end_s:
            raise InputError(
                "it has no arrival times, so workload.start_s and workload.end_s cannot apply"
            )
        if settings.rate or settings.concurrency or settings.arrivals or group.run:
            return
        for name in group.header:
            if normal(name) in TIME_WORDS:
                raise InputError(
                    f"its column {name!r} looks like arrival times: "
                    "use it with +workload.columns.arrival_s=NAME, "
                    "or ignore it with workload.rate or workload.arrivals=all_at_once"
                )


def _decimal_mark(group: RowGroup) -> str | None:
    def cells_of(*fields: str) -> Iterator[Any]:
        return chain.from_iterable(group.columns.get(field, ()) for field in fields)

    counts = cells_of("prompt_tokens", "output_tokens")
    others = cells_of("arrival_s", "priority", "cancel_after_s", "think_s", *LATENCY_FIELDS)
    mark = cells.decimal_mark(counts, others)
    if mark is None and group.delimiter in (",", None):  # such files have no decimal commas
        return "."
    return mark


def _read_column(group: RowGroup, field: str, read: Callable[[Any], int]) -> NDArray[np.int64]:
    values = [group.read(field, at, read) for at in range(len(group.lines))]
    return np.array(values, np.int64)
