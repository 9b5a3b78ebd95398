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
from research.workloads.traces.formats import ENDS_AT
from research.workloads.traces.rows import RowGroup
from research.workloads.traces.times import NS_PER_UNIT, TimeParser

# Hardly a server is slower than this, and none is faster than as many milliseconds.
SLOWEST_TOKEN_S = 1.0


class Latency(NamedTuple):
    """What a client measured of one request. Either is NaN if it is not known."""

    ttft_s: float
    e2e_s: float


def check_columns(group: RowGroup) -> None:
    """Raises an `InputError` unless the rows have a column for each latency."""
    for field, end in ENDS_AT.items():
        if not group.columns.keys() & {field, end} and not group.format.is_tool_log:
            raise InputError(
                f"it has no column {field}, so it is not a measured run. Its columns are "
                f"{', '.join(map(str, group.header))}; "
                f"+workload.columns.{field}=NAME names another"
            )


class LatencyParser(NamedTuple):
    unit: str | None  # the user's, if given
    mark: str | None
    times: TimeParser | None

    def read(self, group: RowGroup, at: int, output_tokens: int) -> Latency:
        """Reads one row's, or raises an `InputError` that names the cell."""
        ttft_s, ttft_field = self._seconds(group, at, "ttft_s")
        e2e_s, _ = self._seconds(group, at, "e2e_s")
        if ttft_s > e2e_s:
            problem = f"the first token, at {ttft_s:g} s, comes after the last, at {e2e_s:g} s"
            raise group.error(ttft_field, at, f"{problem}; are the two columns swapped?")
        # A gateway that does not stream a call gives its end as the time of its first token.
        if ttft_field != "ttft_s" and ttft_s == e2e_s and output_tokens > 1:
            ttft_s = math.nan
        return Latency(ttft_s, e2e_s)

    def _seconds(self, group: RowGroup, at: int, latency: str) -> tuple[float, str]:
        """A latency, and the field that gave it."""
        field = latency if latency in group.columns else ENDS_AT[latency]
        cell = group.cells(field)[at]
        if cells.is_missing(cell):
            return math.nan, field
        try:
            if field == latency:
                return self._duration_s(cell, group), field
            return self._since_arrival_s(cell, group.cells("arrival_s")[at]), field
        except BadCell as error:
            raise group.error(field, at, str(error)) from None

    def _duration_s(self, cell: Any, group: RowGroup) -> float:
        unit = self.unit or group.format.latency_unit or "s"
        value_s = cells.number(cell, self.mark) / (NS_PER_S / NS_PER_UNIT[unit])
        if value_s <= 0:
            raise BadCell(
                f"{cells.quoted(cell)} is not above 0; leave it blank if the request failed"
            )
        if value_s > MAX_SPAN_S:
            raise BadCell(
                f"{cells.quoted(cell)} is too long for a latency; "
                "a column of times is workload.columns.first_token_s or .finished_s"
            )
        return value_s

    def _since_arrival_s(self, cell: Any, arrival: Any) -> float:
        if self.times is None or cells.is_missing(arrival):
            raise BadCell("the row has no arrival time to count it from")
        elapsed_ns = self.times.read(cell) - self.times.read(arrival)
        if elapsed_ns <= 0:
            raise BadCell(f"{cells.quoted(cell)} is not after its arrival, {cells.quoted(arrival)}")
        return elapsed_ns / NS_PER_S


def check_measured(latencies: Sequence[Latency], lines: Sequence[int], column: str) -> None:
    """Raises an `InputError` if no request has finished."""
    if all(math.isnan(latency.e2e_s) for latency in latencies):
        raise InputError(
            f"line {min(lines)}, column {column}: the value is missing, as on every other line, "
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
