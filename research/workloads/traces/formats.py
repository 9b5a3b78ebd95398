"""The trace formats, as entries in one table."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from research.errors import InputError
from research.settings import check, refuse_unknown

CONTENT_FIELDS = ("prompt_token_ids", "prompt")  # each implies the prompt's length
PROMPT_FIELDS = ("prompt_tokens", *CONTENT_FIELDS)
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
)

JsonObject = dict[str, Any]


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
    hash_block_tokens: int | None = None
    # Turns a nested object, whose own keys are in `normal` form, into rows with our field names.
    unnest: Callable[[JsonObject], Iterator[JsonObject]] | None = None


def _sharegpt_turns(conversation: JsonObject) -> Iterator[JsonObject]:
    """Each answer is a request whose prompt is the conversation before it."""
    roles = {"human": "user", "user": "user", "system": "system"}
    messages: list[dict[str, str]] = []
    follows = False
    for turn in conversation["conversations"]:
        role = roles.get(turn["from"].casefold(), "assistant")
        if role == "assistant" and messages and messages[-1]["role"] == "user":
            yield {"prompt": list(messages), "answer": turn["value"], "follows": follows}
            follows = True
        messages.append({"role": role, "content": turn["value"]})


def _openai_request(request: JsonObject) -> Iterator[JsonObject]:
    body = request["body"]
    prompt = body["messages"] if "messages" in body else body["prompt"]
    prompt_field = "prompt"
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], int):
        prompt_field = "prompt_token_ids"
    limit = body.get("max_completion_tokens")
    if limit is None:
        limit = body.get("max_tokens")
    yield {"id": request[normal("custom_id")], prompt_field: prompt, "output_tokens": limit}


def _columns(arrival: str, prompt: str, output: str, **more: str) -> dict[str, str]:
    return {"arrival_s": arrival, "prompt_tokens": prompt, "output_tokens": output} | more


_MOONCAKE_COLUMNS = _columns("timestamp", "input_length", "output_length", hash_ids="hash_ids")
_OUR_COLUMNS = {field: field for field in FIELDS}


def _native(mark: str) -> Format:
    return Format(name="native", marks=(mark,), columns=_OUR_COLUMNS, time_unit="s")


NATIVE = _native("output_tokens")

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
        columns=_columns("Timestamp", "Request tokens", "Response tokens"),
        time_unit="s",
    ),
    Format(
        name="Bailian",
        marks=("chat_id", "input_length", "output_length"),
        columns=_MOONCAKE_COLUMNS,
        time_unit="s",
        hash_block_tokens=16,
    ),
    Format(
        name="Mooncake",
        marks=("hash_ids", "input_length", "output_length"),
        columns=_MOONCAKE_COLUMNS,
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
        name="ShareGPT",
        marks=("conversations",),
        columns=_OUR_COLUMNS | {"answer": "answer", "follows": "follows"},
        unnest=_sharegpt_turns,
    ),
    Format(
        name="OpenAI batch",
        marks=("custom_id", "body"),
        columns=_OUR_COLUMNS,
        unnest=_openai_request,
    ),
    NATIVE,
    *map(_native, PROMPT_FIELDS),  # with no outputs, which `workload.output_tokens` then gives
)


def recognise(header: Collection[Any], mapping: Mapping[str, Any]) -> Format | None:
    """The format of a file with these column names, or None if it has none.

    `mapping` is `workload.columns`. It adds to a known format, or makes a format of any other log.
    """
    present = {normal(name) for name in header}
    known = next((entry for entry in FORMATS if present.issuperset(map(normal, entry.marks))), None)
    if not mapping:
        return known
    if not present.issuperset(map(normal, mapping.values())):
        return None
    base = known or NATIVE
    if base.unnest:
        raise InputError(f"workload.columns cannot apply to a {base.name} file")
    return Format(
        name=f"{known.name} with mapped columns" if known else "mapped columns",
        marks=(),
        columns={**base.columns, **mapping},
        time_unit=None if "arrival_s" in mapping else base.time_unit,
        hash_block_tokens=base.hash_block_tokens,
    )


def check_mapping(mapping: Mapping[str, Any]) -> None:
    """Raises an `InputError` unless `workload.columns` maps our fields to column names."""
    refuse_unknown(mapping, FIELDS, "workload.columns")
    for field, column in mapping.items():
        check(f"workload.columns.{field}", column, str)
