"""Turns the objects of nested formats into rows with our field names.

An object's own keys come in `normal` form. A key of a row that is no field goes to `Job.extra`.
"""

from collections.abc import Iterator
from typing import Any

from research.workloads.traces.cells import label
from research.workloads.traces.paths import JsonObject

_WEKA_COLUMNS = {
    "in": "prompt_tokens",
    "out": "output_tokens",
    "think_time": "think_s",
    "t": "arrival_s",
}
_LLMSERVINGSIM_COLUMNS = {
    "input_toks": "prompt_tokens",
    "output_toks": "output_tokens",
    "input_tok_ids": "prompt_token_ids",
}


def sharegpt_turns(conversation: JsonObject) -> Iterator[JsonObject]:
    """Each answer is a request whose prompt is the conversation before it."""
    roles = {"human": "user", "user": "user", "system": "system"}
    messages: list[dict[str, str]] = []
    session = {"session": _name(conversation.get("id")), "opens": True}
    for turn in conversation["conversations"]:
        role = roles.get(turn["from"].casefold(), "assistant")
        if role == "assistant" and messages and messages[-1]["role"] == "user":
            yield {"prompt": list(messages), "answer": turn["value"], **session}
            session["opens"] = False
        messages.append({"role": role, "content": turn["value"]})


def openai_request(request: JsonObject) -> Iterator[JsonObject]:
    """Its limit stands for the output's length, so it is not also a cap that a policy may see."""
    body = request["body"]
    prompt = body["messages"] if "messages" in body else body["prompt"]
    prompt_field = "prompt"
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], int):
        prompt_field = "prompt_token_ids"
    limit = body.get("max_completion_tokens")
    if limit is None:
        limit = body.get("max_tokens")
    yield {"id": request["customid"], prompt_field: prompt, "output_tokens": limit}


def llmservingsim_calls(agent: JsonObject) -> Iterator[JsonObject]:
    """A call has the time of the tool after it, and a row has the pause before it, in ns."""
    start = {"arrival_s": agent["arrivaltimens"]}
    if "subrequests" not in agent:  # a plain request among the agents
        columns = _LLMSERVINGSIM_COLUMNS.items()
        yield start | {field: agent.get(key.replace("_", "")) for key, field in columns}
        return
    place = start | {"opens": True}
    for call in agent["subrequests"]:
        row = _renamed(call, _LLMSERVINGSIM_COLUMNS)
        tool_ns = row.pop("tool_duration_ns", None) or 0
        yield row | place | {"session": _name(agent.get("sessionid"))}
        place = {"think_s": tool_ns}


def weka_requests(trace: JsonObject) -> Iterator[JsonObject]:
    """A trace is a session, and so is each of its sub-agents. They all share its hashes."""
    name = _name(trace.get("id"))
    hashes = {"hash_block_tokens": trace["blocksize"]}
    if trace.get("hashidscope") != "global":
        hashes["hash_scope"] = name
    for row in _weka_agent(trace["requests"], name, {"opens": True}, clock_s=0):
        yield row | hashes


def _weka_agent(
    entries: list[JsonObject], name: str, opening: JsonObject, clock_s: float
) -> Iterator[JsonObject]:
    """`opening` goes into its first row. Its times count from `clock_s` on the trace's clock."""
    answered_s = clock_s
    for entry in entries:
        time_s = clock_s + entry["t"]
        if entry.get("type") != "subagent":
            yield _renamed(entry, _WEKA_COLUMNS) | {"session": name, "arrival_s": time_s} | opening
            opening = {}
            answered_s = time_s + (entry.get("api_time") or 0)
        elif inner := entry["requests"]:
            # A sub-agent's clock restarts at 0, except in exports that keep to the trace's.
            inner_clock_s = time_s if inner[0]["t"] < time_s else 0
            pause_s = max(inner_clock_s + inner[0]["t"] - answered_s, 0)
            fork = {"opens": True, "forks": name, "think_s": pause_s}
            yield from _weka_agent(inner, f"{name}/{entry['agent_id']}", fork, inner_clock_s)


def _renamed(values: JsonObject, names: dict[str, str]) -> JsonObject:
    return {names.get(key, key): value for key, value in values.items()}


def _name(given: Any) -> str:
    """Sessions of one name are numbered later, so any will do where the file gives none."""
    return label(given) or "session"
