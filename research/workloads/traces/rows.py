"""What every kind of file is read into: a few thousand rows at a time, held by column."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from research.errors import InputError
from research.workloads.traces.benchmarks import Run
from research.workloads.traces.cells import BadCell, is_blank, is_missing
from research.workloads.traces.formats import Format
from research.workloads.traces.paths import normal

T = TypeVar("T")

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

    def has(self, field: str, at: int) -> bool:
        return field in self.columns and not is_missing(self.columns[field][at])

    def read(self, field: str, at: int, read: Callable[[Any], T]) -> T:
        """Applies `read` to one cell, which is None if these rows lack the column."""
        column = self.columns.get(field)
        try:
            return read(None if column is None else column[at])
        except (BadCell, InputError) as error:
            raise self.error(field, at, str(error)) from None

    def error(self, field: str, at: int, problem: str) -> InputError:
        """Names the cell's line and column, and any setting that would make up for a blank."""
        column = self.columns.get(field)
        if column is None:
            problem = "there is no such column"
        if field == "output_tokens" and (column is None or is_blank(column[at])):
            problem += "; workload.output_tokens gives a length to rows that have none"
        if field == "arrival_s" and "session_id" in self.columns and not self.has(field, at):
            problem += f"; {self.how_to_link()}"
        item = f", request {self.items[at]}" if self.items and self.items[at] else ""
        name = self.format.columns.get(field, field)
        return InputError(f"line {self.lines[at]}{item}, column {name}: {problem}")

    def how_to_link(self) -> str:
        """The advice for a file whose `session_id` seems meant to do more than name the turns."""
        key = f"+workload.columns.session={self.format.columns['session_id']}"
        return f"{shlex.quote(key)} makes each turn wait for the one before"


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
