"""Turns a record into the tables of a run: requests, steps and the timeline. Times count from the first arrival."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from research.clock import NS_PER_S
from research.results.record import (
    ENDINGS,
    PLAN_COLUMNS,
    REQUEST_COLUMNS,
    SPAN_COLUMNS,
    Activity,
    Record,
)
from research.workloads.client import Workload

Table = dict[str, NDArray[Any]]

LATENCY_PARTS = ("queue_s", "prefill_s", "decode_s", "stall_s", "preempted_s", "transfer_s")
PLANS_PER_CHUNK = 1 << 14
REQUESTS_PER_CHUNK = 1 << 15


class Results:
    def __init__(self, record: Record, workload: Workload) -> None:
        self.record = record
        self.plans = _columns(record.plans, PLAN_COLUMNS)
        self.spans = _columns(record.spans, SPAN_COLUMNS)
        self.end_ns = np.frombuffer(record.end_ns, np.int64)
        self.origin_ns = min(job.arrival_ns for job in record.jobs)
        self._first_step = np.cumsum(self.plans["steps"]) - self.plans["steps"]  # of each plan
        self.replica_ends = np.cumsum(
            record.replica_steps or [record.steps]
        )  # where each replica's steps end
        self._ended = _columns(record.requests, REQUEST_COLUMNS)
        position = {job.id: index for index, job in enumerate(workload.jobs)}
        rows = np.array([position[job.id] for job in record.jobs])
        self._input_order = np.argsort(rows)  # of the record's requests
        self._row = rows[np.argsort(self._ended["order"])]  # by order of arrival

    @cached_property
    def requests(self) -> Table:
        """One row per request, in input order. A time that does not apply is NaN."""
        picks = self._input_order
        jobs = [self.record.jobs[pick] for pick in picks.tolist()]

        def column(name: str) -> NDArray[Any]:
            return self._ended[name][picks]

        def optional(name: str, origin: int = self.origin_ns) -> NDArray[np.float64]:
            return np.where(column(name) < 0, np.nan, column(name) - origin)

        def text(values: Any) -> NDArray[np.object_]:
            return np.array(values, dtype=object)

        arrival = np.array([job.arrival_ns - self.origin_ns for job in jobs], dtype=float)
        scheduled, ended = optional("scheduled_ns"), optional("ended_ns")
        status, output = text(ENDINGS)[column("status")], column("generated")
        finished, first_token = (
            np.where(status == "finished", ended, np.nan),
            self._first_token_ns(),
        )

        ttft_s, e2e_s = (first_token - arrival) / NS_PER_S, (finished - arrival) / NS_PER_S
        tpot_s = (finished - first_token) / np.where(output > 1, output - 1, np.nan) / NS_PER_S
        ttft_limit = np.array([job.tier.ttft_s or np.inf for job in jobs])
        tpot_limit = np.array([job.tier.tpot_s or np.inf for job in jobs])
        return {
            "id": text([job.id for job in jobs]),
            "status": status,
            "reason": text(self.record.reasons)[picks],
            "arrival_s": arrival / NS_PER_S,
            "scheduled_s": scheduled / NS_PER_S,
            "first_token_s": first_token / NS_PER_S,
            "finished_s": finished / NS_PER_S,
            "prompt_tokens": np.array([job.prompt_tokens for job in jobs]),
            "output_tokens": output,
            "cached_tokens": column("cached_tokens"),
            "preemptions": column("preemptions"),
            "ttft_s": ttft_s,
            "tpot_s": tpot_s,
            "e2e_s": e2e_s,
            "met_slo": (status == "finished") & (ttft_s <= ttft_limit) & ~(tpot_s > tpot_limit),
            **self._latency_parts(np.fmin(scheduled, ended) - arrival, ended - arrival),
            "priority": np.array([job.priority for job in jobs], dtype=float),
            "tenant": text([job.tenant for job in jobs]),
            "tier": text([job.tier.name for job in jobs]),
            "replica": column("replica"),
            "prefill_replica": optional("prefill_replica", 0),
            "reused_tokens": column("reused_tokens"),
            "received_s": optional("received_ns") / NS_PER_S,
            "cancelled_s": optional("cancelled_ns") / NS_PER_S,
            "ended_s": ended / NS_PER_S,
        }

    def steps(self) -> Iterator[Table]:
        """One row per step, replica by replica, in pieces: a long run has more steps than are worth holding at once."""
        kv_blocks = np.frombuffer(self.record.kv_blocks, np.int32)
        for at in range(0, max(len(self._first_step), 1), PLANS_PER_CHUNK):
            part = slice(at, at + PLANS_PER_CHUNK)
            counts, firsts = self.plans["steps"][part], self._first_step[part]
            table = {name: np.repeat(self.plans[name][part], counts) for name in PLAN_COLUMNS[2:]}
            step = np.arange(counts.sum()) + firsts[:1].sum()
            repeat = step - np.repeat(firsts, counts)
            table["longest_context"] += repeat
            table["context_tokens"] += repeat * table["decode_tokens"]
            table["attention_pairs"] += repeat * table["decode_tokens"]
            start_ns = self.end_ns[step - 1]
            start_ns[repeat == 0] = self.plans["start_ns"][part]
            times = {"start_s": self._seconds(start_ns), "end_s": self._seconds(self.end_ns[step])}
            yield {
                "step": step,
                **times,
                **table,
                "kv_blocks": kv_blocks[step],
                "replica": self.replica_of(step),
            }

    def timeline(self) -> Iterator[Table]:
        """What each request did and when, in pieces. `request` is its row in `requests`; rows are in that order."""
        absences = self.record.absences
        away = np.array([(order, *when) for order, _, *when in absences], dtype=np.int64).reshape(
            -1, 4
        )
        how = np.array([absence.how for absence in absences], dtype=object)
        activities = np.array([activity.name.lower() for activity in Activity], dtype=object)
        span_piece, away_piece = (
            self._row[order] // REQUESTS_PER_CHUNK for order in (self.spans["order"], away[:, 0])
        )
        for piece in range(-(-len(self._row) // REQUESTS_PER_CHUNK)):
            rows, here = np.flatnonzero(span_piece == piece), away_piece == piece
            spans = {name: values[rows] for name, values in self.spans.items()}
            who, left_ns, back_ns, missed = away[here].T
            last_step = spans["first_step"] + spans["steps"] - 1
            table = {
                "request": self._row[np.concatenate([spans["order"], who])],
                "activity": np.concatenate([activities[spans["activity"]], how[here]]),
                "start_s": self._seconds(
                    np.concatenate([self._start_ns(spans["first_step"]), left_ns])
                ),
                "end_s": self._seconds(np.concatenate([self.end_ns[last_step], back_ns])),
                "first_step": np.concatenate([spans["first_step"], missed]),
                **{
                    name: np.concatenate([spans[name], np.zeros_like(who)])
                    for name in ("steps", "tokens", "emitted")
                },
            }
            order = np.lexsort((table["start_s"], table["request"]))
            yield {name: values[order] for name, values in table.items()}

    def token_gaps(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Every gap between two tokens of a finished request, in nanoseconds, and how many times each occurred."""
        spans = self.spans
        finished = self._ended["status"][self._input_order][self._row] == ENDINGS.index("finished")
        rows = np.flatnonzero((spans["emitted"] > 0) & finished[spans["order"]])
        rows = rows[np.argsort(spans["order"][rows], kind="stable")]
        order, first, steps = spans["order"][rows], spans["first_step"][rows], spans["steps"][rows]
        last = first + steps - 1
        # Within a span, the gaps are those between step ends: count how many spans cross each.
        crossing = np.bincount(first, minlength=len(self.end_ns))
        crossing -= np.bincount(last, minlength=len(self.end_ns))
        between = (self.end_ns[first[1:]] - self.end_ns[last[:-1]])[order[1:] == order[:-1]]
        together = (steps * (spans["emitted"][rows] - 1)).sum()  # accepted drafts come out at once
        gaps = np.concatenate([np.diff(self.end_ns), between, [0]])
        return gaps, np.concatenate(
            [crossing.cumsum(out=crossing)[:-1], np.ones_like(between), [together]]
        )

    def plan_durations_ns(self) -> NDArray[np.int64]:
        durations: NDArray[np.int64] = (
            self.end_ns[self._first_step + self.plans["steps"] - 1] - self.plans["start_ns"]
        )
        return durations

    def replica_of(self, steps: NDArray[Any]) -> NDArray[Any]:
        return np.searchsorted(self.replica_ends, steps, "right")

    def busy_ns(self) -> NDArray[Any]:
        """Each replica's time in steps."""
        return np.bincount(
            self.replica_of(self._first_step), self.plan_durations_ns(), len(self.replica_ends)
        )

    def _first_token_ns(self) -> NDArray[np.float64]:
        spans, first_token = self.spans, np.full(len(self._row), np.nan)
        emits = spans["emitted"] > 0
        emitted_ns = self.end_ns[spans["first_step"][emits]] - float(self.origin_ns)
        np.fmin.at(first_token, self._row[spans["order"][emits]], emitted_ns)
        return first_token

    def _latency_parts(self, queue_ns: NDArray[Any], total_ns: NDArray[Any]) -> Table:
        spans, durations, rows = (
            self.spans,
            self.plan_durations_ns(),
            self._row[self.spans["order"]],
        )
        first, last = (
            self._plan_of(spans["first_step"]),
            self._plan_of(spans["first_step"] + spans["steps"] - 1),
        )

        def time_in_steps(counted: NDArray[Any]) -> NDArray[Any]:
            """For each span, the time in its steps, of those plans that are `counted`. A span covers whole plans."""
            total = np.concatenate([[0], np.cumsum(durations * counted)])
            return np.asarray(total[last + 1] - total[first])

        def per_request(span_ns: NDArray[Any], activity: Activity) -> NDArray[Any]:
            return np.bincount(
                rows, span_ns * (spans["activity"] == activity), len(total_ns)
            ).astype(float)

        busy = time_in_steps(np.ones(len(durations), bool))
        prefill, decode = per_request(busy, Activity.PREFILL), per_request(busy, Activity.DECODE)
        preempted, transfer = per_request(busy, Activity.RECOMPUTE), np.zeros(len(total_ns))
        for order, how, start, end, _ in self.record.absences:
            (transfer if how == "transfer" else preempted)[self._row[order]] += end - start
        stall = total_ns - queue_ns - prefill - decode - preempted - transfer
        parts = queue_ns, prefill, decode, stall, preempted, transfer
        beside_prompts = per_request(
            time_in_steps(self.plans["prefill_tokens"] > 0), Activity.DECODE
        )
        named = dict(zip(LATENCY_PARTS, parts, strict=True)) | {
            "decode_beside_prefill_s": beside_prompts
        }
        return {name: nanoseconds / NS_PER_S for name, nanoseconds in named.items()}

    def _plan_of(self, steps: NDArray[Any]) -> NDArray[Any]:
        return np.searchsorted(self._first_step, steps, "right") - 1

    def _start_ns(self, steps: NDArray[Any]) -> NDArray[Any]:
        plan = self._plan_of(steps)
        return np.asarray(
            np.where(
                self._first_step[plan] == steps,
                self.plans["start_ns"][plan],
                self.end_ns[steps - 1],
            )
        )

    def _seconds(self, time_ns: NDArray[Any]) -> NDArray[np.float64]:
        return np.asarray((time_ns - self.origin_ns) / NS_PER_S)


def _columns(flat: Any, names: tuple[str, ...]) -> Table:
    return dict(zip(names, np.frombuffer(flat, np.int64).reshape(-1, len(names)).T, strict=True))
