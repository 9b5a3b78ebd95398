"""The one record of a run, the same for both backends. Every metric is derived from it afterwards.

It is run-length encoded in flat arrays: no time is stored per token, so a million requests fit.
"""

from __future__ import annotations

import struct
from array import array
from enum import IntEnum
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

import numpy as np

if TYPE_CHECKING:
    from research.core.sequence import Sequence
    from research.core.step import Step
    from research.workloads.job import Job


Ending = Literal["finished", "rejected", "timed_out", "aborted", "failed"]
ENDINGS = get_args(Ending)


class Activity(IntEnum):
    PREFILL = 0
    DECODE = 1
    RECOMPUTE = 2
    PADDING = 3  # done, but its seat in a padded batch is still computed


class Absence(NamedTuple):
    order: int
    how: str  # evicted, swapped or paused, if it was preempted; or transfer
    from_ns: int
    to_ns: int
    step: int  # the first that it missed


LOGS = (
    "sequences",
    "jobs",
    "reasons",
    "requests",
    "end_ns",
    "kv_blocks",
    "plans",
    "spans",
    "absences",
)

# A request that has ended. What does not apply is -1.
REQUEST_COLUMNS = (
    "order",
    "status",
    "generated",
    "cached_tokens",
    "reused_tokens",
    "preemptions",
    "replica",
    "prefill_replica",
    "received_ns",
    "scheduled_ns",
    "cancelled_ns",
    "ended_ns",
)

# Consecutive steps in which one request did the same. `tokens` and `emitted` are per step.
SPAN_COLUMNS = ("order", "activity", "first_step", "steps", "tokens", "emitted")

# A plan and its repeats. From one repeat to the next, `longest_context` grows by one, and `context_tokens` and
# `attention_pairs` by `decode_tokens`.
PLAN_COLUMNS = (
    "steps",
    "start_ns",
    "running",
    "waiting",
    "prefill_tokens",
    "decode_tokens",
    "padding_tokens",
    "logits",
    "context_tokens",
    "longest_context",
    "attention_pairs",
    "preemptions",
    "swapped_out_blocks",
    "swapped_in_blocks",
)

_request_fields = attrgetter(*REQUEST_COLUMNS[2:])
_pack_plan = struct.Struct(
    f"{len(PLAN_COLUMNS)}q"
).pack  # several times faster than extending the array


class Record:
    def __init__(self) -> None:
        self.sequences: list[
            Sequence
        ] = []  # that arrived here, for those who want more than `requests`
        self.keeps_sequences = True
        self.requests = array("q")
        self.jobs: list[Job] = []  # one for each row of `requests`
        self.reasons: list[str] = []
        self.used_oracle = False
        self.steps = 0
        self.end_ns = array("q")  # of each step
        self.kv_blocks = array("i")  # in use during each step
        self.plans = array("q")
        self.spans = array("q")
        self.absences: list[Absence] = []
        self.replica_steps: list[int] = []  # of a merged record
        self._planned_steps = 0
        self._last_span: dict[int, int] = {}
        self._absent: dict[int, tuple[str, int, int]] = {}

    @classmethod
    def merge(cls, records: list[Record]) -> Record:
        """One record of a cluster, with one replica's steps after another's. It uses up those given."""
        whole, *others = records
        whole.replica_steps = [record.steps for record in records]
        for record in others:
            spans = np.frombuffer(record.spans, np.int64).reshape(-1, len(SPAN_COLUMNS))
            spans[:, SPAN_COLUMNS.index("first_step")] += whole.steps
            record.absences = [
                away._replace(step=away.step + whole.steps) for away in record.absences
            ]
            whole.steps += record.steps
            whole.used_oracle |= record.used_oracle
            for name in LOGS:
                getattr(whole, name).extend(getattr(record, name))
        whole.sequences.sort(key=attrgetter("order"))
        return whole

    def take_logs(self) -> dict[str, Any]:
        """Empties the logs, so that a server's memory does not grow. Extending them again restores the record."""
        logs = {name: getattr(self, name) for name in LOGS}
        for name, log in logs.items():
            setattr(self, name, log[:0])
        self._last_span.clear()
        return logs

    def repeats(self, end_ns: list[int], kv_blocks: list[int]) -> None:
        """Logs the earlier steps of a plan that `step` will close."""
        self.steps += len(end_ns)
        self.end_ns.fromlist(end_ns)
        self.kv_blocks.fromlist(kv_blocks)

    def step(
        self, step: Step, end_ns: int, kv_blocks: int, running: int, waiting: int, in_lockstep: int
    ) -> None:
        self.steps += 1
        self.end_ns.append(end_ns)
        self.kv_blocks.append(kv_blocks)

        chunks, decodes, context, longest, logits = step.shape
        context = pairs = context + decodes
        for width, start in chunks:
            context += start + width
            if start > longest:
                longest = start
            pairs += width * start + width * (width + 1) // 2
        prefill, decode, padding, out, back = 0, in_lockstep, 0, 0, 0
        for sequence, grant in step.grants.items():
            padding += grant.padding
            if sequence.decoding:
                decode += grant.tokens + grant.drafts
            else:
                prefill += grant.tokens
        for to_host, blocks, _ in step.copies:
            out, back = (out + len(blocks), back) if to_host else (out, back + len(blocks))
        steps, self._planned_steps = self.steps - self._planned_steps, self.steps
        work = prefill, decode, padding, logits, context, longest, pairs
        self.plans.frombytes(
            _pack_plan(
                steps, step.start_ns, running, waiting, *work, len(step.preempted), out, back
            )
        )

    def ran(
        self,
        sequence: Sequence,
        activity: int,
        first_step: int,
        steps: int,
        tokens: int,
        emitted: int,
    ) -> None:
        spans, at = self.spans, self._last_span.get(sequence.order)
        if (
            at is not None
            and spans[at + 4] == tokens
            and spans[at + 5] == emitted
            and spans[at + 1] == activity
            and spans[at + 2] + spans[at + 3] == first_step
        ):
            spans[at + 3] += steps
        else:
            self._last_span[sequence.order] = len(spans)
            spans.fromlist([sequence.order, activity, first_step, steps, tokens, emitted])

    def left(self, sequence: Sequence, how: str, now: int) -> None:
        self.returned(sequence, now)  # a paused request may go on to lose its KV
        self._absent[sequence.order] = how, now, self.steps

    def returned(self, sequence: Sequence, now: int) -> None:
        if sequence.order in self._absent:
            how, since, step = self._absent.pop(sequence.order)
            self.absences.append(Absence(sequence.order, how, since, max(now, since), step))

    def handed_off(self, sequence: Sequence) -> None:
        self._last_span.pop(sequence.order, None)

    def ended(self, sequence: Sequence, now: int) -> None:
        self.returned(sequence, now)
        self._last_span.pop(sequence.order, None)
        self.jobs.append(sequence.job)
        self.reasons.append(sequence.reason)
        row = sequence.order, ENDINGS.index(sequence.status), *_request_fields(sequence)
        self.requests.fromlist([-1 if value is None else value for value in row])
