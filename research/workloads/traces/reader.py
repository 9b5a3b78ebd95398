"""From a trace file to jobs."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from research.clock import NEVER, to_ns
from research.errors import InputError
from research.workloads.job import BlockHashes, Job, Tier
from research.workloads.settings import MAX_REQUESTS, MAX_SPAN_S, Trace
from research.workloads.traces import cells
from research.workloads.traces.cells import BadCell, is_blank
from research.workloads.traces.files import Batch, NoHeader, read_batches
from research.workloads.traces.formats import PROMPT_FIELDS, check_mapping, normal, recognise

T = TypeVar("T")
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


class Tokenizer(Protocol):
    def encode(
        self, prompt: str | list[dict[str, str]], *, special_tokens: bool = True
    ) -> list[int]:
        """Text, or chat messages through the model's template."""


@dataclass(frozen=True)
class Loaded:
    jobs: list[Job]  # in the file's order, the earliest arriving at 0
    timed: bool
    source: str  # what was read, and what was left out


def read_trace(
    settings: Trace, tokenizer: Callable[[], Tokenizer], tiers: Mapping[str, Tier]
) -> Loaded:
    """`tokenizer` is called only if the file has text."""
    check_mapping(settings.columns)
    path = Path(settings.path).expanduser()
    try:
        try:
            return _Reader(path, settings, tokenizer, tiers, "utf-8-sig").read()
        except UnicodeDecodeError:
            return _Reader(path, settings, tokenizer, tiers, "cp1252").read()
    except NoHeader as error:
        raise InputError(f"{path}: {_unrecognised(error.args[0], settings.columns)}") from None
    except InputError as error:
        raise InputError(
            f"{path}{',' if str(error).startswith('line ') else ':'} {error}"
        ) from None
    except UnicodeError:
        raise InputError(f"{path}: it is not text in UTF-8, UTF-16 or Windows-1252") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"workload.path: cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from None


def _unrecognised(header: list[Any], mapping: Mapping[str, Any]) -> str:
    if not header:
        return "it has no requests"
    found = f"its columns seem to be {', '.join(map(str, header))[:300]!r}"
    if absent := [
        field for field, column in mapping.items() if normal(column) not in map(normal, header)
    ]:
        return f"it has no column {mapping[absent[0]]!r} for workload.columns.{absent[0]}; {found}"
    return (
        f"no known format; {found}. Name them with +workload.columns.prompt_tokens=NAME, "
        "+workload.columns.output_tokens=NAME and +workload.columns.arrival_s=NAME"
    )


