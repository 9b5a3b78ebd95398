"""Finds the runs and the requests in the files of load generators.

Each function takes a file's objects, and yields the tool's own record of each request. It adds
what the format's columns need and the tool leaves to be worked out, and a `status`.
"""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from research.clock import NS_PER_S
from research.errors import InputError
from research.settings import Positive, check
from research.workloads.pace import Pace
from research.workloads.traces import cells
from research.workloads.traces.paths import JsonObject, parallel_rows

SUCCEEDED = "success"
FAILED = "failure"
CANCELLED = "cancelled"
CUT_OFF = "cut off"  # by the end of the benchmark
WARM_UP = "warmup"

ARRAYS = ("input_lens", "output_lens", "ttfts", "itls", "start_times", "latencies", "queue_times")
UNLIMITED = (math.inf, "inf", "Infinity")
BURST_S = 1.0  # a tool that sends everything at once takes less than this to begin


@dataclass(frozen=True, eq=False)
class Run:
    """One benchmark, of the several that a file may hold."""

    pace: Pace | None = None
    problem: str = ""  # why it cannot be replayed
    tokens_per_step: float = 0  # of a request, if the server says that it drafted tokens


class Record(NamedTuple):
    values: JsonObject
    run: Run | None = None
    item: int = 0  # its number from 1, if its object holds many


def vllm_records(results: Iterator[JsonObject], path: Path) -> Iterator[Record]:
    """`vllm bench serve` writes an object for each run, with a list for each column."""
    for result in results:
        yield from _array_records(result, _vllm_pace(result), "--save-detailed")


def _vllm_pace(result: JsonObject) -> Pace:
    rate = _rate(result)
    # Its burstiness is the shape of a gamma distribution.
    burstiness = result.get("burstiness") or 1
    shape = math.inf if burstiness in UNLIMITED else _number("burstiness", burstiness)
    if not shape > 0:
        raise InputError(f"burstiness must be above 0, not {shape:g}")
    # A ramp or a data set's own times are not recorded as a rate.
    waits = zip(result.get("start_times", ()), result.get("queue_times", ()), strict=False)
    due_s = [_due_s(start_s, wait_s) for start_s, wait_s in waits] or [0]
    scheduled = bool(rate) or "ramp_up_strategy" in result or max(due_s) - min(due_s) > BURST_S
    cap = _cap(result.get("max_concurrency"))
    return Pace(cap=cap, scheduled=scheduled, rate=rate, burstiness=shape**-0.5)


def sglang_records(results: Iterator[JsonObject], path: Path) -> Iterator[Record]:
    """SGLang's layout is vLLM's, without the times at which requests started."""
    for result in results:
        if result.get("request_rate") == "trace":  # of which only the mean rate is left
            result = result | {"request_rate": result["request_throughput"] or math.inf}
        rate = _rate(result)
        pace = Pace(cap=_cap(result.get("max_concurrency")), scheduled=bool(rate), rate=rate)
        yield from _array_records(result, pace, "--output-details")


def _array_records(result: JsonObject, pace: Pace, flag: str) -> Iterator[Record]:
    if not result.get("input_lens"):
        problem = f"it has totals and no requests; run the benchmark again with {flag}"
        yield Record(result, Run(pace, problem))
        return
    accepted = "spec_decode_acceptance_length"
    run = Run(pace, tokens_per_step=_number(accepted, result.get(accepted) or 0))
    streamed = any(result["itls"]) or set(result["output_lens"]) <= {0, 1}
    for item, row in enumerate(parallel_rows(result, ARRAYS), 1):
        row["model"] = row.get("model_id")
        row["status"] = FAILED if row["output_lens"] == 0 else SUCCEEDED
        if row["ttfts"] == 0:  # no text came, so the clock never stopped
            row["ttfts"] = None
        elif "latencies" not in row:  # a gap is between chunks, so they sum to the rest of it
            gaps_s = (_number("itls", gap_s) for gap_s in row["itls"])
            row["latencies"] = _number("ttfts", row["ttfts"]) + sum(gaps_s)
        row.setdefault("latencies", None)
        if not streamed:
            row["ttfts"] = None
        if pace.cap and pace.scheduled and "queue_times" in row:
            row["start_times"] = _due_s(row["start_times"], row["queue_times"])
        yield Record(row, run, item)


def _due_s(start_s: Any, wait_s: Any) -> float:
    """When it would have been sent without a cap. The replay does its own waiting."""
    return _number("start_times", start_s) - _number("queue_times", wait_s)


def guidellm_records(reports: Iterator[JsonObject], path: Path) -> Iterator[Record]:
    """A report has a benchmark for each rate, or each number of clients, that it tried."""
    for report in reports:
        for benchmark in report["benchmarks"]:
            yield from _guidellm_benchmark(benchmark)


def _guidellm_benchmark(benchmark: JsonObject) -> Iterator[Record]:
    pace = _guidellm_pace(benchmark["config"]["strategy"])
    by_status = benchmark["requests"]
    kept = len(by_status["successful"])
    made = benchmark["scheduler_state"]["successful_requests"]
    statuses = {"successful": SUCCEEDED, "incomplete": CUT_OFF, "errored": FAILED}
    requests = [
        request | {"status": status}
        for kind, status in statuses.items()
        for request in by_status[kind] or ()
    ]
    if kept < made or not requests:
        problem = f"it holds only {kept:,} of its {made:,} requests; run it without sample_size"
        yield Record({}, Run(pace, problem if made else "it has no requests"))
        return

    run = Run(pace)
    sessions = _Sessions()
    requests.sort(key=lambda request: request["request_start_time"] or math.inf)
    for item, request in enumerate(requests, 1):
        yield Record(_guidellm_request(request, benchmark, sessions), run, item)


