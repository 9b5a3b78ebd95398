"""Makes jobs of a file's rows. An error names the line and the column."""

import math
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from research.clock import to_ns
from research.errors import InputError
from research.workloads.job import DEFAULT_TIER, BlockHashes, Job, Tier
from research.workloads.settings import MAX_SPAN_S, Trace
from research.workloads.traces import cells
from research.workloads.traces.cells import BadCell, is_blank, is_missing
from research.workloads.traces.formats import CONTENT_FIELDS, LATENCY_FIELDS, PROMPT_FIELDS
from research.workloads.traces.latencies import Latency, LatencyParser, check_columns
from research.workloads.traces.paths import normal
from research.workloads.traces.rows import RowGroup
from research.workloads.traces.times import TimeParser
from research.workloads.traces.turns import Session, SessionFinder, Turn

T = TypeVar("T")

FROM_CONTENT = -1  # in place of a length that the row's text or token ids will give
MAX_TOKEN_ID = 2**31 - 1
DECIMAL_MARKS = {"point": ".", "comma": ",", None: None}
NO_CAP = re.compile(r"auto|\+?inf(inity)?|-.*|0[.,]?0*", re.IGNORECASE)  # as logs write it
NUMBER_FIELDS = ("arrival_s", "prompt_tokens", "output_tokens")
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


class PromptEncoder(Protocol):
    """The part of a tokenizer that the reader needs."""

    def encode(
        self, prompt: str | list[dict[str, str]], *, special_tokens: bool = True
    ) -> list[int]:
        """The token ids of text, or of chat messages put through the model's template."""


class RowNumbers(NamedTuple):
    """The numbers of every row in a group. They are enough to choose which rows become jobs."""

    arrival_ns: NDArray[np.int64]  # a turn has its session's, so that they are chosen together
    prompt_tokens: NDArray[np.int64]
    output_tokens: NDArray[np.int64]
    sessions: list[Session | None]  # empty if the group has no such column
    own_ns: NDArray[np.int64]  # a turn's own time, if it has one


class ParsedRow(NamedTuple):
    job: Job
    line: int
    turn: Turn | None
    latency: Latency | None


