"""Reads numbers as people write them. A cell that could mean two things is refused, not guessed.

Throughout, `mark` is the file's decimal mark: a point, a comma, or None while it is unknown.
"""

import json
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from research.clock import to_ns
from research.workloads.settings import MAX_SPAN_S, MAX_TOKENS

MAX_QUOTED_CHARS = 60
MISSING_MARKERS = {"", "null", "none", "nil", "nan", "na", "n/a", "#n/a", "<na>", "\\n", "-"}

_THOUSANDS_MARK = {".": ",", ",": "."}  # for each decimal mark
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # a thousand and more, or a fraction
_SPACING = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")  # as in 1 024 and 1'024
_WHOLE = re.compile(r"-?(0|[1-9]\d{0,39})")
_NEEDLESS_FRACTION = re.compile(r"^(-?\d+)\.0$")
_NUMERIC = re.compile(r"(?!0\d)[-+\d.,eE\s'\u2019]+")  # zeros in front make a code, such as 007

_Ids = tuple[Annotated[int, msgspec.Meta(ge=0)], ...]


def _number_pattern(mark: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}([{thousands}]\d{{2,3}})*[{thousands}]\d{{3}}"
    fraction = rf"([{mark}]\d*)?"
    # Nobody groups digits before an exponent, so the point in 1.030E+03 is a decimal mark.
    return re.compile(rf"[+-]?(\d*{fraction}([eE][+-]?\d+)?|{grouped}{fraction})")


_NUMBER = {mark: _number_pattern(mark, thousands) for mark, thousands in _THOUSANDS_MARK.items()}


class BadCell(ValueError):
    """The message says what is wrong with the value; the reader adds where it is."""


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def is_missing(cell: Any) -> bool:
    """Whether it is blank, or what a database or a data frame exports for a blank."""
    return str(cell).strip().casefold() in MISSING_MARKERS


def label(cell: Any) -> str:
    """Reads a name, which is empty if it is missing. `1.0` is `1`, in a column that had blanks."""
    if is_missing(cell):
        return ""
    return _NEEDLESS_FRACTION.sub(r"\1", str(cell).strip())


@lru_cache(4096)  # which also makes equal cells one object
def number_or_text(cell: str, mark: str | None) -> int | float | str:
    """Reads a cell of a text table, in a column of no known type."""
    text = cell.strip()
    if _WHOLE.fullmatch(text):
        return int(text)
    if _NUMERIC.fullmatch(text):
        with suppress(BadCell):
            return number(text, mark)
    return text


def quoted(cell: Any) -> str:
    """The cell as a message shows it."""
    text = repr(cell)
    if len(text) > MAX_QUOTED_CHARS:
        return text[: MAX_QUOTED_CHARS - len("...")] + "..."
    return text


def decimal_mark(counts: Iterable[Any], others: Iterable[Any]) -> str | None:
    """The mark that these cells show the file to use, if any does. `counts` are whole numbers."""
    for text in _marked(others):
        marks = _possible_marks(text)
        if len(marks) == 1:
            return marks[0]
    for text in _marked(counts):
        marks = _possible_marks(text)
        if len(marks) == 1:
            return marks[0]
        if marks and not text.endswith("000"):  # it cannot be a fraction, so it marks thousands
            return "," if "." in text else "."
    return None


def _marked(cells: Iterable[Any]) -> Iterable[str]:
    """The cells that hold a point or a comma and are not times of day, without their spacing."""
    for cell in cells:
        if isinstance(cell, str) and ":" not in cell and ("." in cell or "," in cell):
            yield _SPACING.sub("", cell.strip())


def _possible_marks(text: str) -> list[str]:
    return [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(text)]


def number(cell: Any, mark: str | None) -> float:
    """Reads a finite number, or raises `BadCell`."""
    if is_blank(cell):
        raise BadCell("the value is missing")
    value = _in_python_notation(cell, mark) if isinstance(cell, str) else cell
    try:
        if not isinstance(value, bool) and math.isfinite(float(value)):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadCell(f"{quoted(cell)} is not a number")


def _in_python_notation(cell: str, mark: str | None) -> str:
    """The cell as `float` reads it, or empty if it is not a number."""
    text = _SPACING.sub("", cell.strip())
    if mark is None and _AMBIGUOUS.fullmatch(text):
        raise BadCell(
            f"{cell!r} could have a decimal mark or a thousands mark; "
            "set workload.decimal=point or comma"
        )
    mark = mark or decimal_mark([], [text]) or "."
    if _NUMBER[mark].fullmatch(text) and re.match(r"\D{0,2}\d", text):
        return text.replace(_THOUSANDS_MARK[mark], "").replace(",", ".")
    return ""


def count(cell: Any, mark: str | None) -> int:
    """Reads a number of tokens, from 0 to `MAX_TOKENS`, or raises `BadCell`."""
    looks_grouped = isinstance(cell, str) and re.fullmatch(r"[1-9]\d?\.\d{3}", cell) is not None
    if mark == "." and looks_grouped and not cell.endswith("000"):
        raise BadCell(
            f"{cell!r} is not a whole number; "
            "if the point marks thousands, set workload.decimal=comma"
        )
    value = number(cell, mark)
    if value < 0:
        raise BadCell(f"{quoted(cell)} is negative")
    if not value.is_integer():
        raise BadCell(f"{quoted(cell)} is not a whole number")
    if value > MAX_TOKENS:
        raise BadCell(f"{quoted(cell)} is above the limit of {MAX_TOKENS:,} tokens")
    return int(value)


def duration_ns(cell: Any, mark: str | None, unit_s: float = 1.0) -> int:
    """Reads a length of time, or raises `BadCell`."""
    seconds = number(cell, mark) * unit_s
    if not 0 <= seconds <= MAX_SPAN_S:
        raise BadCell(f"{cell!r} is not a time from 0 to {MAX_SPAN_S:g} s")
    return to_ns(seconds)


def plain_counts(cells: Sequence[Any]) -> NDArray[np.int64] | None:
    """A whole column at once, or None if any cell needs `count` to read or refuse it."""
    if set(map(type, cells)) not in ({str}, {int}):
        return None
    try:
        values = np.fromiter(map(int, cells), np.int64, len(cells))
    except (ValueError, OverflowError):
        return None
    if values.min() < 0 or values.max() > MAX_TOKENS:
        return None
    return values


def integers(cell: Any) -> tuple[int, ...]:
    """Reads a list of ids, of any size. As text, it needs neither brackets nor commas."""
    with suppress(ValueError, msgspec.ValidationError):
        values = cell
        if isinstance(cell, str):
            items = re.findall(r"[^][ ,;]+", cell)
            values = json.loads(f"[{','.join(items)}]")  # much faster than one item at a time
        if isinstance(values, list):
            with suppress(msgspec.ValidationError):  # likewise
                return msgspec.convert(values, _Ids)
            return msgspec.convert([_integer(value) for value in values], _Ids)
    raise BadCell(f"{quoted(cell)} is not a list of whole numbers, each 0 or more")


def _integer(value: Any) -> int:
    if type(value) in (int, str) or (type(value) is float and value.is_integer()):
        return int(value)
    raise ValueError(value)
