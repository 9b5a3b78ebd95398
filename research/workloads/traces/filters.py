"""Leaves out the rows that `workload.where` does not ask for."""

from collections.abc import Iterator, Mapping
from typing import Any

from research.errors import InputError
from research.workloads.traces.cells import label
from research.workloads.traces.formats import FILTER_PREFIX
from research.workloads.traces.paths import normal
from research.workloads.traces.rows import RowGroup

MAX_VALUES_NAMED = 8


class RowFilter:
    """A row passes if each named column has one of the values given for it, in any case."""

    def __init__(self, where: Mapping[str, Any]) -> None:
        self._given = dict(_conditions(where, ""))
        self._wanted = {name: set(_labels(value)) for name, value in self._given.items()}
        self._seen: dict[str, dict[str, None]] = {}  # some values of each column, in order
        self.columns = tuple(self._given)
        self.left_out = 0

    def names(self, column: str) -> bool:
        return normal(column) in map(normal, self.columns)

    def apply(self, group: RowGroup) -> RowGroup | None:
        """Returns the rows that pass, if any does."""
        if not self.columns:
            return group
        passing = list(range(len(group.lines)))
        for name, wanted in self._wanted.items():
            cells = group.cells(FILTER_PREFIX + name)
            passing = [at for at in passing if not wanted.isdisjoint(_labels(cells[at]))]
            if FILTER_PREFIX + name in group.columns:
                seen = self._seen.setdefault(name, {})
                if len(seen) <= MAX_VALUES_NAMED:
                    seen |= dict.fromkeys(map(label, cells))
        self.left_out += len(group.lines) - len(passing)
        return group.take(passing) if passing else None

    def why_none_passed(self) -> str:
        found = []
        for name in self.columns:
            if name not in self._seen:
                return f"it has no column {name!r} for workload.where"
            found.append(f"{name} is {some_of(list(self._seen[name]))}")
        asked = " and ".join(f"{name}={value}" for name, value in self._given.items())
        return f"no row has {asked}, as workload.where asks; its {', and its '.join(found)}"


def some_of(values: list[str]) -> str:
    """The values as a message lists them."""
    text = ", ".join(map(repr, values[:MAX_VALUES_NAMED]))
    return f"{text} and others" if len(values) > MAX_VALUES_NAMED else text


def _conditions(where: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Hydra makes a nested section of a name with dots. Null turns a condition off."""
    for name, value in where.items():
        if isinstance(value, Mapping):
            yield from _conditions(value, f"{prefix}{name}.")
        elif value == []:
            raise InputError(f"workload.where.{prefix}{name} must have at least one value")
        elif value is not None:
            yield f"{prefix}{name}", value


def _labels(value: Any) -> Iterator[str]:
    """A list, such as a row's tags, stands for each of its items."""
    for item in value if isinstance(value, list | tuple) else [value]:
        yield label(item).casefold()
