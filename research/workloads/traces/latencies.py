"""Reads and checks the latencies that a log measured."""

import math
from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

from research.clock import NS_PER_S
from research.errors import InputError
from research.workloads.settings import MAX_SPAN_S
from research.workloads.traces import cells
from research.workloads.traces.cells import BadCell
from research.workloads.traces.formats import LATENCY_FIELDS
from research.workloads.traces.rows import RowGroup
from research.workloads.traces.times import NS_PER_UNIT

# Hardly a server is slower than this, and none is faster than as many milliseconds.
SLOWEST_TOKEN_S = 1.0


class Latency(NamedTuple):
    """What a client measured of one request. Either is NaN if it is not known."""

    ttft_s: float
    e2e_s: float


def check_columns(group: RowGroup) -> None:
    """Raises an `InputError` unless the rows have a column for each latency."""
    for field in LATENCY_FIELDS:
        if field not in group.columns:
            raise InputError(
                f"it has no column {field}, so it is not a measured run. Its columns are "
                f"{', '.join(map(str, group.header))}; "
                f"+workload.columns.{field}=NAME names another"
            )


def read_latency(group: RowGroup, at: int, unit: str | None, mark: str | None) -> Latency:
    """Reads one row's. `unit` is the user's, if given."""
    unit_s = NS_PER_UNIT[unit or group.format.latency_unit or "s"] / NS_PER_S

    def seconds(cell: Any) -> float:
        if cells.is_missing(cell):
            return math.nan
        value_s = cells.number(cell, mark) * unit_s
        if value_s <= 0:
            raise BadCell(
                f"{cells.quoted(cell)} is not above 0; leave it blank if the request failed"
            )
        if value_s > MAX_SPAN_S:
            raise BadCell(f"{cells.quoted(cell)} is too long for a latency; is it a time of day?")
        return value_s

    values = []
    for field in LATENCY_FIELDS:
        try:
            values.append(seconds(group.cells(field)[at]))
        except BadCell as error:
            raise InputError(f"{group.place(at, field)}: {error}") from None
    latency = Latency(*values)
    if latency.ttft_s > latency.e2e_s:
        raise InputError(
            f"{group.place(at, 'ttft_s')}: the first token, at {latency.ttft_s:g} s, comes after "
            f"the last, at {latency.e2e_s:g} s; are the two columns swapped?"
        )
    return latency


def check_measured(latencies: Sequence[Latency], lines: Sequence[int]) -> None:
    """Raises an `InputError` if no request has finished."""
    if all(math.isnan(latency.e2e_s) for latency in latencies):
        raise InputError(
            f"line {min(lines)}, column e2e_s: the value is missing, as on every other line, "
            "so there are no latencies to compare"
        )


def check_seconds(
    latencies: Sequence[Latency], output_tokens: Sequence[int], lines: Sequence[int]
) -> None:
    """Raises an `InputError` if latencies of no stated unit are too long to be in seconds."""
    paces = [
        ((latency.e2e_s - latency.ttft_s) / (tokens - 1), line)
        for latency, tokens, line in zip(latencies, output_tokens, lines, strict=True)
        if tokens > 1 and not math.isnan(latency.e2e_s - latency.ttft_s)
    ]
    if paces and median(token_s for token_s, _ in paces) > SLOWEST_TOKEN_S:
        token_s, line = next(pace for pace in paces if pace[0] > SLOWEST_TOKEN_S)
        raise InputError(
            f"line {line}: each token takes {token_s:.3g} s, and over {SLOWEST_TOKEN_S:g} s on "
            "most lines, so the latencies may be in milliseconds; "
            "set +workload.latency_unit=ms, or =s if the server was that slow"
        )
