"""Finds the rows in a file, whatever its container, compression, encoding and delimiter. Holds a batch at a time."""

import codecs
import csv
import gzip
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from research.errors import InputError
from research.workloads.traces.formats import Format, Row, normal

BATCH_ROWS = 1 << 14
MAX_TITLE_LINES = 50
MAX_LINE_CHARS = 1 << 26
MAX_DOCUMENT_CHARS = 1 << 31  # JSON that is not one record to a line has to be held whole
SUMMARY_LABELS = ("Total", "TOTAL", "total", "Totals", "Grand Total", "Sum", "SUM", "Average")

Recogniser = Callable[[Sequence[Any]], Format | None]


@dataclass
class Batch:
    format: Format
    lines: Sequence[int]
    columns: dict[str, Sequence[Any]]  # by our field names
    header: Sequence[Any]
    delimiter: str | None = None  # of a text table, whose cells are all strings


class NoHeader(Exception):
    """No format was recognised. Its argument is what looked most like the column names."""


def read_batches(path: Path, recognise: Recogniser, encoding: str) -> Iterator[Batch]:
    """`encoding` is that of text with no sign of being UTF-16."""
    with _open(path) as raw:
        head = raw.read(4096)
        raw.seek(0)
        if head.startswith(b"PAR1"):
            yield from _parquet(raw, recognise)
            return
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise InputError("it is a spreadsheet or a zip archive; save it as CSV, or unpack it")
        with io.TextIOWrapper(raw, _utf16(head) or encoding, newline="") as text:
            lines = _lines(text)
            opening = list(islice(lines, MAX_TITLE_LINES))
            content = next(
                (line for line in map(str.strip, opening) if line and not _is_comment(line)), ""
            )
            if re.match(r"\{|\[\s*($|[{\]])", content):
                yield from _records(_json_records(chain(opening, lines)), recognise)
            else:
                yield from _table(opening, lines, recognise)


def _open(path: Path) -> AbstractContextManager[IO[bytes]]:
    with path.open("rb") as raw:
        zipped = raw.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")  # type: ignore[return-value]