class _Reader:
    def __init__(
        self,
        path: Path,
        settings: Trace,
        tokenizer: Callable[[], Tokenizer],
        tiers: Mapping[str, Tier],
        encoding: str,
    ) -> None:
        self._batches = partial(
            read_batches, path, partial(recognise, mapping=settings.columns), encoding
        )
        self._settings, self._tokenizer, self._tiers = settings, tokenizer, tiers
        self._mark = {"point": ".", "comma": ",", None: None}[settings.decimal]
        self._clock: cells.Clock | None = None

    def read(self, origin_ns: int | None = None) -> Loaded:
        """The window counts from the earliest row. That is taken to be near the top; if not, it reads again."""
        settings = self._settings
        start_ns, end_ns = (
            to_ns(min(settings.start_s, MAX_SPAN_S)),
            to_ns(min(settings.end_s or MAX_SPAN_S, MAX_SPAN_S)),
        )
        windowed = bool(settings.start_s or settings.end_s)
        kept: list[tuple[Job, int]] = []  # with their lines
        rows = empty = 0
        earliest, cutoff, batch = NEVER, NEVER, None
        for batch in self._batches():
            arrival, prompt, output = self._numbers(batch, first=not rows)
            earliest = min(earliest, int(arrival.min()))
            origin_ns = earliest if origin_ns is None else origin_ns
            wanted = (
                (arrival - origin_ns >= start_ns) & (arrival - origin_ns < end_ns)
                if windowed
                else arrival < NEVER
            )
            empty += int((wanted & (output == 0)).sum())
            chosen = np.flatnonzero(wanted & (output != 0) & (arrival < cutoff))
            if settings.requests:
                chosen = np.sort(
                    chosen[np.argsort(arrival[chosen], kind="stable")[: settings.requests]]
                )
            new = list(
                self._jobs(
                    batch, chosen.tolist(), rows, arrival.tolist(), prompt.tolist(), output.tolist()
                )
            )
            empty += len(chosen) - len(new)
            kept += new
            rows += len(arrival)
            if settings.requests and new and len(kept) >= settings.requests:
                kept = sorted(kept, key=lambda entry: entry[0].arrival_ns)[: settings.requests]
                cutoff = kept[-1][0].arrival_ns
            if len(kept) > MAX_REQUESTS:
                raise InputError(
                    f"it has more than {MAX_REQUESTS:,} requests; set workload.requests or workload.end_s"
                )
        if windowed and batch and earliest != origin_ns:
            return self.read(earliest)
        if batch is None or not kept:
            where = (
                " in the window of workload.start_s and workload.end_s" if windowed and rows else ""
            )
            raise InputError(
                f"it has no requests{where}"
                + (f", only {empty:,} rows with no output" if empty else "")
            )
        if settings.requests:
            kept.sort(key=lambda entry: entry[1])
        return Loaded(
            self._finish(kept), self._clock is not None, self._describe(batch, rows, empty)
        )

    def _numbers(self, batch: Batch, first: bool) -> tuple[NDArray[np.int64], ...]:
        """Arrivals, prompts and outputs of every row. A length that is left to another column is -1."""
        columns, size = batch.columns, len(batch.lines)
        if self._mark is None:
            counts = chain(columns.get("prompt_tokens", ()), columns.get("output_tokens", ()))
            others = chain(
                *(columns.get(field, ()) for field in ("arrival_s", "priority", "cancel_after_s"))
            )
            self._mark = cells.decimal_mark(counts, others) or (
                "." if batch.delimiter in (",", None) else None
            )
        if first and "arrival_s" in columns:
            settings = self._settings
            self._clock = cells.Clock(
                columns["arrival_s"],
                self._mark,
                settings.time_unit,
                batch.format.time_unit,
                settings.day_first,
            )
        if first and self._clock is None:
            self._refuse_unread_times(batch)

        def lengths(field: str, default: int | None) -> NDArray[np.int64]:
            if (plain := cells.plain_counts(columns.get(field, [None]))) is not None:
                return plain
            return self._column(
                batch,
                field,
                lambda cell: (
                    default if default and is_blank(cell) else cells.count(cell, self._mark)
                ),
            )

        prompt = lengths("prompt_tokens", -1 if columns.keys() & PROMPT_FIELDS[1:] else None)
        output = lengths(
            "output_tokens", -1 if "answer" in columns else self._settings.output_tokens
        )
        if self._clock is None:
            if "arrival_s" in columns:
                raise InputError(
                    f"line {batch.lines[0]} or a later one has an arrival time, and those before have none"
                )
            return np.zeros(size, np.int64), prompt, output
        self._cell(batch, "arrival_s", 0, self._clock.read)
        arrival = self._clock.plain_times(columns["arrival_s"])
        return (
            self._column(batch, "arrival_s", self._clock.read) if arrival is None else arrival,
            prompt,
            output,
        )

    def _refuse_unread_times(self, batch: Batch) -> None:
        """Sending everything at once because a time column went unrecognised would be a silent misread."""
        settings = self._settings
        if settings.start_s or settings.end_s:
            raise InputError(
                "it has no arrival times, so workload.start_s and workload.end_s cannot apply"
            )
        if not (settings.rate or settings.concurrency or settings.arrivals):
            for name in batch.header:
                if normal(name) in TIME_WORDS:
                    raise InputError(
                        f"its column {name!r} looks like arrival times: use it with +workload.columns.arrival_s=NAME, "
                        "or ignore it with workload.rate or workload.arrivals=all_at_once"
                    )

    def _jobs(
        self, batch: Batch, chosen: list[int], offset: int, *numbers: list[int]
    ) -> Iterator[tuple[Job, int]]:
        arrival, prompt, output = numbers
        extras = [
            field
            for field in batch.columns
            if field not in ("arrival_s", "prompt_tokens", "output_tokens")
        ]
        for at in chosen:
            job = Job(str(offset + at), prompt[at], output[at], arrival[at])
            for field in extras:
                if not is_blank(batch.columns[field][at]):
                    self._cell(batch, field, at, partial(self._apply, job, field, batch))
            if job.prompt_tokens < 1:
                field = next(
                    (field for field in PROMPT_FIELDS if field in batch.columns), "prompt_tokens"
                )
                raise self._error(batch, field, at, "a prompt needs at least one token")
            if job.output_tokens > 0:
                yield job, batch.lines[at]

    def _apply(self, job: Job, field: str, batch: Batch, cell: Any) -> None:
        match field:
            case "id" | "tenant":
                setattr(job, field, str(cell).strip())
            case "priority":
                job.priority = cells.number(cell, self._mark)
            case "tier":
                if len(self._tiers) > 1 and str(cell).strip() not in self._tiers:
                    raise BadCell(f"{cell!r} is not one of the tiers ({', '.join(self._tiers)})")
                job.tier = self._tiers.get(str(cell).strip(), job.tier)
            case "cancel_after_s":
                if not 0 <= (seconds := cells.number(cell, self._mark)) <= MAX_SPAN_S:
                    raise BadCell(f"{cell!r} is not a time from 0 to {MAX_SPAN_S:g} s")
                job.cancel_after_ns = to_ns(seconds)
            case "prompt_token_ids":
                ids = cells.integers(cell)
                if job.prompt_tokens not in (-1, len(ids)) or max(ids, default=0) >= 2**31:
                    raise BadCell(
                        f"it should hold {job.prompt_tokens} token ids, each below 2**31, and has {len(ids)}"
                    )
                job.token_ids, job.prompt_tokens = ids, len(ids)
            case "prompt" if job.prompt_tokens < 0:  # a length or ids beside the text come first
                job.token_ids = tuple(self._encode(cell, special_tokens=True))
                job.prompt_tokens, job.stop_at_eos = len(job.token_ids), True
            case "answer":
                job.output_tokens, job.stop_at_eos = (
                    len(self._encode(cell, special_tokens=False)),
                    False,
                )
            case "follows" if cell:
                job.follows, job.think_ns = str(int(job.id) - 1), to_ns(self._settings.think_s)
            case "hash_ids":
                size = self._settings.hash_block_tokens or batch.format.hash_block_tokens
                if size is None:
                    raise BadCell(
                        "set workload.hash_block_tokens to the number of tokens that each hash stands for"
                    )
                values = cells.integers(cell)
                if len(values) > -(-job.prompt_tokens // size):
                    raise BadCell(
                        f"{len(values)} hashes of {size} tokens are too many; set workload.hash_block_tokens"
                    )
                job.hashes = BlockHashes(values, size, min(job.prompt_tokens, len(values) * size))

    def _encode(self, cell: Any, *, special_tokens: bool) -> list[int]:
        chat = (
            isinstance(cell, list) and cell and all(isinstance(message, dict) for message in cell)
        )
        if not chat and not isinstance(cell, str):
            raise BadCell("it is neither text nor a list of chat messages")
        return self._tokenizer().encode(cell, special_tokens=special_tokens)

    def _finish(self, kept: list[tuple[Job, int]]) -> list[Job]:
        start_ns, speedup = min(job.arrival_ns for job, _ in kept), self._settings.speedup
        line_of: dict[str, int] = {}
        for job, line in kept:
            if job.id in line_of:
                raise InputError(
                    f"line {line}, column id: {job.id!r} is also the id on line {line_of[job.id]}"
                )
            line_of[job.id] = line
            job.arrival_ns = round((job.arrival_ns - start_ns) / speedup)
            if job.arrival_ns > MAX_SPAN_S * 1e9:
                raise InputError(
                    f"line {line}: it arrives more than {MAX_SPAN_S:g} s after the first request"
                )
            if job.follows is not None and job.follows not in line_of:
                job.follows = None  # the turn before was skipped
        return [job for job, _ in kept]

    def _describe(self, batch: Batch, rows: int, empty: int) -> str:
        skipped = f", {empty:,} skipped for having no output" if empty else ""
        return f"{batch.format.name} format, {rows:,} rows{skipped}"

    def _column(self, batch: Batch, field: str, read: Callable[[Any], int]) -> NDArray[np.int64]:
        return np.array(
            [self._cell(batch, field, at, read) for at in range(len(batch.lines))], np.int64
        )

    def _cell(self, batch: Batch, field: str, at: int, read: Callable[[Any], T]) -> T:
        column: Sequence[Any] | None = batch.columns.get(field)
        try:
            return read(None if column is None else column[at])
        except (BadCell, InputError) as error:
            raise self._error(batch, field, at, str(error)) from None

    def _error(self, batch: Batch, field: str, at: int, problem: str) -> InputError:
        if field not in batch.columns:
            problem = "there is no such column"
        if field == "output_tokens" and is_blank(batch.columns.get(field, [None] * (at + 1))[at]):
            problem += "; workload.output_tokens gives a length to rows that have none"
        return InputError(
            f"line {batch.lines[at]}, column {batch.format.columns[field]}: {problem}"
        )
