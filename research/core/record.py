"""The one record of a run, the same for both backends. Every metric is derived from it afterwards.

It is run-length encoded in flat arrays: no time is stored for a token, so a million requests fit.
"""

from __future__ import annotations

import struct
import sys
from array import array
from collections import defaultdict
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from research.core.sequence import ENDINGS, Sequence
from research.core.step import Step
from research.workloads.job import Job

# A request that has ended.
REQUEST_COLUMNS = (
    "order",
    "status",
    "generated",
    "cached_tokens",
    "host_cached_tokens",
    "reused_tokens",
    "preemptions",
    "replica",
    "prefill_replica",
    "received_ns",
    "scheduled_ns",
    "cancelled_ns",
    "ended_ns",
)
NOT_APPLICABLE = -1

# Consecutive steps in which one request did the same. `tokens` and `emitted` are for each step.
SPAN_COLUMNS = ("order", "activity", "first_step", "steps", "tokens", "emitted")

# A plan and its repeats, as the first of them was. With each repeat, every decode moves on by one
# token, and the one chunk that there may be moves on from `chunk_start` by `prefill_tokens`.
PLAN_COLUMNS = (
    "steps",
    "start_ns",
    "planned_ns",
    "running",
    "waiting",
    "prefill_tokens",
    "decode_tokens",
    "padding_tokens",
    "logits",
    "context_tokens",
    "longest_context",
    "attention_pairs",
    "chunk_start",
    "preemptions",
    "swapped_out_blocks",
    "swapped_in_blocks",
)

# The attributes of a record that only ever grow.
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
    "custom_names",
    "custom_values",
    "custom_ns",
    "custom_orders",
)

_ACTIVITY = SPAN_COLUMNS.index("activity")
_FIRST_STEP = SPAN_COLUMNS.index("first_step")
_STEPS = SPAN_COLUMNS.index("steps")
_TOKENS = SPAN_COLUMNS.index("tokens")
_EMITTED = SPAN_COLUMNS.index("emitted")

# Packing a row is several times faster than extending an array with it.
_pack_plan = struct.Struct(f"{len(PLAN_COLUMNS)}q").pack
_pack_span = struct.Struct(f"{len(SPAN_COLUMNS)}q").pack
_pack_request = struct.Struct(f"{len(REQUEST_COLUMNS)}q").pack


class Absence(NamedTuple):
    """A time in which a request that had started was out of the batch."""

    order: int
    how: str  # evicted, swapped or paused, if it was preempted; or transfer
    from_ns: int
    to_ns: int
    step: int  # the first that it missed


