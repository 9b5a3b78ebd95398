"""The trace formats, as entries in one table."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from research.errors import InputError
from research.settings import check, refuse_unknown
from research.workloads.traces import benchmarks, nested
from research.workloads.traces.benchmarks import Record
from research.workloads.traces.paths import JsonObject, normal

CONTENT_FIELDS = ("prompt_token_ids", "prompt")  # each implies the prompt's length
PROMPT_FIELDS = ("prompt_tokens", *CONTENT_FIELDS)
# A column of such a name gives way if `workload.columns` has another use for it.
# The turns of a `session` wait for each other. Those of a `session_id` keep their recorded times.
YIELDING_FIELDS = ("session", "session_id", "think_s", "max_tokens")
# These are read only where a log is compared with its simulation. Each latency may be given
# as the time at which it ended, in the notation of `arrival_s`.
ENDS_AT = {"ttft_s": "first_token_s", "e2e_s": "finished_s"}
LATENCY_FIELDS = (*ENDS_AT, *ENDS_AT.values())
FIELDS = (
    "arrival_s",
    "output_tokens",
    *PROMPT_FIELDS,
    "id",
    "priority",
    "tenant",
    "tier",
    "cancel_after_s",
    "hash_ids",
    *YIELDING_FIELDS,
    *LATENCY_FIELDS,
)
# Only formats have these, and `workload.columns` cannot name them.
INNER_FIELDS = (
    "answer",  # text that gives the output's length
    "opens",  # the row starts a session, even if an earlier one had its name
    "forks",  # the session whose latest turn this one's first follows
    "hash_scope",  # its hashes mean the same only in rows of this scope
    "hash_block_tokens",
)
FILTER_PREFIX = "where."  # of the field that holds a column for `workload.where`
BOOKKEEPING = ("", "format_version")  # an unnamed index, and the mark of a file that we wrote


@dataclass(frozen=True, kw_only=True)
class Format:
    name: str
    marks: tuple[str, ...]  # the columns by which it is recognised
    columns: Mapping[str, str]  # our field: its column
    mapped: tuple[str, ...] = ()  # the fields whose columns the user named
    time_unit: str | None = None
    latency_unit: str | None = None  # None is seconds, unless they are too many to believe
    hash_block_tokens: int | None = None
    think_unit_s: float = 1.0
    accumulates: bool = False  # a later turn gives only its new tokens
    unnest: Callable[[JsonObject], Iterator[JsonObject]] | None = None

    # A tool's log has many more columns, and also these fields: `model`, `cached_tokens`, and
    # those of `skips`, which gives the reason to leave out a row that has such a value.
    is_tool_log: bool = False
    skips: Mapping[tuple[str, str], str] = dataclasses.field(default_factory=dict)
    records: Callable[[Iterator[JsonObject], Path], Iterator[Record]] | None = None

    def reads(self, column: Any) -> bool:
        """Whether a column of this name is its own, and so not for `Job.extra`."""
        return self.is_tool_log or normal(column) in self._known

    @cached_property
    def _known(self) -> set[str]:
        own = [name for key, name in self.columns.items() if not key.startswith(FILTER_PREFIX)]
        return set(map(normal, (*own, *self.marks, *BOOKKEEPING)))


def _columns(arrival: str, prompt: str, output: str, **more: str) -> dict[str, str]:
    lengths = {"prompt_tokens": prompt, "output_tokens": output}
    return {"arrival_s": arrival} | lengths | {field: field for field in LATENCY_FIELDS} | more


_MOONCAKE_COLUMNS = _columns("timestamp", "input_length", "output_length", hash_ids="hash_ids")
_OUR_COLUMNS = {field: field for field in FIELDS}
_UNNESTED_COLUMNS = {field: field for field in (*FIELDS, *INNER_FIELDS)}


def _native(mark: str) -> Format:
    return Format(name="native", marks=(mark,), columns=_OUR_COLUMNS, time_unit="s")


NATIVE = _native("output_tokens")
_WEKA = Format(
    name="WEKA",
    marks=("block_size", "requests", "models"),
    columns=_UNNESTED_COLUMNS,
    time_unit="s",
    unnest=nested.weka_requests,
)

# A request that is left out for one of these may have loaded the server beside the others.
LOST = {benchmarks.FAILED: "failed", benchmarks.CANCELLED: "were cancelled"}
_UNFINISHED = {
    **{("status", status): reason for status, reason in LOST.items()},
    ("status", benchmarks.CUT_OFF): "had no token yet when the benchmark ended",
    ("status", benchmarks.WARM_UP): "warmed the server up",
}
_BENCHMARK = Format(name="", marks=(), columns={}, is_tool_log=True, skips=_UNFINISHED)
_TURNS = {"session": "session", "think_s": "think_s"}
_ARRAYS = {
    "arrival_s": "start_times",
    "prompt_tokens": "input_lens",
    "output_tokens": "output_lens",
    "ttft_s": "ttfts",
    "e2e_s": "latencies",
    **{name: name for name in ("cached_tokens", "model", "status")},
}
_TOOL_LOGS = (
    replace(
        _BENCHMARK,
        name="SGLang benchmark",
        marks=("total_output_tokens_retokenized", "completed"),
        columns=_ARRAYS,
        time_unit="s",
        latency_unit="s",
        records=benchmarks.sglang_records,
    ),
    replace(
        _BENCHMARK,
        name="vLLM benchmark",
        marks=("model_id", "completed", "total_input_tokens"),
        columns=_ARRAYS,
        time_unit="s",
        latency_unit="s",
        records=benchmarks.vllm_records,
    ),
    replace(
        _BENCHMARK,
        name="guidellm",
        marks=("benchmarks.requests.successful",),
        columns={
            "arrival_s": "request_start_time",
            **{name: name for name in ("prompt_tokens", "output_tokens", "cached_tokens")},
            **{name: name for name in ("ttft_s", "e2e_s", "status", *_TURNS)},
        },
        time_unit="s",
        latency_unit="s",
        records=benchmarks.guidellm_records,
    ),
    replace(
        _BENCHMARK,
        name="AIPerf",
        marks=("metadata.request_start_ns", "metrics"),
        columns={
            "arrival_s": "metadata.request_start_ns",
            "prompt_tokens": "metrics.input_sequence_length.value",
            "output_tokens": "metrics.output_sequence_length.value",
            "ttft_s": "metrics.time_to_first_token.value",
            "e2e_s": "metrics.request_latency.value",
            "cached_tokens": "metrics.usage_prompt_cache_read_tokens.value",
            "status": "status",
            **_TURNS,
        },
        time_unit="ns",
        latency_unit="ms",
        records=benchmarks.aiperf_records,
    ),
    replace(
        _BENCHMARK,
        name="AIPerf summary",
        marks=("aiperf_version", "input_config"),
        records=benchmarks.aiperf_summary,
    ),
    Format(
        name="LiteLLM",
        marks=("call_type", "startTime", "endTime", "prompt_tokens", "completion_tokens"),
        columns={
            "arrival_s": "startTime",
            "prompt_tokens": "prompt_tokens",
            "output_tokens": "completion_tokens",
            "first_token_s": "completionStartTime",
            "finished_s": "endTime",
            "cached_tokens": "metadata.usage_object.prompt_tokens_details.cached_tokens",
            **{name: name for name in ("model", "status", "cache_hit")},
        },
        time_unit="s",
        latency_unit="s",
        is_tool_log=True,
        skips={
            ("status", "failure"): LOST[benchmarks.FAILED],
            ("cache_hit", "true"): "were answered from LiteLLM's cache",
        },
    ),
)

# A file has the first of these whose marks it has.
FORMATS = (
    *_TOOL_LOGS,
    Format(
        name="Azure",
        marks=("ContextTokens", "GeneratedTokens"),
        columns=_columns("TIMESTAMP", "ContextTokens", "GeneratedTokens"),
    ),
    Format(
        name="BurstGPT",
        marks=("Request tokens", "Response tokens"),
        columns=_columns("Timestamp", "Request tokens", "Response tokens", session_id="Session ID"),
        time_unit="s",
    ),
    Format(
        name="Bailian",
        marks=("chat_id", "input_length", "output_length"),
        columns=_MOONCAKE_COLUMNS | {"chat": "chat_id", "parent_chat": "parent_chat_id"},
        time_unit="s",
        hash_block_tokens=16,
    ),
    Format(
        name="AIPerf turns",
        marks=("session_id", "delay", "input_length", "output_length"),
        columns=_MOONCAKE_COLUMNS | {"session": "session_id", "think_s": "delay"},
        time_unit="ms",
        hash_block_tokens=512,
        think_unit_s=1e-3,
        accumulates=True,
    ),
    Format(
        name="Mooncake",
        marks=("hash_ids", "input_length", "output_length"),
        columns=_MOONCAKE_COLUMNS | {"session_id": "session_id"},
        time_unit="ms",
        hash_block_tokens=512,
    ),
    Format(
        name="Vidur",
        marks=("num_prefill_tokens", "num_decode_tokens"),
        columns=_columns("arrived_at", "num_prefill_tokens", "num_decode_tokens"),
        time_unit="s",
    ),
    Format(
        name="LLMServingSim",
        marks=("input_toks", "output_toks"),
        columns=_columns(
            "arrival_time_ns", "input_toks", "output_toks", prompt_token_ids="input_tok_ids"
        ),
        time_unit="ns",
    ),
    Format(
        name="LLMServingSim agents",
        marks=("sub_requests",),
        columns=_UNNESTED_COLUMNS,
        time_unit="ns",
        think_unit_s=1e-9,
        unnest=nested.llmservingsim_calls,
    ),
    _WEKA,
    replace(_WEKA, marks=("block_size", "requests.in")),  # other exports wrap `requests` too
    Format(
        name="flat WEKA",
        marks=("session", "turn", "block_ids", "prompt_tokens"),
        columns=_OUR_COLUMNS | {"hash_ids": "block_ids", "hash_scope": "session"},
        time_unit="s",
        hash_block_tokens=64,
    ),
    Format(
        name="ShareGPT",
        marks=("conversations",),
        columns=_UNNESTED_COLUMNS,
        unnest=nested.sharegpt_turns,
    ),
    Format(
        name="OpenAI batch",
        marks=("custom_id", "body"),
        columns=_UNNESTED_COLUMNS,
        unnest=nested.openai_request,
    ),
    NATIVE,
    *map(_native, PROMPT_FIELDS),  # with no outputs, which `workload.output_tokens` then gives
)


def recognise(
    header: Collection[Any], mapping: Mapping[str, Any], filtered: Collection[str] = ()
) -> Format | None:
    """The format of a file with these column names, or None if it has none.

    `mapping` is `workload.columns`. It adds to a known format, or makes a format of any other log.
    `filtered` are the columns that `workload.where` looks at.
    """
    format = _mapped_format(header, mapping)
    if format is None or not filtered:
        return format
    return replace(format, columns={**format.columns, **{FILTER_PREFIX + c: c for c in filtered}})


def _mapped_format(header: Collection[Any], mapping: Mapping[str, Any]) -> Format | None:
    present = {normal(name) for name in header}
    matches = (entry for entry in FORMATS if present.issuperset(map(normal, entry.marks)))
    if not mapping:
        return next(matches, None)
    # A column that is named as the prompt's length is all of it.
    is_whole = "prompt_tokens" in mapping
    known = next((entry for entry in matches if not (entry.accumulates and is_whole)), None)
    # A benchmark's columns are in its records, and are looked for there.
    if not (known and known.records) and not present.issuperset(map(normal, mapping.values())):
        return None
    base = known or NATIVE
    if base.unnest:
        raise InputError(f"workload.columns cannot apply to a {base.name} file")
    # A column called max_tokens that is named as the output's length must not also be the cap.
    named = set(map(normal, mapping.values()))
    columns = {
        field: column
        for field, column in base.columns.items()
        if field not in YIELDING_FIELDS or normal(column) not in named
    }
    for latency, end in ENDS_AT.items():
        if end in mapping and latency not in mapping:
            columns.pop(latency, None)
    return replace(
        base,
        name=f"{known.name} with mapped columns" if known else "mapped columns",
        marks=(),
        mapped=tuple(mapping),
        columns={**columns, **mapping},
        time_unit=None if "arrival_s" in mapping else base.time_unit,
        latency_unit=None if mapping.keys() & ENDS_AT.keys() else base.latency_unit,
        think_unit_s=1.0 if "think_s" in mapping else base.think_unit_s,
    )


def check_mapping(mapping: Mapping[str, Any]) -> None:
    """Raises an `InputError` unless `workload.columns` maps our fields to column names."""
    refuse_unknown(mapping, FIELDS, "workload.columns")
    for field, column in mapping.items():
        check(f"workload.columns.{field}", column, str)
