"""What every kind of file is read into: a few thousand rows at a time, held by column."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from research.errors import InputError
from research.workloads.traces.benchmarks import Run
from research.workloads.traces.formats import Format
from research.workloads.traces.paths import normal

GROUP_ROWS = 1 << 14

# Takes a row of column names, and returns their format if they have a known one.
Recogniser = Callable[[Sequence[Any]], Format | None]


@dataclass
class RowGroup:
    """Consecutive rows of a file. There is at least one."""

    format: Format
    lines: Sequence[int]  # on which each row starts, from 1
    columns: dict[str, Sequence[Any]]  # by our field names
    header: Sequence[Any]
    others: dict[str, Sequence[Any]]  # the columns that the format has no use for, by their names
    delimiter: str | None = None  # of a text table, whose cells are all strings
    items: Sequence[int] = ()  # each row's number from 1, if their line holds many
    run: Run | None = None  # the benchmark that they are all of

    def cells(self, field: str) -> Sequence[Any]:
        """A column, which is all None if these rows lack it."""
        return self.columns.get(field) or [None] * len(self.lines)

    def named(self, column: str) -> Sequence[Any]:
        """One of the `others`, or nothing if these rows lack it."""
        return next((cells for name, cells in self.others.items() if normal(name) == column), ())

    def take(self, rows: Sequence[int]) -> "RowGroup":
        """A group of only these rows."""

        def taken(cells: Sequence[Any]) -> list[Any]:
            return [cells[at] for at in rows]

        return replace(
            self,
            lines=taken(self.lines),
            columns={field: taken(cells) for field, cells in self.columns.items()},
            others={name: taken(cells) for name, cells in self.others.items()},
            items=taken(self.items) if self.items else (),
        )

    def place(self, at: int, field: str) -> str:
        """Where a cell is, as a message says it."""
        item = f", request {self.items[at]}" if self.items and self.items[at] else ""
        return f"line {self.lines[at]}{item}, column {self.format.columns.get(field, field)}"


class NoHeader(Exception):
    """No format was recognised. `header` is what looked most like the column names."""

    def __init__(self, header: Sequence[Any]) -> None:
        super().__init__(header)
        self.header = header


def column_positions(header: Sequence[Any], format: Format) -> dict[str, int]:
    """The place in the header of each of the format's fields that the file has."""
    names = [normal(name) for name in header]
    positions = {}
    for field, column in format.columns.items():
        count = names.count(normal(column))
        if count > 1:
            raise InputError(f"it has {count} columns named {column}")
        if count == 1:
            positions[field] = names.index(normal(column))
    return positions
