"""Reads numbers and times as people write them. Where a cell could mean two things, it says so and does not guess."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray

from research.workloads.settings import MAX_TOKENS

NS_PER_UNIT = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}

_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")  # a thousand and more, or a fraction
_SPACING = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{other}]\d{{2,3}})*[{other}]\d{{3}})([{mark}]\d*)?([eE][+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_DATE = re.compile(r"(\d{1,4})([-/.])(\d{1,2})[-/.](\d{1,4}),?[ T]*(.*)")
_CLOCK = re.compile(r"(\d{1,2})(:\d\d(?::\d\d(?:[.,]\d+)?)?)\s*([ap]m)?\s*(.*)", re.IGNORECASE)
_EPOCH, _MICROSECOND = datetime(1970, 1, 1), timedelta(microseconds=1)


class BadCell(ValueError):
    """The message says what is wrong with the value; the reader adds where it is."""


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def decimal_mark(counts: Iterable[Any], others: Iterable[Any]) -> str | None:
    """The mark that these cells show the file to use, if any does. `counts` are known to be whole numbers."""
    for whole, cells in ((False, others), (True, counts)):
        for cell in cells:
            if not isinstance(cell, str) or ":" in cell or not ("." in cell or "," in cell):
                continue
            text = _SPACING.sub("", cell.strip())
            marks = [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(text)]
            if len(marks) == 1:
                return marks[0]
            if marks and whole and not text.endswith("000"):
                return "," if "." in text else "."
    return None


def number(cell: Any, mark: str | None) -> float:
    if is_blank(cell):
        raise BadCell("the value is missing")
    value = cell
    if isinstance(cell, str):
        text = _SPACING.sub("", cell.strip())
        if mark is None and _GROUPED.fullmatch(text):
            raise BadCell(
                f"{cell!r} could have a decimal mark or a thousands mark; set workload.decimal=point or comma"
            )
        mark = mark or decimal_mark([], [text]) or "."
        value = None
        if _NUMBER[mark].fullmatch(text) and re.match(r"\D{0,2}\d", text):
            value = text.replace("," if mark == "." else ".", "").replace(",", ".")
    try:
        if not isinstance(value, bool) and math.isfinite(result := float(value)):
            return result
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadCell(f"{_short(cell)} is not a number")


def count(cell: Any, mark: str | None) -> int:
    if (
        mark == "."
        and isinstance(cell, str)
        and re.fullmatch(r"[1-9]\d?\.\d{3}", cell)
        and not cell.endswith("000")
    ):
        raise BadCell(
            f"{cell!r} is not a whole number; if the point marks thousands, set workload.decimal=comma"
        )
    value = number(cell, mark)
    if value < 0 or not value.is_integer():
        raise BadCell(f"{_short(cell)} is {'negative' if value < 0 else 'not a whole number'}")
    if value > MAX_TOKENS:
        raise BadCell(f"{_short(cell)} is above the limit of {MAX_TOKENS:,} tokens")
    return int(value)


def plain_counts(cells: Sequence[Any]) -> NDArray[np.int64] | None:
    """A whole column at once, if every cell is a plain count."""
    try:
        if set(map(type, cells)) in ({str}, {int}):
            values = np.fromiter(map(int, cells), np.int64, len(cells))
            return values if values.min() >= 0 and values.max() <= MAX_TOKENS else None
    except (ValueError, OverflowError):
        pass
    return None


def integers(cell: Any) -> tuple[int, ...]:
    """A list of ids: a JSON array, or in a text table the same with or without brackets and commas."""
    try:
        values = (
            json.loads(f"[{','.join(re.findall(r'[^][ ,;]+', cell))}]")
            if isinstance(cell, str)
            else cell
        )
        if isinstance(values, list) and set(map(type, values)) - {int}:
            values = [
                int(value)
                if isinstance(value, str) or (type(value) is float and value.is_integer())
                else None
                for value in values
            ]
        if isinstance(values, list) and None not in values and min(values, default=0) >= 0:
            return tuple(values)
    except ValueError:
        pass
    raise BadCell(f"{_short(cell)} is not a list of whole numbers, each 0 or more")


class Clock:
    """Reads one file's times as nanoseconds. They must be all numbers, all dates with a zone, or all dates without."""

    def __init__(
        self,
        sample: Sequence[Any],
        mark: str | None,
        unit: str | None,
        usual_unit: str | None,
        day_first: bool | None,
    ) -> None:
        self._mark, self._unit, self._usual_unit = mark, unit, usual_unit
        self._day_first = day_first if day_first is not None else _day_order(sample)
        self._only_day: tuple[str, ...] | None = None
        self._kind: str | None = None

    def plain_times(self, cells: Sequence[Any]) -> NDArray[np.int64] | None:
        """A whole column at once, if every cell is a plain number or an ISO time. Reads the first cell regardless."""
        self.read(cells[0])
        try:
            if self._kind != "a number":
                epoch = _EPOCH.replace(tzinfo=UTC) if self._kind == "a date with a zone" else _EPOCH
                moments = (
                    cells if isinstance(cells[0], datetime) else map(datetime.fromisoformat, cells)
                )
                microseconds = np.array([(moment - epoch) // _MICROSECOND for moment in moments])
                return microseconds * 1000 if np.abs(microseconds).max() < 9e15 else None
            if self._mark == "." and set(map(type, cells)) <= {str, int, float}:
                return self._to_ns(np.fromiter(map(float, cells), float, len(cells)))
        except (ValueError, TypeError, OverflowError):
            pass
        return None

    def read(self, cell: Any) -> int:
        moment = (
            cell
            if isinstance(cell, datetime)
            else self._date(cell)
            if isinstance(cell, str)
            else None
        )
        if moment is None:
            try:
                value = number(cell, self._mark)
            except BadCell as error:
                raise BadCell(
                    str(error).replace("not a number", "not a number or a date and time")
                ) from None
            self._expect("a number", cell)
            self._unit = self._unit or self._unit_of(value)
            return int(self._to_ns(np.array([value]))[0])
        self._expect("a date with a zone" if moment.tzinfo else "a date without a zone", cell)
        if not 1900 < moment.year < 2200:
            raise BadCell(f"{_short(cell)} is not between the years 1900 and 2200")
        return (moment - _EPOCH.replace(tzinfo=moment.tzinfo and UTC)) // _MICROSECOND * 1000

    def _expect(self, kind: str, cell: Any) -> None:
        if self._kind not in (None, kind):
            raise BadCell(
                f"{_short(cell)} is {kind}, but the first time in the file is {self._kind}"
            )
        self._kind = kind

    def _unit_of(self, value: float) -> str:
        """An epoch time shows its unit by its size. Any other time is in the format's unit, if it has one."""
        epoch = next((unit for unit, ns in NS_PER_UNIT.items() if 9e17 <= value * ns < 5e18), None)
        usual = self._usual_unit
        if epoch and usual and NS_PER_UNIT[epoch] > NS_PER_UNIT[usual]:
            if (
                usual == "ns"
            ):  # seconds into a trace, as nanoseconds, look like an epoch time all too often
                return usual
            raise BadCell(
                f"{value:.0f} could be in {usual}, as usual, or an epoch time in {epoch}; set workload.time_unit"
            )
        if unit := epoch or usual:
            return unit
        raise BadCell(
            f"the unit of {value:g} is unknown; set workload.time_unit to s, ms, us or ns"
        )

    def _to_ns(self, values: NDArray[np.float64]) -> NDArray[np.int64]:
        scale = NS_PER_UNIT[self._unit or "s"]
        if not 0 <= values.min() <= values.max() < 9e18 / scale:
            raise BadCell(
                f"{values[0]:g} is {'negative' if values[0] < 0 else 'too large for a time'}"
            )
        # A float cannot hold an epoch time to the nanosecond, so those go to the microsecond.
        coarse = np.rint(values * (scale / 1000)).astype(np.int64) * 1000
        return np.where(coarse > 1e16, coarse, np.rint(values * scale).astype(np.int64))

    def _date(self, cell: str) -> datetime | None:
        if not (date := _DATE.fullmatch(cell.strip())) or (
            date[2] == "." and not date[5] and len(date[4]) == 3
        ):
            return None
        first, separator, second, third, clock = date.groups()
        if len(first) == 4:
            year, month, day = first, second, third
        else:
            day_first = (
                self._day_first
                if self._day_first is not None
                else separator == "." or self._guess(date)
            )
            year, month, day = (third, second, first) if day_first else (third, first, second)
        text = f"{int(year) + 2000 * (len(year) == 2):04}-{month:0>2}-{day:0>2}"
        if time := _CLOCK.fullmatch(clock):
            hour = int(time[1]) % 12 + 12 * (time[3].lower() == "pm") if time[3] else int(time[1])
            clock = f"{hour:02}{time[2]}{re.sub('^(UTC|GMT|z)$', 'Z', time[4])}"
        try:
            return datetime.fromisoformat(f"{text}T{clock}" if clock else text)
        except ValueError as error:
            hint = "" if len(first) == 4 else "; workload.day_first sets the order of day and month"
            raise BadCell(f"{_short(cell)} is not a valid date and time{hint}") from error

    def _guess(self, date: re.Match[str]) -> bool:
        """Within a single day the order does not matter, since only differences do."""
        self._only_day = self._only_day or date.groups()[:4]
        if date.groups()[:4] != self._only_day:
            raise BadCell(
                f"{date[0]!r} could have the day or the month first; set workload.day_first=true or false"
            )
        return True


def _day_order(cells: Iterable[Any]) -> bool | None:
    for cell in cells:
        if (
            not isinstance(cell, str)
            or not (date := _DATE.fullmatch(cell.strip()))
            or len(date[1]) == 4
        ):
            break
        if max(int(date[1]), int(date[3])) > 12:
            return int(date[1]) > 12
    return None


def _short(cell: Any) -> str:
    text = repr(cell)
    return text if len(text) <= 60 else f"{text[:57]}..."
