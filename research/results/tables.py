"""Turns a record into the tables of a run: requests, steps and the timeline.

The record is run-length encoded. A *plan* is consecutive steps with the same batch, and a *span*
is consecutive steps in which one request did the same. Times count from the first arrival.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import count, pairwise
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from research.clock import NS_PER_S
from research.core import (
    ENDINGS,
    PLAN_COLUMNS,
    REQUEST_COLUMNS,
    SPAN_COLUMNS,
    Activity,
    Record,
)
from research.results.custom import column_names, custom_columns, custom_table
from research.results.history import STEPS_PER_PIECE, History, Table, last_step
from research.workloads.client import Workload
from research.workloads.job import Job

LATENCY_PARTS = ("queue_s", "prefill_s", "decode_s", "stall_s", "preempted_s", "transfer_s")
LIMITED_LATENCIES = ("ttft_s", "tpot_s", "e2e_s")
PLANS_PER_PIECE = 1 << 14
SPANS_PER_PIECE = 1 << 16
REQUESTS_PER_PIECE = 1 << 15

_PLAN_ONLY = ("steps", "start_ns", "planned_ns", "chunk_start")
_STEP_COLUMNS = [name for name in PLAN_COLUMNS if name not in _PLAN_ONLY]


class Results(History):
    """The tables of a run in which every request has ended."""

    def __init__(self, record: Record, workload: Workload) -> None:
        self.record = record
        self.plans = _columns(record.plans, PLAN_COLUMNS)
        self.spans = _columns(record.spans, SPAN_COLUMNS)
        self.end_ns = np.frombuffer(record.end_ns, np.int64)
        self.origin_ns = min(job.arrival_ns for job in record.jobs)
        self.replica_ends = np.cumsum(record.replica_steps or [record.steps])
        self._first_step = np.cumsum(self.plans["steps"]) - self.plans["steps"]  # of each plan

        # The record lists requests as they ended, and its spans name them by order of arrival.
        # The tables have them in input order.
        self._ended = _columns(record.requests, REQUEST_COLUMNS)
        row_of_id = {job.id: row for row, job in enumerate(workload.jobs)}
        rows = np.array([row_of_id[job.id] for job in record.jobs])
        self._input_order = np.argsort(rows)
        self._row_of_order = rows[np.argsort(self._ended["order"])]

    @cached_property
    def jobs(self) -> list[Job]:
        """The job of each row of `requests`, as it was sent."""
        return [self.record.jobs[index] for index in self._input_order.tolist()]

    @cached_property
    def requests(self) -> Table:
        own = custom_columns(self.custom, self.custom_column_names, len(self.jobs))
        return self._built_in_columns | own

    @cached_property
    def custom(self) -> Table:
        return custom_table(self.record, self._row_of_order, self.origin_ns)

    @cached_property
    def custom_column_names(self) -> dict[str, str | None]:
        """The column of `requests` that each of the policy's own metrics has."""
        return column_names(self.custom, taken=self._built_in_columns)

    @cached_property
    def _built_in_columns(self) -> Table:
        jobs = self.jobs

        def optional(name: str, origin: int = self.origin_ns) -> NDArray[np.float64]:
            values = self._request_column(name)
            return np.where(values < 0, np.nan, values - origin)

        status = _text(ENDINGS)[self._request_column("status")]
        output_tokens = self._request_column("generated")
        arrival_ns = np.array([job.arrival_ns - self.origin_ns for job in jobs], dtype=float)
        scheduled_ns = optional("scheduled_ns")
        first_token_ns = self._first_token_ns()
        ended_ns = optional("ended_ns")
        finished_ns = np.where(status == "finished", ended_ns, np.nan)

        ttft_s = (first_token_ns - arrival_ns) / NS_PER_S
        gaps = np.where(output_tokens > 1, output_tokens - 1, np.nan)
        tpot_s = (finished_ns - first_token_ns) / gaps / NS_PER_S
        e2e_s = (finished_ns - arrival_ns) / NS_PER_S
        late = over_limits({"ttft_s": ttft_s, "tpot_s": tpot_s, "e2e_s": e2e_s}, jobs)
        queue_ns = np.fmin(scheduled_ns, ended_ns) - arrival_ns
        table = {
            "id": _text([job.id for job in jobs]),
            "status": status,
            "reason": _text(self.record.reasons)[self._input_order],
            "arrival_s": arrival_ns / NS_PER_S,
            "scheduled_s": scheduled_ns / NS_PER_S,
            "first_token_s": first_token_ns / NS_PER_S,
            "finished_s": finished_ns / NS_PER_S,
            "prompt_tokens": np.array([job.prompt_tokens for job in jobs]),
            "output_tokens": output_tokens,
            "cached_tokens": self._cached_tokens(),
            "preemptions": self._request_column("preemptions"),
            "ttft_s": ttft_s,
            "tpot_s": tpot_s,
            "e2e_s": e2e_s,
            "met_slo": (status == "finished") & ~np.any(list(late.values()), axis=0),
            **self._latency_parts(queue_ns, ended_ns - arrival_ns),
            "priority": np.array([job.priority for job in jobs], dtype=float),
            "tenant": _text([job.tenant for job in jobs]),
            "tier": _text([job.tier.name for job in jobs]),
            "replica": self._request_column("replica"),
            "prefill_replica": optional("prefill_replica", origin=0),
            "reused_tokens": self._request_column("reused_tokens"),
            "received_s": optional("received_ns") / NS_PER_S,
            "cancelled_s": optional("cancelled_ns") / NS_PER_S,
            "ended_s": ended_ns / NS_PER_S,
        }
        return with_frontend(table) | {
            "host_cached_tokens": self._request_column("host_cached_tokens"),
            "session": _text([job.session for job in jobs]),
            "turn": np.array([job.turn for job in jobs]),
        }

    def plan_pieces(self) -> Iterator[Table]:
        for at in range(0, len(self._first_step), PLANS_PER_PIECE):
            yield self._plans(slice(at, at + PLANS_PER_PIECE))

    def emissions(self) -> Table:
        request = self._row_of_order[self.spans["order"]]
        rows = np.flatnonzero(self.spans["emitted"] > 0)
        rows = rows[np.argsort(request[rows], kind="stable")]
        columns = {name: self.spans[name][rows] for name in ("first_step", "steps", "emitted")}
        return columns | {"request": request[rows]}

    def absences(self) -> Table:
        """As rows of the timeline."""
        absences = self.record.absences

        def column(field: str) -> NDArray[np.int64]:
            return np.fromiter(map(attrgetter(field), absences), np.int64, len(absences))

        return {
            "request": self._row_of_order[column("order")],
            "activity": _text([absence.how for absence in absences]),
            "start_s": self._seconds(column("from_ns")),
            "end_s": self._seconds(column("to_ns")),
            "first_step": column("step"),
            **dict.fromkeys(("steps", "tokens", "emitted"), np.zeros(len(absences), np.int64)),
        }

    def conversations(self) -> NDArray[np.int64]:
        """Each request's conversation, numbered from 0. A request by itself is one too."""
        numbers: dict[str | None, int] = {}
        new_numbers = count()
        for job in self.jobs:  # a turn comes after the one that it follows
            numbers[job.id] = numbers[job.follows] if job.follows in numbers else next(new_numbers)
        return np.array(list(numbers.values()))

    def steps(self) -> Iterator[Table]:
        """One row per step, replica by replica, in pieces: a long run has too many to hold."""
        starts = np.unique(self._plan_of(np.arange(0, self.record.steps, STEPS_PER_PIECE)))
        # A run without steps still has one piece, which gives its file the columns.
        for start, stop in pairwise([0, *starts[1:], None]):
            yield self._step_rows(self._plans(slice(start, stop)))

    def timeline(self) -> Iterator[Table]:
        """What each request did and when, in pieces, sorted by `request` and then by time.

        `request` is its row in `requests`.
        """
        absences = self.absences()
        pieces = math.ceil(len(self._row_of_order) / REQUESTS_PER_PIECE)
        # Small numbers take less room, and are quicker to look through.
        piece_of_order = (self._row_of_order // REQUESTS_PER_PIECE).astype(np.uint16)
        piece_of_span = piece_of_order[self.spans["order"]]
        piece_of_absence = absences["request"] // REQUESTS_PER_PIECE
        for piece in range(pieces):
            ran = self._span_rows(_take(self.spans, np.flatnonzero(piece_of_span == piece)))
            away = _take(absences, np.flatnonzero(piece_of_absence == piece))
            table = {name: np.concatenate([ran.pop(name), away[name]]) for name in away}
            yield _take(table, np.lexsort((table["start_s"], table["request"])))

    def plan_durations_ns(self) -> NDArray[np.int64]:
        """The time from the start of each plan's first step to the end of its last."""
        last = self._first_step + self.plans["steps"] - 1
        return np.asarray(self.end_ns[last] - self.plans["start_ns"])

    def steps_past_context(self, tokens: float) -> NDArray[Any]:
        """For each plan, how many of its steps have a context longer than this."""
        plans = self.plans
        decodes_within = tokens - plans["longest_context"] + 1
        chunk = plans["prefill_tokens"]
        chunks_within = (tokens - plans["chunk_start"]) // np.maximum(chunk, 1) + 1
        within = np.minimum(decodes_within, chunks_within)
        return np.asarray(plans["steps"] - np.clip(within, 0, plans["steps"]))

    def _plans(self, rows: slice) -> Table:
        plans = _take(self.plans, rows)
        return plans | {
            "first_step": self._first_step[rows],
            "replica": self.replica_of(self._first_step[rows]),
            "start_s": self._seconds(plans["start_ns"]),
        }

    def _step_rows(self, plans: Table) -> Table:
        """Consecutive plans as rows of the steps."""

        def for_each_step(values: NDArray[Any]) -> NDArray[Any]:
            return np.repeat(values, plans["steps"])

        first_step = for_each_step(plans["first_step"])
        step = first_step[:1] + np.arange(len(first_step))
        repeat = step - first_step
        opens_plan = np.flatnonzero(repeat == 0)

        table = {name: for_each_step(plans[name]) for name in _STEP_COLUMNS}
        table |= contexts_after(table, repeat)
        chunk_start = for_each_step(plans["chunk_start"]) + repeat * table["prefill_tokens"]
        table["longest_context"] = np.maximum(table["longest_context"] + repeat, chunk_start)
        end_s = self._seconds(self.end_ns[step])
        start_s = np.roll(end_s, 1)
        start_s[opens_plan] = plans["start_s"]
        # The repeats of a plan that was made ahead were each made as the step before started.
        is_ahead = for_each_step(plans["planned_ns"] < plans["start_ns"])
        planned_s = np.where(is_ahead, np.roll(start_s, 1), start_s)
        planned_s[opens_plan] = self._seconds(plans["planned_ns"])
        return {
            "step": step,
            "start_s": start_s,
            "end_s": end_s,
            **table,
            "kv_blocks": np.frombuffer(self.record.kv_blocks, np.int32)[step],
            "replica": for_each_step(plans["replica"]),
            "planned_s": planned_s,
        }

    def _request_column(self, name: str) -> NDArray[Any]:
        return self._ended[name][self._input_order]

    def _span_rows(self, spans: Table) -> Table:
        """Spans as rows of the timeline."""
        activities = _text([activity.name.lower() for activity in Activity])
        return {
            "request": self._row_of_order[spans["order"]],
            "activity": activities[spans["activity"]],
            "start_s": self._seconds(self._start_ns(spans["first_step"])),
            "end_s": self._seconds(self.end_ns[last_step(spans)]),
            **{name: spans[name] for name in ("first_step", "steps", "tokens", "emitted")},
        }

    def _cached_tokens(self) -> NDArray[Any]:
        return self._request_column("cached_tokens")

    def _first_token_ns(self) -> NDArray[np.float64]:
        emits = self.spans["emitted"] > 0
        emitted_ns = self.end_ns[self.spans["first_step"][emits]] - float(self.origin_ns)
        first_ns = np.full(len(self._row_of_order), np.nan)
        np.fmin.at(first_ns, self._row_of_order[self.spans["order"][emits]], emitted_ns)
        return first_ns

    def _latency_parts(self, queue_ns: NDArray[Any], total_ns: NDArray[Any]) -> Table:
        """Splits each request's time into the `LATENCY_PARTS`, which add up to `total_ns`."""
        durations_ns = self.plan_durations_ns()
        busy_ns = self._time_by_activity(durations_ns)
        prefill_ns = busy_ns[Activity.PREFILL]
        decode_ns = busy_ns[Activity.DECODE]
        preempted_ns = busy_ns[Activity.RECOMPUTE]
        transfer_ns = np.zeros(len(total_ns))
        for absence in self.record.absences:
            part_ns = transfer_ns if absence.how == "transfer" else preempted_ns
            part_ns[self._row_of_order[absence.order]] += absence.to_ns - absence.from_ns
        stall_ns = total_ns - queue_ns - prefill_ns - decode_ns - preempted_ns - transfer_ns
        durations_ns[self.plans["prefill_tokens"] == 0] = 0
        beside_prefill_ns = self._time_by_activity(durations_ns)[Activity.DECODE]
        return {
            "queue_s": queue_ns / NS_PER_S,
            "prefill_s": prefill_ns / NS_PER_S,
            "decode_s": decode_ns / NS_PER_S,
            "stall_s": stall_ns / NS_PER_S,
            "preempted_s": preempted_ns / NS_PER_S,
            "transfer_s": transfer_ns / NS_PER_S,
            # This is a share of `decode_s`, and not one of the parts.
            "decode_beside_prefill_s": beside_prefill_ns / NS_PER_S,
        }

    def _time_by_activity(self, plan_ns: NDArray[np.int64]) -> NDArray[np.float64]:
        """For each activity and request, the sum of these times over its spans' plans."""
        elapsed_ns = np.concatenate([[0], np.cumsum(plan_ns)])
        time_ns = np.zeros((len(Activity), len(self._row_of_order)))
        for start in range(0, len(self.spans["order"]), SPANS_PER_PIECE):
            spans = _take(self.spans, slice(start, start + SPANS_PER_PIECE))
            # A span covers whole plans.
            start_ns = elapsed_ns[self._plan_of(spans["first_step"])]
            end_ns = elapsed_ns[self._plan_of(last_step(spans)) + 1]
            cells = (spans["activity"], self._row_of_order[spans["order"]])
            np.add.at(time_ns, cells, (end_ns - start_ns).astype(float))
        return time_ns

    def _plan_of(self, steps: NDArray[Any]) -> NDArray[Any]:
        return np.searchsorted(self._first_step, steps, "right") - 1

    def _start_ns(self, steps: NDArray[Any]) -> NDArray[Any]:
        """A plan's first step has a start of its own. A repeat starts as the step before ends."""
        plan = self._plan_of(steps)
        opens_plan = self._first_step[plan] == steps
        plan_start_ns = self.plans["start_ns"][plan]
        return np.asarray(np.where(opens_plan, plan_start_ns, self.end_ns[steps - 1]))


def with_frontend(requests: Table) -> Table:
    """Adds `frontend_s`: the part of `queue_s` before the scheduler had the request.

    Like `queue_s`, it stops at a request's end, and is NaN for the client of a remote server.
    """
    until_received_s = np.round(requests["received_s"] - requests["arrival_s"], 9)  # whole ns
    return requests | {"frontend_s": np.minimum(until_received_s, requests["queue_s"])}


def over_limits(requests: Table, jobs: list[Job]) -> Table:
    """For each of `LIMITED_LATENCIES`, which requests exceeded their tier's limit on it.

    A request that has no such latency, as a single token has no TPOT, does not exceed it.
    """
    exceeded = {}
    for name in LIMITED_LATENCIES:
        limits_s = np.array([getattr(job.tier, name) or np.inf for job in jobs])
        exceeded[name] = requests[name] > limits_s
    return exceeded


def contexts_after(plans: Table, repeats: NDArray[Any]) -> Table:
    """The columns of plans that grow evenly, as they are that many repeats later."""
    decodes = plans["decode_tokens"]
    chunk = plans["prefill_tokens"]
    return {
        "context_tokens": plans["context_tokens"] + repeats * (decodes + chunk),
        "attention_pairs": plans["attention_pairs"] + repeats * (decodes + chunk * chunk),
    }


def _columns(flat: Any, names: tuple[str, ...]) -> Table:
    """Views, without a copy, of a log that holds one row after another."""
    rows = np.frombuffer(flat, np.int64).reshape(-1, len(names))
    return dict(zip(names, rows.T, strict=True))


def _take(table: Table, rows: Any) -> Table:
    return {name: values[rows] for name, values in table.items()}


def _text(values: Any) -> NDArray[np.object_]:
    return np.array(values, dtype=object)