def _utf16(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if head.count(0) > len(head) // 4:
        return "utf-16-le" if head[0] else "utf-16-be"
    return None


def _lines(text: IO[str]) -> Iterator[str]:
    while line := text.readline(MAX_LINE_CHARS):
        if len(line) == MAX_LINE_CHARS and not line.lstrip().startswith("["):
            raise InputError(f"it has a line of more than {MAX_LINE_CHARS:,} characters")
        if len(line) == MAX_LINE_CHARS:  # a whole JSON array on one line
            line += text.readline(MAX_DOCUMENT_CHARS)
        yield line


def _is_comment(line: str) -> bool:
    return line.startswith(("#", "//"))


def _positions(header: Sequence[Any], format: Format) -> dict[str, int]:
    names = [normal(name) for name in header]
    counts = Counter(names)
    for column in format.columns.values():
        if counts[normal(column)] > 1:
            raise InputError(f"it has {counts[normal(column)]} columns named {column}")
    return {
        field: names.index(normal(column))
        for field, column in format.columns.items()
        if counts[normal(column)]
    }


def _table(opening: list[str], rest: Iterator[str], recognise: Recogniser) -> Iterator[Batch]:
    csv.field_size_limit(MAX_LINE_CHARS)
    candidates = (
        (
            at,
            delimiter,
            next(csv.reader([line.rstrip("\r\n")], delimiter=delimiter, skipinitialspace=True), []),
        )
        for at, line in enumerate(opening)
        for delimiter in ",;\t|"
    )
    widest: list[str] = []
    for at, delimiter, header in candidates:  # noqa: B007 - they are used after the loop
        if format := recognise(header):
            break
        widest = max(widest, header, key=len)
    else:
        raise NoHeader(widest)

    positions, width = _positions(header, format), len(header)
    reader = csv.reader(
        chain(opening[at + 1 :], rest), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    line, odd_starts = at + 2, {"", header[0], *SUMMARY_LABELS}
    while True:
        rows, lines = [], []
        try:
            for row in reader:
                if len(row) != width or row[0] in odd_starts:
                    row = _odd_row(row, header, line)
                if row:
                    rows.append(row)
                    lines.append(line)
                line = at + 2 + reader.line_num
                if len(rows) == BATCH_ROWS:
                    break
        except csv.Error as error:
            raise InputError(f"line {line}: its quotes are broken ({error})") from error
        if not rows:
            return
        yield Batch(
            format,
            lines,
            {field: [row[i] for row in rows] for field, i in positions.items()},
            header,
            delimiter,
        )


def _odd_row(row: list[str], header: list[str], line: int) -> list[str]:
    """Pads a short row, and empties one that is blank, a comment or the header again."""
    if (
        not "".join(row).strip()
        or row == header
        or (len(row) < len(header) and _is_comment(row[0]))
    ):
        return []
    if row[0] in SUMMARY_LABELS:
        raise InputError(f"line {line} is a {row[0]!r} row and not a request; remove it")
    if "".join(row[len(header) :]).strip():
        raise InputError(
            f"line {line} has {len(row)} cells under {len(header)} columns; quote cells that hold the delimiter"
        )
    return row + [""] * (len(header) - len(row))


def _json_records(lines: Iterator[str]) -> Iterator[tuple[int, Any]]:
    """JSON Lines are streamed. From the first line that is not a whole record, the rest is read as one document."""
    for number, line in enumerate(lines, 1):
        if not (text := line.strip()) or _is_comment(text):
            continue
        try:
            record = json.loads(text) if text[0] == "{" else None
        except (ValueError, RecursionError):
            record = None
        if record is None:
            yield from _json_document(chain([line], lines), number)
            return
        yield number, record


def _json_document(lines: Iterable[str], first_line: int) -> Iterator[tuple[int, Any]]:
    """The values of an array, or values one after another, with the line on which each starts."""
    document = io.StringIO()
    for line in lines:
        if document.write(line) and document.tell() > MAX_DOCUMENT_CHARS:
            raise InputError(
                f"it is one JSON document of more than {MAX_DOCUMENT_CHARS:,} characters; use JSON Lines"
            )
    text = re.sub(r"\r\n?", "\n", document.getvalue()).rstrip()
    array = text.lstrip().startswith("[")
    between, decoder = re.compile(r"[\s,]*"), json.JSONDecoder()
    at, counted, number = text.find("[") + 1 if array else 0, 0, first_line
    try:
        while (at := between.match(text, at).end()) < len(text) - array:  # type: ignore[union-attr]
            number, counted = number + text.count("\n", counted, at), at
            record, at = decoder.raw_decode(text, at)
            yield number, record
    except json.JSONDecodeError as error:
        raise InputError(
            f"line {first_line + error.lineno - 1}, column {error.colno}: bad JSON ({error.msg})"
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"line {number}: bad JSON ({error})") from error
    if array and text[at:] != "]":
        raise InputError("its JSON array is not closed: the file may have been cut short")


def _records(records: Iterator[tuple[int, Any]], recognise: Recogniser) -> Iterator[Batch]:
    if (first := next(records, None)) is None:
        return
    header = list(first[1]) if isinstance(first[1], dict) else []
    if (format := recognise(header)) is None:
        # An export may wrap its records: {"requests": [...]}.
        lists = [
            value
            for value in (first[1].values() if header else ())
            if isinstance(value, list) and value
        ]
        if len(lists) != 1 or not isinstance(lists[0][0], dict) or next(records, None):
            raise NoHeader(header)
        yield from _records(((first[0], record) for record in lists[0]), recognise)
        return

    rows = (
        (line, row)
        for line, record in chain([first], records)
        for row in _flatten(line, record, format)
    )
    keys = {field: normal(column) for field, column in format.columns.items()}
    while batch := list(islice(rows, BATCH_ROWS // 16)):  # records can be large
        present = set().union(*(row for _, row in batch))
        columns: dict[str, Sequence[Any]] = {
            field: [row.get(key) for _, row in batch]
            for field, key in keys.items()
            if key in present
        }
        yield Batch(format, [line for line, _ in batch], columns, header)


def _flatten(line: int, record: Any, format: Format) -> list[Row]:
    if not isinstance(record, dict):
        raise InputError(f"line {line}: expected a JSON object, not {str(record)[:40]!r}")
    row = {normal(key): value for key, value in record.items()}
    if format.unnest is None:
        return [row]
    try:
        return [{normal(key): value for key, value in part.items()} for part in format.unnest(row)]
    except (KeyError, TypeError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"line {line}: not a {format.name} record: {cause}") from error


def _parquet(raw: IO[bytes], recognise: Recogniser) -> Iterator[Batch]:
    import pyarrow as pa
    from pyarrow import parquet

    def values(column: Any) -> list[Any]:
        if pa.types.is_timestamp(column.type):  # Python's datetime cannot hold nanoseconds
            column = column.cast(pa.timestamp("us", column.type.tz), safe=False)
        return column.to_pylist()  # type: ignore[no-any-return]

    try:
        file = parquet.ParquetFile(raw)
        header = file.schema_arrow.names
        if (format := recognise(header)) is None:
            raise NoHeader(header)
        if format.unnest:
            yield from _records(
                enumerate((row for part in file.iter_batches() for row in part.to_pylist()), 1),
                recognise,
            )
            return
        names, row = {field: header[at] for field, at in _positions(header, format).items()}, 1
        for part in file.iter_batches(BATCH_ROWS, columns=list(dict.fromkeys(names.values()))):
            yield Batch(
                format,
                range(row, row + len(part)),
                {field: values(part[name]) for field, name in names.items()},
                header,
            )
            row += len(part)
    except pa.ArrowException as error:
        raise InputError(f"it is not a readable Parquet file ({error})") from error
