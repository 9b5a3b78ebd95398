"""Makes jobs of a file's rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from research.workloads.job import DEFAULT_TIER, Job, Tier
from research.workloads.settings import Trace
from research.workloads.traces import cells
from research.workloads.traces.cells import is_blank
from research.workloads.traces.fields import FieldParser, PromptEncoder
from research.workloads.traces.formats import LATENCY_FIELDS, PROMPT_FIELDS
from research.workloads.traces.latencies import Latency, LatencyParser
from research.workloads.traces.numbers import NUMBER_FIELDS, NumberParser, RowNumbers
from research.workloads.traces.rows import RowGroup
from research.workloads.traces.turns import Turn


class ParsedRow(NamedTuple):
    job: Job
    line: int
    turn: Turn | None
    latency: Latency | None


class JobParser:
    """Parses the groups of one run, in order: their `numbers`, and then the chosen `jobs`."""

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
        self.numbers = NumberParser(settings)
        self.fields = FieldParser(settings, tokenizer, tiers, self.numbers)
        self._settings = settings
        self._tiers = tiers
        self._begun: set[str] = set()  # the sessions that have a job

    def next_file(self) -> None:
        """Keeps the sessions of a folder's next file, and their hashes, apart from those so far."""
        self.numbers.next_file()
        self.fields.next_file()

    def jobs(
        self, group: RowGroup, numbers: RowNumbers, chosen: NDArray[np.intp], rows_before: int
    ) -> Iterator[ParsedRow]:
        """Yields each chosen row, but for those with no output.

        A row that has no id gets its number in the file, from 0.
        """
        read_apart = (*NUMBER_FIELDS, *LATENCY_FIELDS)
        other_fields = [field for field in group.columns if field not in read_apart]
        unused = self.unused_columns(group)
        latencies = LatencyParser(
            self._settings.latency_unit, self.numbers.mark, self.numbers.times
        )
        columns = (numbers.arrival_ns, numbers.prompt_tokens, numbers.output_tokens)
        rows = zip(chosen.tolist(), *(column[chosen].tolist() for column in columns), strict=True)
        for at, arrival_ns, prompt_tokens, output_tokens in rows:
            job = Job(str(rows_before + at), prompt_tokens, output_tokens, arrival_ns)
            for field in other_fields:
                if not is_blank(group.columns[field][at]):
                    with_field = partial(self.fields.with_field, job, field, group, at)
                    job = group.read(field, at, with_field)
            if job.prompt_tokens < 1:
                given = [field for field in PROMPT_FIELDS if field in group.columns]
                raise group.error(given[0], at, "a prompt needs at least one token")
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
                extra[name] = cells.number_or_text(cell, self.numbers.mark) if is_text else cell
        return extra

    def _turn(self, group: RowGroup, numbers: RowNumbers, at: int) -> Turn | None:
        session = numbers.sessions[at]
        if session is None:
            return None
        follows_another = session.parent or session.name in self._begun
        self._begun.add(session.name)
        think_ns = None
        if follows_another and group.has("think_s", at):
            read = partial(
                cells.duration_ns, mark=self.numbers.mark, unit_s=group.format.think_unit_s
            )
            think_ns = group.read("think_s", at, read)
        offset_ns = None
        if group.has("arrival_s", at):
            offset_ns = int(numbers.own_ns[at] - numbers.arrival_ns[at])
        return Turn(session, think_ns, offset_ns, group.format.accumulates)
