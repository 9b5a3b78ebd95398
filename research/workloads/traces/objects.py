"""Reads files of objects: JSON Lines, JSON arrays, and nested Parquet."""

import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import msgspec

from research.errors import InputError
from research.workloads.traces.benchmarks import Record
from research.workloads.traces.formats import Format
from research.workloads.traces.paths import (
    ABSENT,
    JsonObject,
    normal,
    parallel_rows,
    paths_in,
    reach,
)
from research.workloads.traces.rows import GROUP_ROWS, NoHeader, Recogniser, RowGroup
from research.workloads.traces.text import MAX_DOCUMENT_CHARS, is_comment

GROUP_OBJECTS = GROUP_ROWS // 16  # an object can be much larger than a table's row

# Values, each after the number of the line on which it starts.
Numbered = Iterator[tuple[int, Any]]

_BETWEEN_VALUES = re.compile(r"[\s,]*")


def parse_json(lines: Iterator[str]) -> Numbered:
    """Streams JSON Lines. From the first line that is not a whole object, the rest is held."""
    for number, line in enumerate(lines, 1):
        text = line.strip()
        if not text or is_comment(text):
            continue
        value = _whole_object(text)
        if value is None:
            yield from _parse_document(_join(chain([line], lines)), number)
            return
        yield number, value


def _whole_object(text: str) -> Any:
    """The object that the text is, or else None."""
    if not text.startswith("{"):
        return None
    # The first is several times as fast, and the second also reads NaN and Infinity.
    for decode in (msgspec.json.decode, json.loads):
        with suppress(msgspec.DecodeError, ValueError, RecursionError):
            return decode(text)
    return None


def _join(lines: Iterable[str]) -> str:
    document = io.StringIO()
    for line in lines:
        document.write(line)
        if document.tell() > MAX_DOCUMENT_CHARS:
            raise InputError(
                f"it is one JSON document of more than {MAX_DOCUMENT_CHARS:,} characters; "
                "use JSON Lines"
            )
    return re.sub(r"\r\n?", "\n", document.getvalue()).rstrip()


def _parse_document(text: str, first_line: int) -> Numbered:
    """Yields the items of an array, or values that stand one after another."""
    at = 0
    end = len(text)
    is_array = text.lstrip().startswith("[")
    if is_array:
        at = text.index("[") + 1
        end -= len("]")
    decoder = json.JSONDecoder()
    line = first_line
    counted_to = 0
    try:
        while (at := _BETWEEN_VALUES.match(text, at).end()) < end:  # type: ignore[union-attr]
            line += text.count("\n", counted_to, at)
            counted_to = at
            value, at = decoder.raw_decode(text, at)
            yield line, value
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise InputError(f"{place}: bad JSON ({error.msg})") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"line {line}: bad JSON ({error})") from error
    if is_array and text[at:] != "]":
        raise InputError("its JSON array is not closed: the file may have been cut short")


def group_objects(
    objects: Numbered, recognise: Recogniser, path: Path = Path()
) -> Iterator[RowGroup]:
    """Yields the objects as rows. The keys in the first group of them decide the format."""
    first = next(objects, None)
    if first is None:
        return
    first_line, first_object = first
    if not isinstance(first_object, dict):
        raise NoHeader([])
    opening = [first, *islice(objects, GROUP_OBJECTS - 1)]
    format = recognise(list({key for _, value in opening for key in paths_in(value)}))
    if format is None:
        wrapped = _wrapped_objects(first_object)
        if not wrapped or len(opening) > 1:
            raise NoHeader(list(paths_in(first_object)))
        yield from group_objects(((first_line, value) for value in wrapped), recognise, path)
        return

    records = _records(chain(opening, objects), format, path)
    for _, of_one_run in groupby(records, lambda numbered: numbered[1].run):
        while some := list(islice(of_one_run, GROUP_OBJECTS)):
            yield _group(some, format)


def _group(numbered: list[tuple[int, Record]], format: Format) -> RowGroup:
    lines, records = zip(*numbered, strict=True)
    rows = [record.values for record in records]
    header = list(dict.fromkeys(chain.from_iterable(rows)))
    keys = set(map(normal, header))
    columns: dict[str, Sequence[Any]] = {}
    for field, column in format.columns.items():
        if normal(column) in keys or "." in column:
            cells = [row[column] if column in row else reach(row, column) for row in rows]
            if any(cell is not ABSENT for cell in cells):
                columns[field] = [None if cell is ABSENT else cell for cell in cells]
    others: dict[str, Sequence[Any]] = {
        name: [row.get(name) for row in rows] for name in header if not format.reads(name)
    }
    items = [record.item for record in records]
    return RowGroup(format, lines, columns, header, others, items=items, run=records[0].run)


def _wrapped_objects(wrapper: JsonObject) -> list[Any]:
    """The requests of an export that wraps them, as in `{"requests": [...]}`. Otherwise none."""
    lists = [value for value in wrapper.values() if isinstance(value, list) and value]
    if len(lists) == 1 and isinstance(lists[0][0], dict):
        return lists[0]
    return []


def _records(objects: Numbered, format: Format, path: Path) -> Iterator[tuple[int, Record]]:
    """Yields a record for each request, after the line of the object that it is in."""
    line = 0  # while the text is being parsed, whose errors are located already

    def checked() -> Iterator[JsonObject]:
        nonlocal line
        for number, value in objects:
            line = number
            if not isinstance(value, dict):
                raise InputError(f"expected a JSON object, not {str(value)[:40]!r}")
            yield value
            line = 0

    records = format.records(checked(), path) if format.records else _plain(checked(), format)
    try:
        for record in records:
            yield line, record
    except (InputError, LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
        if not line:
            raise
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        if not isinstance(error, InputError):
            cause = f"not a valid {format.name} record: {cause}"
        raise InputError(f"line {line}: {cause}") from error


def _plain(objects: Iterator[JsonObject], format: Format) -> Iterator[Record]:
    """An object is a request, unless its format nests them or it has lists for its lengths."""
    lengths = [format.columns[field] for field in ("output_tokens", "prompt_tokens")]
    for value in objects:
        if format.unnest:
            yield from map(Record, format.unnest(_with_normal_keys(value)))
        elif all(isinstance(reach(value, column), list) for column in lengths):
            reached = {column: reach(value, column) for column in format.columns.values()}
            columns = {column: cells for column, cells in reached.items() if cells is not ABSENT}
            others = {key: cells for key, cells in value.items() if not format.reads(key)}
            rows = parallel_rows(others | columns, list(columns))
            yield from (Record(row, item=item) for item, row in enumerate(rows, 1))
        else:
            yield Record(value)


def _with_normal_keys(values: JsonObject) -> JsonObject:
    return {normal(key): value for key, value in values.items()}