def _guidellm_request(
    request: JsonObject, benchmark: JsonObject, sessions: "_Sessions"
) -> JsonObject:
    """One that warmed up, cooled down or was cut off still loaded the server. It has no latency."""
    was_cut_off = request["status"] == CUT_OFF
    if was_cut_off and request["prompt_tokens"] and request["time_to_first_token_ms"]:
        request["status"] = SUCCEEDED
    if request["status"] != SUCCEEDED:
        return request
    start_s = request["request_start_time"]
    end_s = request["request_end_time"]
    ttft_ms = request["time_to_first_token_ms"]
    # These are the requests that its own figures cover.
    if not was_cut_off and end_s >= benchmark["start_time"] and start_s <= benchmark["end_time"]:
        request["e2e_s"] = request["request_latency"]
        if ttft_ms and start_s + ttft_ms / 1e3 >= benchmark["start_time"]:
            request["ttft_s"] = ttft_ms / 1e3
    info = request["info"]
    name = info.get("conversation_id")
    if name and info.get("agent_id"):
        name = f"{name}/{info['agent_id']}"
    return {"ttft_s": None, "e2e_s": None} | request | sessions.turn(name, start_s, end_s)


def _guidellm_pace(strategy: JsonObject) -> Pace:
    kind = strategy["type_"]
    cap = _cap(strategy.get("streams") or strategy.get("max_concurrency"))
    is_closed = kind in ("synchronous", "concurrent", "throughput")
    return Pace(
        cap=1 if kind == "synchronous" else cap,
        scheduled=not is_closed or bool(strategy.get("rampup_duration")),
        rate=strategy.get("rate"),
    )


def aiperf_records(records: Iterator[JsonObject], path: Path) -> Iterator[Record]:
    """AIPerf writes a line as each request ends. Each phase that it profiles is a run."""
    paces = _aiperf_paces(path)
    runs: dict[str | None, Run] = {}
    sessions = _Sessions()
    warm_ups = []  # which end before the profiling starts, and are counted with it
    for record in records:
        about = record["metadata"]
        if about.get("benchmark_phase") == WARM_UP:
            warm_ups.append(record | {"status": WARM_UP})
            continue
        phase = about.get("phase_name")
        if phase not in runs:
            runs[phase] = Run(paces.get(phase))
        while warm_ups:
            yield Record(warm_ups.pop(), runs[phase])
        status = SUCCEEDED
        if about.get("was_cancelled") or about.get("cancellation_time_ns"):
            status = CANCELLED
        elif record.get("error"):
            status = FAILED
        else:
            times_s = (about[key] / NS_PER_S for key in ("request_start_ns", "request_end_ns"))
            record = record | sessions.turn(about.get("x_correlation_id"), *times_s)
        yield Record(record | {"status": status}, runs[phase])


def aiperf_summary(summaries: Iterator[JsonObject], path: Path) -> Iterator[Record]:
    problem = "it has totals and no requests; give the profile_export.jsonl beside it"
    for summary in summaries:
        yield Record(summary, Run(problem=problem))


def _aiperf_paces(path: Path) -> dict[str | None, Pace]:
    """The pace of each phase, which only the summary beside the file records."""
    summary = path.with_name(f"{path.name.partition('.')[0]}_aiperf.json")
    if not summary.is_file():
        return {}
    try:
        phases = json.loads(summary.read_bytes())["input_config"]["phases"]
        return {phase["name"]: _aiperf_pace(phase) for phase in phases}
    except (ValueError, LookupError, TypeError):
        return {}  # as if it were not there, which gets a notice


def _aiperf_pace(phase: JsonObject) -> Pace:
    scheduled = phase["type"] != "concurrency" or bool(phase.get("concurrency_ramp"))
    return Pace(cap=_cap(phase.get("concurrency")), scheduled=scheduled, rate=phase.get("rate"))


class _Sessions:
    """Works out the pause before each turn. It must see a session's turns in order."""

    def __init__(self) -> None:
        self._ended_s: dict[str, float] = {}

    def turn(self, name: str | None, start_s: float, end_s: float) -> JsonObject:
        if not name:
            return {}
        think_s = max(start_s - self._ended_s.get(name, start_s), 0)
        self._ended_s[name] = end_s
        return {"session": name, "think_s": think_s}


def _rate(result: JsonObject) -> float | None:
    """None if it had no limit."""
    given = result.get("request_rate")
    if not given or given in UNLIMITED:
        return None
    rate = _number("request_rate", given)
    check("request_rate", rate, Positive)
    return rate


def _number(key: str, value: Any) -> float:
    try:
        return cells.number(value, ".")
    except cells.BadCell as error:
        raise InputError(f"in {key}, {error}") from None


def _cap(value: Any) -> int | None:
    if not value:
        return None
    try:
        return cells.count(value, ".")
    except cells.BadCell as error:
        raise InputError(f"its concurrency {error}") from None
