"""A run's `trace.json`, for Perfetto."""

import json
from typing import Any

import numpy as np

from experiments.folder import RunFolder, write_text
from research.results.history import Table


def write_perfetto(run: RunFolder, requests: Table) -> None:
    """Writes Chrome's trace event format, with one track for each request."""
    events = []
    # A client sees no queue, so to it a request waits until its first token, or else its end.
    waited_until_s = np.fmin(requests["scheduled_s"], requests["first_token_s"])
    waited_until_s = np.fmin(waited_until_s, requests["ended_s"])
    for row, request_id in enumerate(requests["id"]):
        title = {"name": f"request {request_id}"}
        events.append({"name": "thread_name", "ph": "M", **_track(row), "args": title})
        events.append(_span("waiting", row, requests["arrival_s"][row], waited_until_s[row]))

    timeline = run.timeline()
    names = ("activity", "request", "start_s", "end_s", "steps", "tokens")
    columns = [timeline[name].tolist() for name in names]
    for activity, row, start_s, end_s, steps, tokens in zip(*columns, strict=True):
        events.append(_span(activity, row, start_s, end_s, steps=steps, tokens_per_step=tokens))
    write_text(run.path / "trace.json", json.dumps({"traceEvents": events}))


def _track(row: int) -> dict[str, int]:
    return {"pid": 1, "tid": row + 1}


def _span(name: str, row: int, start_s: float, end_s: float, **args: Any) -> dict[str, Any]:
    microseconds = {"ts": start_s * 1e6, "dur": (end_s - start_s) * 1e6}
    return {"name": name, "ph": "X", **_track(row), **microseconds, "args": args}
