"""Moves a long-lived engine's record to a file, so that it neither fills memory nor dies with it.

The file has one line of JSON for each `_Entry`. Any number of its first lines describe a run.
"""

import asyncio
import os
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import asdict
from functools import cache
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import msgspec

from research.core import REQUEST_COLUMNS, Absence, Record, Sequence
from research.workloads.job import Job, Tier

if TYPE_CHECKING:  # reading a journal needs no torch
    from engines.runtime.service import Service

# The most that a replica's record holds between entries.
MAX_REQUESTS = 256
MAX_STEPS = 16_384
MAX_CUSTOM_VALUES = 16_384
SAVE_EVERY_S = 1.0
KILLED = "the server was killed"

_ARRAYS = ("requests", "end_ns", "kv_blocks", "plans", "spans")  # of a record
_CUSTOM = ("custom_names", "custom_values", "custom_ns", "custom_orders")  # likewise
_ORDER = REQUEST_COLUMNS.index("order")
_ENDED_NS = REQUEST_COLUMNS.index("ended_ns")
_shared_tier = cache(Tier)  # one object for all of its jobs


class _Arrival(msgspec.Struct, array_like=True):
    """What is kept of a job. Its stop strings are not."""

    order: int
    id: str
    prompt_tokens: int
    output_tokens: int
    arrival_ns: int
    priority: float
    tenant: str
    tier: dict[str, str | int | float | None]
    token_ids: tuple[int, ...] | None
    max_tokens: int | None = None

    def job(self) -> Job:
        fields = msgspec.structs.asdict(self)
        del fields["order"]
        fields["tier"] = _shared_tier(**self.tier)
        return Job(**fields)


class _Logs(msgspec.Struct):
    """What one replica has logged since the entry before."""

    arrays: dict[str, list[int]]
    reasons: list[str]
    absences: list[Absence]
    used_oracle: bool
    custom_names: list[str] = []
    custom_values: list[float] = []
    custom_ns: list[int] = []
    custom_orders: list[int] = []


class _Entry(msgspec.Struct):
    number: int
    now_ns: int
    arrivals: list[_Arrival]
    replicas: list[_Logs]
    in_flight: list[int]  # rows of `Record.requests`, for use if no later entry ends them
    is_last: bool


class Journal:
    """Writes a service's record to `file`. Outputs are never kept."""

    def __init__(self, service: "Service", file: IO[bytes], *, keep_prompts: bool = False) -> None:
        self._service = service
        self._file = file
        self._keep_prompts = keep_prompts
        self._records = [scheduler.record for scheduler in service.cluster.schedulers]
        self._entries = 0

    def tidy(self) -> None:
        """Empties the records, if any of them has grown large."""
        for record in self._records:
            is_large = len(record.jobs) >= MAX_REQUESTS or len(record.end_ns) >= MAX_STEPS
            if is_large or len(record.custom_ns) >= MAX_CUSTOM_VALUES:
                self._flush()
                return

    async def keep_saving(self) -> None:
        """Puts whatever is new on the disk itself, every `SAVE_EVERY_S`, until it is cancelled."""
        saved = 0
        try:
            while True:
                await asyncio.sleep(SAVE_EVERY_S)
                if any(map(_has_news, self._records)):
                    self._flush()
                if saved < self._entries:
                    saved = self._entries
                    await asyncio.to_thread(os.fsync, self._file.fileno())
        except OSError as error:
            self._service.abandon(error)

    def close(self) -> None:
        """Writes the rest, and that it is all. Call it once, when every request has ended."""
        self._flush(is_last=True)

    def _flush(self, *, is_last: bool = False) -> None:
        for scheduler in self._service.cluster.schedulers:
            scheduler.update_books()
        taken = [record.take_logs() for record in self._records]
        arrived = [sequence for logs in taken for sequence in logs["sequences"]]
        now_ns = self._service.now()
        entry = _Entry(
            number=self._entries,
            now_ns=now_ns,
            arrivals=[self._arrival(sequence) for sequence in arrived],
            replicas=list(map(_as_logs, self._records, taken)),
            in_flight=self._rows_in_flight(set(arrived), now_ns),
            is_last=is_last,
        )
        self._entries += 1
        self._file.write(msgspec.json.encode(entry) + b"\n")
        self._file.flush()

    def _arrival(self, sequence: Sequence) -> _Arrival:
        job = sequence.job
        return _Arrival(
            order=sequence.order,
            id=job.id,
            prompt_tokens=job.prompt_tokens,
            output_tokens=job.output_tokens,
            arrival_ns=job.arrival_ns,
            priority=job.priority,
            tenant=job.tenant,
            tier=asdict(job.tier),
            token_ids=job.token_ids if self._keep_prompts else None,
            max_tokens=job.max_tokens,
        )

    def _rows_in_flight(self, arrived: set[Sequence], now_ns: int) -> list[int]:
        """The rows that the requests would have if they failed now."""
        record = Record()
        for sequence in self._service.outputs:
            is_unchanged = sequence.scheduled_ns is None and sequence not in arrived
            if sequence.ended_ns is None and not is_unchanged:
                failed = copy(sequence)
                failed.status = "failed"
                record.log_ending(failed, now_ns)
        return record.requests.tolist()


