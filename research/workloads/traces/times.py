"""Reads arrival times as people write them: numbers in any unit, or dates in any usual order."""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from research.workloads.traces.cells import BadCell, number, quoted

NS_PER_UNIT = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
NS_PER_US = NS_PER_UNIT["us"]

MAX_NS = 9e18  # just within 64 bits
EXACT_NS = 1e16  # past about this, a float no longer holds every nanosecond
# A number is taken for an epoch time if, in some unit, it lies between 1998 and 2128.
MIN_EPOCH_NS = 9e17
MAX_EPOCH_NS = 5e18
MONTHS = 12

_EPOCH = datetime(1970, 1, 1)
_EPOCH_UTC = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)

_DATE = re.compile(
    r"(?P<first>\d{1,4})(?P<separator>[-/.])(?P<second>\d{1,2})[-/.](?P<third>\d{1,4})"
    r",?[ T]*(?P<time>.*)"
)
_TIME_OF_DAY = re.compile(
    r"(?P<hour>\d{1,2})(?P<rest>:\d\d(?::\d\d(?:[.,]\d+)?)?)\s*(?P<half>[ap]m)?\s*(?P<zone>.*)",
    re.IGNORECASE,
)


class _Notation(StrEnum):
    NUMBER = "a number"
    ZONED = "a date with a zone"
    LOCAL = "a date without a zone"


