"""Finds the rows in a file by its content, whatever its container and compression."""

import gzip
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from research.errors import InputError
from research.workloads.traces.delimited import read_delimited
from research.workloads.traces.objects import group_objects, parse_json
from research.workloads.traces.rows import (
    GROUP_ROWS,
    NoHeader,
    Recogniser,
    RowGroup,
    column_positions,
)
from research.workloads.traces.text import is_comment, read_lines

MAX_TITLE_LINES = 50
SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet")
AIPERF_RECORDS = "profile_export.jsonl"

GZIP_MAGIC = b"\x1f\x8b"
PARQUET_MAGIC = b"PAR1"
ZIP_MAGIC = b"PK\x03\x04"
XLS_MAGIC = b"\xd0\xcf\x11\xe0"

# An object, or an array of objects. A title such as "[draft] requests" is neither.
_JSON_START = re.compile(r"\{|\[\s*($|[{\]])")


def files_at(path: Path) -> list[Path]:
    """The file itself, or a folder's files of requests in order of name."""
    if not path.is_dir():
        return [path]
    if (path / AIPERF_RECORDS).is_file():  # the others beside it are summaries and inputs
        return [path / AIPERF_RECORDS]
    visible = sorted(file for file in path.glob("[!.]*") if file.is_file())
    files = [file for file in visible if file.name.lower().removesuffix(".gz").endswith(SUFFIXES)]
    if not files:
        raise InputError(f"it is a folder with no file that ends in {', '.join(SUFFIXES)}")
    return files


def read_groups(path: Path, recognise: Recogniser, encoding: str | None) -> Iterator[RowGroup]:
    """Yields all the file's rows, holding one group at a time. Raises `NoHeader` if it has none."""
    with _open(path) as raw:
        magic = raw.read(len(PARQUET_MAGIC))
        raw.seek(0)
        if magic == PARQUET_MAGIC:
            yield from _read_parquet(raw, recognise)
        elif magic in (ZIP_MAGIC, XLS_MAGIC):
            raise InputError("it is a spreadsheet or a zip archive; save it as CSV, or unpack it")
        else:
            with closing(read_lines(raw, encoding)) as lines:
                yield from _read_text(lines, recognise, path)


def _open(path: Path) -> AbstractContextManager[IO[bytes]]:
    with path.open("rb") as raw:
        zipped = raw.read(len(GZIP_MAGIC)) == GZIP_MAGIC
    return gzip.open(path) if zipped else path.open("rb")  # type: ignore[return-value]


def _read_text(lines: Iterator[str], recognise: Recogniser, path: Path) -> Iterator[RowGroup]:
    opening = list(islice(lines, MAX_TITLE_LINES))
    content = (line for line in map(str.strip, opening) if line and not is_comment(line))
    if _JSON_START.match(next(content, "")):
        return group_objects(parse_json(chain(opening, lines)), recognise, path)
    return read_delimited(opening, lines, recognise)


def _read_parquet(raw: IO[bytes], recognise: Recogniser) -> Iterator[RowGroup]:
    """A row's "line" is its number, from 1."""
    import pyarrow as pa
    from pyarrow import compute, parquet

    def cells(column: Any) -> Sequence[Any]:
        if pa.types.is_timestamp(column.type):  # Python's datetime cannot hold nanoseconds
            column = column.cast(pa.timestamp("us", column.type.tz), safe=False)
        elif pa.types.is_duration(column.type) or pa.types.is_time64(column.type):
            column = column.cast(pa.int64())
        return column.to_pylist()  # type: ignore[no-any-return]

    def places(fields: Any, outer: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
        """The names that lead to each field within a column of structs."""
        for field in fields:
            if outer:
                yield (*outer, field.name)
            if pa.types.is_struct(field.type):
                yield from places(field.type, (*outer, field.name))

    def column_at(part: Any, at: int) -> Any:
        if at < part.num_columns:
            return part[at]
        name, *path = inner[at - part.num_columns]
        return compute.struct_field(part[name], path)

    try:
        file = parquet.ParquetFile(raw)
        names = file.schema_arrow.names
        inner = list(places(file.schema_arrow, ()))
        header = [*names, *map(".".join, inner)]
        format = recognise(header)
        if format is None:
            raise NoHeader(header)
        if format.unnest or format.records:
            objects = (row for part in file.iter_batches() for row in part.to_pylist())
            yield from group_objects(enumerate(objects, 1), recognise)
            return
        positions = column_positions(header, format)
        others_at = {name: at for at, name in enumerate(names) if not format.reads(name)}
        first_row = 1
        for part in file.iter_batches(GROUP_ROWS):
            numbers = range(first_row, first_row + len(part))
            columns = {field: cells(column_at(part, at)) for field, at in positions.items()}
            others = {name: cells(part[at]) for name, at in others_at.items()}
            yield RowGroup(format, numbers, columns, header, others)
            first_row = numbers.stop
    except pa.ArrowException as error:
        raise InputError(f"it is not a readable Parquet file ({error})") from error