def _has_news(record: Record) -> bool:
    return bool(record.sequences or record.jobs or record.end_ns or record.custom_ns)


def _as_logs(record: Record, taken: dict[str, Any]) -> _Logs:
    arrays = {name: taken[name].tolist() for name in _ARRAYS}
    custom = {name: list(taken[name]) for name in _CUSTOM}
    return _Logs(arrays, taken["reasons"], taken["absences"], record.used_oracle, **custom)


class Reading(NamedTuple):
    record: Record
    is_whole: bool  # the journal was closed, and nothing of it is lost


def read_journal(lines: Iterable[bytes]) -> Reading:
    """Reads as far as the lines are sound. Requests that had not ended by then have failed."""
    records: list[Record] = []
    jobs: dict[int, Job] = {}  # by order, until they end
    rows_in_flight: dict[int, list[int]] = {}  # likewise
    entry = None
    for entry in _sound_entries(lines):
        records = records or [Record() for _ in entry.replicas]
        jobs.update((arrival.order, arrival.job()) for arrival in entry.arrivals)
        rows_in_flight.update((row[_ORDER], row) for row in _rows(entry.in_flight))
        for record, logs in zip(records, entry.replicas, strict=True):
            _extend(record, logs)
            for row in _rows(logs.arrays["requests"]):
                record.jobs.append(jobs.pop(row[_ORDER]))
                rows_in_flight.pop(row[_ORDER], None)
    if entry is None:
        return Reading(Record(), is_whole=False)

    whole = Record.merge(records)
    for order, row in rows_in_flight.items():
        row[_ENDED_NS] = entry.now_ns
        whole.requests.extend(row)
        whole.jobs.append(jobs[order])
        whole.reasons.append(KILLED)
    return Reading(whole, entry.is_last)


def _sound_entries(lines: Iterable[bytes]) -> Iterator[_Entry]:
    """Stops at a line that was torn or lost, as by a power cut or a full disk."""
    for number, line in enumerate(lines):
        try:
            entry = msgspec.json.decode(line, type=_Entry)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return
        if entry.number != number:
            return
        yield entry


def _extend(record: Record, logs: _Logs) -> None:
    for name in _ARRAYS:
        getattr(record, name).extend(logs.arrays[name])
    for name in _CUSTOM:
        getattr(record, name).extend(getattr(logs, name))
    record.reasons += logs.reasons
    record.absences += logs.absences
    record.used_oracle = logs.used_oracle
    record.steps = len(record.end_ns)


def _rows(requests: list[int]) -> list[list[int]]:
    width = len(REQUEST_COLUMNS)
    return [requests[start : start + width] for start in range(0, len(requests), width)]