class TimeParser:
    """Reads one file's times as nanoseconds. They must all be in the notation of the first."""

    def __init__(
        self,
        sample: Sequence[Any],
        *,
        mark: str | None,
        unit: str | None,
        usual_unit: str | None,
        day_first: bool | None,
    ) -> None:
        """`unit` and `day_first` are the user's, if given. `usual_unit` is the format's."""
        self._mark = mark
        self._unit = unit
        self._usual_unit = usual_unit
        self._day_first = _day_comes_first(sample) if day_first is None else day_first
        self._only_day: tuple[str, ...] | None = None
        self._notation: _Notation | None = None

    def read(self, cell: Any) -> int:
        """Reads one time, or raises `BadCell`."""
        moment = self._parse_date(cell) if isinstance(cell, str) else cell
        if not isinstance(moment, datetime):
            return self._read_number(cell)
        self._expect(_Notation.ZONED if moment.tzinfo else _Notation.LOCAL, cell)
        if not 1900 < moment.year < 2200:
            raise BadCell(f"{quoted(cell)} is not between the years 1900 and 2200")
        return (moment - self._epoch) // _MICROSECOND * NS_PER_US

    def plain_times(self, cells: Sequence[Any]) -> NDArray[np.int64] | None:
        """A whole column at once, or None unless every cell is a plain number or an ISO time.

        `read` must have seen a cell before, so that the notation and the unit are known.
        """
        try:
            if self._notation is not _Notation.NUMBER:
                return self._plain_dates(cells)
            if self._mark == "." and set(map(type, cells)) <= {str, int, float}:
                return self._to_ns(np.fromiter(map(float, cells), float, len(cells)))
        except (ValueError, TypeError, OverflowError):
            pass
        return None

    @property
    def _epoch(self) -> datetime:
        return _EPOCH_UTC if self._notation is _Notation.ZONED else _EPOCH

    def _plain_dates(self, cells: Sequence[Any]) -> NDArray[np.int64] | None:
        moments = cells if isinstance(cells[0], datetime) else map(datetime.fromisoformat, cells)
        epoch = self._epoch
        microseconds = np.array([(moment - epoch) // _MICROSECOND for moment in moments])
        if np.abs(microseconds).max() >= MAX_NS / NS_PER_US:
            return None
        return np.asarray(microseconds * NS_PER_US)

    def _read_number(self, cell: Any) -> int:
        try:
            value = number(cell, self._mark)
        except BadCell as error:
            problem = str(error).replace("not a number", "not a number or a date and time")
            raise BadCell(problem) from None
        self._expect(_Notation.NUMBER, cell)
        self._unit = self._unit or self._unit_of(value)
        return int(self._to_ns(np.array([value]))[0])

    def _expect(self, notation: _Notation, cell: Any) -> None:
        if self._notation not in (None, notation):
            raise BadCell(
                f"{quoted(cell)} is {notation}, but the first time in the file is {self._notation}"
            )
        self._notation = notation

    def _unit_of(self, value: float) -> str:
        """An epoch time shows its unit by its size. Any other is in the format's, if it has one."""
        as_epoch = _epoch_unit(value)
        usual = self._usual_unit
        if as_epoch and usual and NS_PER_UNIT[as_epoch] > NS_PER_UNIT[usual]:
            # Seconds into a trace, as nanoseconds, look like an epoch time all too often.
            if usual == "ns":
                return usual
            raise BadCell(
                f"{value:.0f} could be in {usual}, as usual, or an epoch time in {as_epoch}; "
                "set workload.time_unit"
            )
        unit = as_epoch or usual
        if unit is None:
            raise BadCell(
                f"the unit of {value:g} is unknown; set workload.time_unit to s, ms, us or ns"
            )
        return unit

    def _to_ns(self, values: NDArray[np.float64]) -> NDArray[np.int64]:
        scale = NS_PER_UNIT[self._unit or "s"]
        if not 0 <= values.min() <= values.max() < MAX_NS / scale:
            problem = "negative" if values[0] < 0 else "too large for a time"
            raise BadCell(f"{values[0]:g} is {problem}")
        # A float cannot hold an epoch time to the nanosecond, so those go to the microsecond.
        coarse = np.rint(values * (scale / NS_PER_US)).astype(np.int64) * NS_PER_US
        return np.where(coarse > EXACT_NS, coarse, np.rint(values * scale).astype(np.int64))

    def _parse_date(self, cell: str) -> datetime | None:
        """Returns None if the cell does not look like a date."""
        date = _DATE.fullmatch(cell.strip())
        if date is None:
            return None
        if date["separator"] == "." and not date["time"] and len(date["third"]) == 3:
            return None  # a number with points between its thousands
        text = self._iso_day(date)
        if date["time"]:
            text += "T" + _iso_time(date["time"])
        try:
            return datetime.fromisoformat(text)
        except ValueError as error:
            problem = f"{quoted(cell)} is not a valid date and time"
            if not _year_comes_first(date):
                problem += "; workload.day_first sets the order of day and month"
            raise BadCell(problem) from error

    def _iso_day(self, date: re.Match[str]) -> str:
        parts = date.group("first", "second", "third")
        if _year_comes_first(date):
            year, month, day = parts
        elif self._reads_day_first(date):
            day, month, year = parts
        else:
            month, day, year = parts
        if len(year) == 2:
            year = f"20{year}"
        return f"{int(year):04}-{month:0>2}-{day:0>2}"

    def _reads_day_first(self, date: re.Match[str]) -> bool:
        if self._day_first is not None:
            return self._day_first
        if date["separator"] == ".":  # nobody writes the month first with points
            return True
        # Within a single day the order does not matter, since only differences do.
        day = date.group("first", "separator", "second", "third")
        self._only_day = self._only_day or day
        if day != self._only_day:
            raise BadCell(
                f"{date.string!r} could have the day or the month first; "
                "set workload.day_first=true or false"
            )
        return True


def _epoch_unit(value: float) -> str | None:
    for unit, ns in NS_PER_UNIT.items():
        if MIN_EPOCH_NS <= value * ns < MAX_EPOCH_NS:
            return unit
    return None


def _iso_time(text: str) -> str:
    time = _TIME_OF_DAY.fullmatch(text)
    if time is None:
        return text
    hour = int(time["hour"])
    if time["half"]:
        hour %= 12
        if time["half"].lower() == "pm":
            hour += 12
    zone = "Z" if time["zone"] in ("UTC", "GMT", "z") else time["zone"]
    return f"{hour:02}{time['rest']}{zone}"


def _year_comes_first(date: re.Match[str]) -> bool:
    return len(date["first"]) == 4


def _day_comes_first(cells: Iterable[Any]) -> bool | None:
    """What the first date with a day past the 12th shows, or None if there is no such date."""
    for cell in cells:
        date = _DATE.fullmatch(cell.strip()) if isinstance(cell, str) else None
        if date is None or _year_comes_first(date):
            break
        if int(date["first"]) > MONTHS:
            return True
        if int(date["second"]) > MONTHS:
            return False
    return None