class JobParser:
    """Parses the groups of one file, in order. The first sets how numbers and times are read."""

    def __init__(
        self,
        settings: Trace,
        tokenizer: Callable[[], PromptEncoder],
        tiers: Mapping[str, Tier],
        *,
        measuring: bool = False,
    ) -> None:
        """If `measuring`, it also reads each job's latencies."""
        self.measuring = measuring
        self._settings = settings
        self._tokenizer = tokenizer
        self._tiers = tiers
        self._mark = DECIMAL_MARKS[settings.decimal]
        self._times: TimeParser | None = None
        self._start_over()

    def _start_over(self) -> None:
        self.unread_cap = ""  # the first `max_tokens` that is neither a count nor a word for none
        self._sessions = SessionFinder()
        self._session_ids = SessionFinder()
        self._file = 0  # its number in a folder
        self._begun: set[str] = set()  # the sessions that have a job
        self._first_chats: dict[str, str] = {}  # for each request of a chain, where that began

    def next_file(self) -> None:
        """Keeps the sessions of a folder's next file, and their hashes, apart from those so far."""
        self._file += 1
        self._sessions.next_file()
        self._session_ids.next_file()
        self._first_chats.clear()

    @property
    def timed(self) -> bool:
        """Whether the file has arrival times."""
        return self._times is not None

    def time_ns(self, cell: Any) -> int | None:
        """Reads the time of a row that is no job, and so may have none that can be read."""
        with suppress(BadCell):
            if self._times and not is_missing(cell):
                return self._times.read(cell)
        return None

    def numbers(self, group: RowGroup, *, first: bool) -> RowNumbers:
        """Reads and checks the arrival and the lengths of every row."""
        self._mark = self._mark or _decimal_mark(group)
        if first:
            self._start_over()
        if first and self.measuring:
            check_columns(group)
        if first and "arrival_s" in group.columns:
            self._times = TimeParser(
                group.columns["arrival_s"],
                mark=self._mark,
                unit=self._settings.time_unit,
                usual_unit=group.format.time_unit,
                day_first=self._settings.day_first,
            )
        elif first:
            self._refuse_unread_times(group)

        blank_prompt = FROM_CONTENT if group.columns.keys() & CONTENT_FIELDS else None
        blank_output = FROM_CONTENT if "answer" in group.columns else self._settings.output_tokens
        prompts = self._lengths(group, "prompt_tokens", blank_prompt)
        outputs = self._lengths(group, "output_tokens", blank_output)
        sessions = list(self._sessions.of(group)) if "session" in group.columns else []
        if not sessions or not self.timed:
            arrival_ns = self._arrivals(group)
            return RowNumbers(arrival_ns, prompts, outputs, sessions, arrival_ns)
        arrival_ns, own_ns = self._session_times(group, sessions)
        return RowNumbers(arrival_ns, prompts, outputs, sessions, own_ns)

    def jobs(
        self, group: RowGroup, numbers: RowNumbers, chosen: NDArray[np.intp], rows_before: int
    ) -> Iterator[ParsedRow]:
        """Yields each chosen row, but for those with no output.

        A row that has no id gets its number in the file, from 0.
        """
        read_apart = (*NUMBER_FIELDS, *LATENCY_FIELDS)
        other_fields = [field for field in group.columns if field not in read_apart]
        unused = self.unused_columns(group)
        latencies = LatencyParser(self._settings.latency_unit, self._mark, self._times)
        columns = (numbers.arrival_ns, numbers.prompt_tokens, numbers.output_tokens)
        rows = zip(chosen.tolist(), *(column[chosen].tolist() for column in columns), strict=True)
        for at, arrival_ns, prompt_tokens, output_tokens in rows:
            job = Job(str(rows_before + at), prompt_tokens, output_tokens, arrival_ns)
            for field in other_fields:
                if not is_blank(group.columns[field][at]):
                    with_field = partial(self._with_field, job, field, group, at)
                    job = _read_cell(group, field, at, with_field)
            if job.prompt_tokens < 1:
                given = [field for field in PROMPT_FIELDS if field in group.columns]
                raise _error(group, given[0], at, "a prompt needs at least one token")
            if unused:
                job = job.replace(extra=self._extra(unused, at, is_text=bool(group.delimiter)))
            if job.output_tokens > 0:
                turn = self._turn(group, numbers, at) if numbers.sessions else None
                latency = latencies.read(group, at, job.output_tokens) if self.measuring else None
                yield ParsedRow(job, group.lines[at], turn, latency)

    def unused_columns(self, group: RowGroup) -> dict[str, Sequence[Any]]:
        """The columns that only a policy can use, by name."""
        if group.format.is_tool_log:
            return {}
        idle = []
        if "tier" in group.columns and list(self._tiers) == [DEFAULT_TIER.name]:
            idle.append("tier")
        if "think_s" in group.columns and "session" not in group.columns:
            idle.append("think_s")
        if not self.measuring:
            idle += [field for field in LATENCY_FIELDS if field in group.columns]
        return {group.format.columns[field]: group.columns[field] for field in idle} | group.others

    def _extra(
        self, columns: Mapping[str, Sequence[Any]], at: int, *, is_text: bool
    ) -> dict[str, Any]:
        extra = {}
        for name, column in columns.items():
            cell = column[at]
            if not is_blank(cell):
                extra[name] = cells.number_or_text(cell, self._mark) if is_text else cell
        return extra

    def _session_times(
        self, group: RowGroup, sessions: list[Session | None]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """When each row's session starts, and its own time. A later turn may leave that blank."""
        starts = []
        own_times = []
        for session, time in zip(sessions, group.cells("arrival_s"), strict=True):
            start = session.start if session else time
            starts.append(start)
            own_times.append(start if is_missing(time) else time)
        own_ns = self._arrivals(replace(group, columns={"arrival_s": own_times}))
        return self._arrivals(replace(group, columns={"arrival_s": starts})), own_ns

    def _turn(self, group: RowGroup, numbers: RowNumbers, at: int) -> Turn | None:
        session = numbers.sessions[at]
        if session is None:
            return None
        follows_another = session.parent or session.name in self._begun
        self._begun.add(session.name)
        think_ns = None
        if follows_another and _has(group, "think_s", at):
            read = partial(self._duration_ns, unit_s=group.format.think_unit_s)
            think_ns = _read_cell(group, "think_s", at, read)
        offset_ns = None
        if _has(group, "arrival_s", at):
            offset_ns = int(numbers.own_ns[at] - numbers.arrival_ns[at])
        return Turn(session, think_ns, offset_ns, group.format.accumulates)

    def _lengths(self, group: RowGroup, field: str, if_blank: int | None) -> NDArray[np.int64]:
        def read(cell: Any) -> int:
            if if_blank is not None and is_blank(cell):
                return if_blank
            return cells.count(cell, self._mark)

        plain = cells.plain_counts(group.columns.get(field, ()))
        return _read_column(group, field, read) if plain is None else plain

    def _arrivals(self, group: RowGroup) -> NDArray[np.int64]:
        if self._times is None:
            if "arrival_s" in group.columns:
                raise InputError(
                    f"line {group.lines[0]} or a later one has an arrival time, "
                    "and those before have none"
                )
            return np.zeros(len(group.lines), np.int64)
        _read_cell(group, "arrival_s", 0, self._times.read)
        plain = self._times.plain_times(group.columns["arrival_s"])
        return _read_column(group, "arrival_s", self._times.read) if plain is None else plain

    def _refuse_unread_times(self, group: RowGroup) -> None:
        """A time column that went unrecognised must not silently send everything at once."""
        settings = self._settings
        if settings.start_s or settings.end_s:
            raise InputError(
                "it has no arrival times, so workload.start_s and workload.end_s cannot apply"
            )
        if settings.rate or settings.concurrency or settings.arrivals or group.run:
            return
        for name in group.header:
            if normal(name) in TIME_WORDS:
                raise InputError(
                    f"its column {name!r} looks like arrival times: "
                    "use it with +workload.columns.arrival_s=NAME, "
                    "or ignore it with workload.rate or workload.arrivals=all_at_once"
                )

    def _with_field(self, job: Job, field: str, group: RowGroup, at: int, cell: Any) -> Job:
        """The job with what this cell adds to it."""
        match field:
            case "hash_ids":
                return job.replace(hashes=self._hashes(cell, job.prompt_tokens, group, at))
            case "id":
                return job.replace(id=str(cell).strip())
            case "tenant":
                return job.replace(tenant=str(cell).strip())
            case "priority":
                return job.replace(priority=cells.number(cell, self._mark))
            case "tier":
                name = str(cell).strip()
                if len(self._tiers) > 1 and name not in self._tiers:
                    raise BadCell(f"{cell!r} is not one of the tiers ({', '.join(self._tiers)})")
                return job.replace(tier=self._tiers.get(name, job.tier))
            case "cancel_after_s":
                return job.replace(cancel_after_ns=self._duration_ns(cell))
            case "max_tokens":
                return job.replace(max_tokens=self._cap(cell, group, at))
            case "session_id":
                return job.replace(session=self._session_ids.distinct(cells.label(cell)))
            case "chat" if "parent_chat" in group.columns and not is_missing(cell):
                chat = cells.label(cell)
                parent = cells.label(group.columns["parent_chat"][at])
                self._first_chats[chat] = self._first_chats.get(parent, chat)
                return job.replace(session=self._session_ids.distinct(self._first_chats[chat]))
            case "prompt_token_ids":
                ids = _token_ids(cell, job.prompt_tokens)
                return job.replace(token_ids=ids, prompt_tokens=len(ids))
            # A length or token ids beside the text come first.
            case "prompt" if job.prompt_tokens == FROM_CONTENT:
                ids = tuple(self._encode(cell, special_tokens=True))
                return job.replace(token_ids=ids, prompt_tokens=len(ids), stop_at_eos=True)
            case "answer":
                answer = self._encode(cell, special_tokens=False)
                return job.replace(output_tokens=len(answer), stop_at_eos=False)
        return job

    def _cap(self, cell: Any, group: RowGroup, at: int) -> int | None:
        """A log holds whatever its clients sent, so no value here stops the run."""
        if is_missing(cell) or NO_CAP.fullmatch(str(cell).strip()):
            return None
        try:
            return cells.count(cell, self._mark) or None
        except BadCell as error:
            self.unread_cap = self.unread_cap or str(_error(group, "max_tokens", at, str(error)))
            return None

    def _duration_ns(self, cell: Any, unit_s: float = 1.0) -> int:
        seconds = cells.number(cell, self._mark) * unit_s
        if not 0 <= seconds <= MAX_SPAN_S:
            raise BadCell(f"{cell!r} is not a time from 0 to {MAX_SPAN_S:g} s")
        return to_ns(seconds)

    def _hashes(self, cell: Any, prompt_tokens: int, group: RowGroup, at: int) -> BlockHashes:
        size = self._settings.hash_block_tokens or group.format.hash_block_tokens
        if size is None and "hash_block_tokens" in group.columns:
            size = cells.count(group.columns["hash_block_tokens"][at], self._mark)
        if not size:
            raise BadCell(
                "set workload.hash_block_tokens to the number of tokens that each hash stands for"
            )
        values = cells.integers(cell)
        if len(values) > math.ceil(prompt_tokens / size):
            raise BadCell(
                f"{len(values)} hashes of {size} tokens are too many; "
                "set workload.hash_block_tokens"
            )
        if values and "hash_scope" in group.columns:
            # Hashes are chained, so a first one of its own keeps a scope apart from the others.
            scoped = f"{self._file} {cells.label(group.columns['hash_scope'][at])} {values[0]}"
            values = (int.from_bytes(scoped.encode()), *values[1:])
        return BlockHashes(values, size, min(prompt_tokens, len(values) * size))

    def _encode(self, cell: Any, *, special_tokens: bool) -> list[int]:
        if _is_chat(cell):
            cell = [message | {"content": _text_of(message.get("content"))} for message in cell]
        elif not isinstance(cell, str):
            raise BadCell("it is neither text nor a list of chat messages")
        return self._tokenizer().encode(cell, special_tokens=special_tokens)


def how_to_link(group: RowGroup) -> str:
    """The advice for a file whose `session_id` seems meant to do more than name the turns."""
    column = group.format.columns["session_id"]
    key = f"+workload.columns.session={column}"
    return f"{shlex.quote(key)} makes each turn wait for the one before"


def _has(group: RowGroup, field: str, at: int) -> bool:
    return field in group.columns and not is_missing(group.columns[field][at])


def _is_chat(cell: Any) -> bool:
    if not isinstance(cell, list) or not cell:
        return False
    return all(isinstance(message, dict) for message in cell)


def _text_of(content: Any) -> str:
    """A message's content is text, a list of parts, or null beside a call to a tool."""
    match content:
        case None:
            return ""
        case str(text) | {"text": str(text)}:
            return text
        case list(parts):
            return "\n".join(map(_text_of, parts))
    raise BadCell(f"only text can be measured, and a message has {cells.quoted(content)}")


def _token_ids(cell: Any, prompt_tokens: int) -> tuple[int, ...]:
    ids = cells.integers(cell)
    if prompt_tokens not in (FROM_CONTENT, len(ids)) or max(ids, default=0) > MAX_TOKEN_ID:
        raise BadCell(
            f"it should hold {prompt_tokens} token ids, each below 2**31, and has {len(ids)}"
        )
    return ids


def _decimal_mark(group: RowGroup) -> str | None:
    def cells_of(*fields: str) -> Iterator[Any]:
        return chain.from_iterable(group.columns.get(field, ()) for field in fields)

    counts = cells_of("prompt_tokens", "output_tokens")
    others = cells_of("arrival_s", "priority", "cancel_after_s", "think_s", *LATENCY_FIELDS)
    mark = cells.decimal_mark(counts, others)
    if mark is None and group.delimiter in (",", None):  # such files have no decimal commas
        return "."
    return mark


def _read_column(group: RowGroup, field: str, read: Callable[[Any], int]) -> NDArray[np.int64]:
    values = [_read_cell(group, field, at, read) for at in range(len(group.lines))]
    return np.array(values, np.int64)


def _read_cell(group: RowGroup, field: str, at: int, read: Callable[[Any], T]) -> T:
    """Applies `read` to one cell, which is None if the file lacks the column."""
    column = group.columns.get(field)
    try:
        return read(None if column is None else column[at])
    except (BadCell, InputError) as error:
        raise _error(group, field, at, str(error)) from None


def _error(group: RowGroup, field: str, at: int, problem: str) -> InputError:
    column = group.columns.get(field)
    if column is None:
        problem = "there is no such column"
    if field == "output_tokens" and (column is None or is_blank(column[at])):
        problem += "; workload.output_tokens gives a length to rows that have none"
    if field == "arrival_s" and "session_id" in group.columns and not _has(group, field, at):
        problem += f"; {how_to_link(group)}"
    return InputError(f"{group.place(at, field)}: {problem}")
