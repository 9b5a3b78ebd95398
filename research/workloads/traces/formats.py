"""The trace formats, as entries in one table."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from research.errors import InputError
from research.settings import check, refuse_unknown
from research.workloads.traces import nested
from research.workloads.traces.nested import JsonObject

CONTENT_FIELDS = ("prompt_token_ids", "prompt")  # each implies the prompt's length
PROMPT_FIELDS = ("prompt_tokens", *CONTENT_FIELDS)
# A column of such a name gives way if `workload.columns` has another use for it.
# The turns of a `session` wait for each other. Those of a `session_id` keep their recorded times.
YIELDING_FIELDS = ("session", "session_id", "think_s", "max_tokens")
LATENCY_FIELDS = ("ttft_s", "e2e_s")  # read only where a log is compared with its simulation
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
BOOKKEEPING = ("", "format_version")  # an unnamed index, and the mark of a file that we wrote


@lru_cache(4096)
def normal(name: Any) -> str:
    """The form in which column names are compared: without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", str(name)).casefold()


@dataclass(frozen=True, kw_only=True)
class Format:
    name: str
    marks: tuple[str, ...]  # the columns by which it is recognised
    columns: Mapping[str, str]  # our field: its column
    time_unit: str | None = None
    latency_unit: str | None = None  # None is seconds, unless they are too many to believe
    hash_block_tokens: int | None = None
    think_unit_s: float = 1.0
    accumulates: bool = False  # a later turn gives only its new tokens
    unnest: Callable[[JsonObject], Iterator[JsonObject]] | None = None

    def reads(self, column: Any) -> bool:
        """Whether it has a use for a column of this name."""
        return normal(column) in self._known

    @cached_property
    def _known(self) -> set[str]:
        return set(map(normal, (*self.columns.values(), *self.marks, *BOOKKEEPING)))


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

# A file has the first of these whose marks it has.
FORMATS = (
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


def recognise(header: Collection[Any], mapping: Mapping[str, Any]) -> Format | None:
    """The format of a file with these column names, or None if it has none.

    `mapping` is `workload.columns`. It adds to a known format, or makes a format of any other log.
    """
    present = {normal(name) for name in header}
    matches = (entry for entry in FORMATS if present.issuperset(map(normal, entry.marks)))
    if not mapping:
        return next(matches, None)
    if not present.issuperset(map(normal, mapping.values())):
        return None
    # A column that is named as the prompt's length is all of it.
    is_whole = "prompt_tokens" in mapping
    known = next((entry for entry in matches if not (entry.accumulates and is_whole)), None)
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
    return replace(
        base,
        name=f"{known.name} with mapped columns" if known else "mapped columns",
        marks=(),
        columns={**columns, **mapping},
        time_unit=None if "arrival_s" in mapping else base.time_unit,
        think_unit_s=1.0 if "think_s" in mapping else base.think_unit_s,
    )


def check_mapping(mapping: Mapping[str, Any]) -> None:
    """Raises an `InputError` unless `workload.columns` maps our fields to column names."""
    refuse_unknown(mapping, FIELDS, "workload.columns")
    for field, column in mapping.items():
        check(f"workload.columns.{field}", column, str)