class Record:
    """One replica's logs, or after `merge` a cluster's. `research/results/` reads them."""

    def __init__(self) -> None:
        self.sequences: list[Sequence] = []  # that arrived here, with their outputs
        self.keeps_sequences = True
        self.requests = array("q")
        self.jobs: list[Job] = []  # one for each row of `requests`
        self.reasons: list[str] = []  # likewise
        self.used_oracle = False
        self.hook_ns: dict[str, int] = defaultdict(int)  # real time in each of the policy's hooks
        self.steps = 0  # committed so far
        # An unsigned array takes in a list several times as fast.
        self.end_ns = array("Q")  # of each step
        self.kv_blocks = array("I")  # in use once each step was planned
        self.plans = array("q")
        self.spans = array("q")
        self.absences: list[Absence] = []
        # Each of these has an item for every call of `Policy.log`.
        self.custom_names: list[str] = []
        self.custom_values = array("d")
        self.custom_ns = array("q")
        self.custom_orders = array("q")  # of the request that it is about, or NOT_APPLICABLE
        self.replica_steps: list[int] = []  # of a merged record
        self._steps_in_plans = 0
        # By each request's order: where its latest span starts, and the absence that it is in.
        self._last_span: dict[int, int] = {}
        self._absent: dict[int, Absence] = {}

    @classmethod
    def merge(cls, records: list[Record]) -> Record:
        """One record of a cluster, one replica's steps after another's. It uses up those given."""
        whole, *others = records
        whole.replica_steps = [record.steps for record in records]
        for record in others:
            record._shift_steps(whole.steps)
            whole.steps += record.steps
            whole.used_oracle |= record.used_oracle
            for hook, spent_ns in record.hook_ns.items():
                whole.hook_ns[hook] += spent_ns
            for name in LOGS:
                getattr(whole, name).extend(getattr(record, name))
        whole.sequences.sort(key=attrgetter("order"))
        return whole

    def take_logs(self) -> dict[str, Any]:
        """Empties the logs and returns them. Extending them again restores the record."""
        logs = {name: getattr(self, name) for name in LOGS}
        for name, log in logs.items():
            setattr(self, name, log[:0])
        self._last_span.clear()
        return logs

    # Steps

    def log_repeats(self, end_ns: list[int], kv_blocks: list[int]) -> None:
        """Logs the earlier steps of a plan whose last one `log_step` will log."""
        self.steps += len(end_ns)
        self.end_ns.fromlist(end_ns)
        self.kv_blocks.fromlist(kv_blocks)

    def log_step(self, step: Step, end_ns: int) -> None:
        """Logs a step that has ended, as one plan with any repeats before it."""
        self.steps += 1
        self.end_ns.append(end_ns)
        self.kv_blocks.append(step.kv_blocks)

        chunks, decodes, decode_context, longest_context, logits = step.shape
        context_tokens = decode_context + decodes
        attention_pairs = context_tokens
        chunk_start = 0
        for width, start in chunks:
            chunk_start = start  # it matters only in a plan that repeats, which has just one
            context_tokens += start + width
            attention_pairs += width * start + width * (width + 1) // 2
            if start > longest_context:
                longest_context = start

        swapped_out = 0
        swapped_in = 0
        for copy in step.copies:
            if copy.to_host:
                swapped_out += copy.size_blocks
            else:
                swapped_in += copy.size_blocks

        row = _pack_plan(
            self.steps - self._steps_in_plans,
            step.start_ns,
            step.planned_ns,
            step.running,
            step.waiting,
            step.prefill_tokens,
            step.decode_tokens,
            step.padding_tokens,
            logits,
            context_tokens,
            longest_context,
            attention_pairs,
            chunk_start,
            len(step.preempted),
            swapped_out,
            swapped_in,
        )
        self.plans.frombytes(row)
        self._steps_in_plans = self.steps

    # Requests

    def log_arrival(self, sequence: Sequence) -> None:
        if self.keeps_sequences:
            self.sequences.append(sequence)

    def log_span(
        self,
        sequence: Sequence,
        activity: int,
        first_step: int,
        steps: int,
        tokens: int,
        emitted: int,
    ) -> None:
        """Logs a span. One that carries straight on from the request's last is merged into it."""
        spans = self.spans
        last = self._last_span.get(sequence.order)
        if (
            last is not None
            and spans[last + _TOKENS] == tokens
            and spans[last + _EMITTED] == emitted
            and spans[last + _ACTIVITY] == activity
            and spans[last + _FIRST_STEP] + spans[last + _STEPS] == first_step
        ):
            spans[last + _STEPS] += steps
            return
        self._last_span[sequence.order] = len(spans)
        spans.frombytes(_pack_span(sequence.order, activity, first_step, steps, tokens, emitted))

    def log_absence(self, sequence: Sequence, how: str, now: int) -> None:
        """Starts an absence. It ends any other, since a paused request may go on to be evicted."""
        self.log_return(sequence, now)
        self._absent[sequence.order] = Absence(sequence.order, how, now, now, self.steps)

    def log_return(self, sequence: Sequence, now: int) -> None:
        """Ends the request's absence, if it is in one."""
        absence = self._absent.pop(sequence.order, None)
        if absence is not None:
            self.absences.append(absence._replace(to_ns=max(now, absence.from_ns)))

    def log_hand_off(self, sequence: Sequence) -> None:
        """Forgets a request whose end another replica will log."""
        self._last_span.pop(sequence.order, None)

    def log_ending(self, sequence: Sequence, now: int) -> None:
        """Logs the row of a request that has had its final event."""
        self.log_return(sequence, now)
        self._last_span.pop(sequence.order, None)
        self.jobs.append(sequence.job)
        self.reasons.append(sequence.reason)
        row = _pack_request(
            sequence.order,
            ENDINGS.index(sequence.status),
            sequence.emitted,
            sequence.cached_tokens,
            sequence.host_cached_tokens,
            sequence.reused_tokens,
            sequence.preemptions,
            sequence.replica,
            _optional(sequence.prefill_replica),
            sequence.received_ns,
            _optional(sequence.scheduled_ns),
            _optional(sequence.cancelled_ns),
            _optional(sequence.ended_ns),
        )
        self.requests.frombytes(row)

    def log_custom(self, name: str, value: float, sequence: Sequence | None, now: int) -> None:
        self.custom_names.append(sys.intern(str(name)))  # one object for all of its values
        self.custom_values.append(value)
        self.custom_ns.append(now)
        self.custom_orders.append(NOT_APPLICABLE if sequence is None else sequence.order)

    def _shift_steps(self, offset: int) -> None:
        """Renumbers the steps, as though `offset` others had come before them."""
        spans = np.frombuffer(self.spans, np.int64).reshape(-1, len(SPAN_COLUMNS))
        spans[:, _FIRST_STEP] += offset
        self.absences = [absence._replace(step=absence.step + offset) for absence in self.absences]


def _optional(value: int | None) -> int:
    return NOT_APPLICABLE if value is None else value
