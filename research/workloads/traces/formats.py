"""The trace formats, as entries in one table."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from research.errors import InputError
from research.settings import check, refuse_unknown

PROMPT_FIELDS = ("prompt_tokens", "prompt_token_ids", "prompt")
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
Row = dict[str, Any]


@lru_cache(4096)
def normal(name: Any) -> str:
    """Column names match whatever their case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", str(name)).casefold()


@dataclass(frozen=True)
class Format:
    name: str
    marks: tuple[str, ...]  # the columns by which it is recognised
    columns: Mapping[str, str]  # our field: its column
    time_unit: str | None = None
    hash_block_tokens: int | None = None
    unnest: Callable[[Row], Iterator[Row]] | None = (
        None  # turns a nested record into rows with our field names
    )


def _sharegpt_turns(record: Row) -> Iterator[Row]:
    """Each answer is a request whose prompt is the conversation before it."""
    roles = {"human": "user", "user": "user", "system": "system"}
    messages: list[dict[str, str]] = []
    follows = False
    for turn in record["conversations"]:
        role = roles.get(turn["from"].casefold(), "assistant")
        if role == "assistant" and messages and messages[-1]["role"] == "user":
            yield {"prompt": list(messages), "answer": turn["value"], "follows": follows}
            follows = True
        messages.append({"role": role, "content": turn["value"]})


def _openai_request(record: Row) -> Iterator[Row]:
    body = record["body"]
    prompt = body["messages"] if "messages" in body else body["prompt"]
    ids = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
    limit = next(
        (body[key] for key in ("max_completion_tokens", "max_tokens") if body.get(key) is not None),
        None,
    )
    yield {
        "id": record["customid"],
        "prompt_token_ids" if ids else "prompt": prompt,
        "output_tokens": limit,
    }


def _timed(arrival: str, prompt: str, output: str, **more: str) -> dict[str, str]:
    return {"arrival_s": arrival, "prompt_tokens": prompt, "output_tokens": output} | more


_MOONCAKE = _timed("timestamp", "input_length", "output_length", hash_ids="hash_ids")
_OURS = {field: field for field in FIELDS}

NATIVE = Format("native", ("output_tokens",), _OURS, "s")
FORMATS = (  # the first that matches
    Format(
        "Azure",
        ("ContextTokens", "GeneratedTokens"),
        _timed("TIMESTAMP", "ContextTokens", "GeneratedTokens"),
    ),
    Format(
        "BurstGPT",
        ("Request tokens", "Response tokens"),
        _timed("Timestamp", "Request tokens", "Response tokens"),
        "s",
    ),
    Format("Bailian", ("chat_id", "input_length", "output_length"), _MOONCAKE, "s", 16),
    Format("Mooncake", ("hash_ids", "input_length", "output_length"), _MOONCAKE, "ms", 512),
    Format(
        "Vidur",
        ("num_prefill_tokens", "num_decode_tokens"),
        _timed("arrived_at", "num_prefill_tokens", "num_decode_tokens"),
        "s",
    ),
    Format(
        "LLMServingSim",
        ("input_toks", "output_toks"),
        _timed("arrival_time_ns", "input_toks", "output_toks", prompt_token_ids="input_tok_ids"),
        "ns",
    ),
    Format(
        "ShareGPT",
        ("conversations",),
        _OURS | {"answer": "answer", "follows": "follows"},
        unnest=_sharegpt_turns,
    ),
    Format("OpenAI batch", ("custom_id", "body"), _OURS, unnest=_openai_request),
    NATIVE,
    *(
        Format("native", (field,), _OURS, "s") for field in PROMPT_FIELDS
    ),  # with `workload.output_tokens`
)


def recognise(header: Collection[Any], mapping: Mapping[str, Any]) -> Format | None:
    """`mapping` is the user's. It adds to a known format, or makes a format of any other log."""
    present = {normal(name) for name in header}
    known = next((entry for entry in FORMATS if present.issuperset(map(normal, entry.marks))), None)
    if not mapping:
        return known
    if not present.issuperset(map(normal, mapping.values())):
        return None
    base = known or NATIVE
    if base.unnest:
        raise InputError(f"workload.columns cannot apply to a {base.name} file")
    time_unit = None if "arrival_s" in mapping else base.time_unit
    name = f"{known.name} with mapped columns" if known else "mapped columns"
    return Format(name, (), {**base.columns, **mapping}, time_unit, base.hash_block_tokens)


def check_mapping(mapping: Mapping[str, Any]) -> None:
    refuse_unknown(mapping, FIELDS, "workload.columns")
    for field, column in mapping.items():
        check(f"workload.columns.{field}", column, str)
