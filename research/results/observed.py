"""The tables of a run on someone else's server, of which only the client's side can be seen."""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from research.clock import NS_PER_S
from research.core import Absence, Record, Sequence
from research.results.distributions import Weighted
from research.results.history import Table
from research.results.tables import LATENCY_PARTS, Results
from research.workloads.client import Workload


@dataclass(slots=True)
class Observation:
    """What a client saw of one request."""

    sequence: Sequence
    # When each chunk of tokens came.
    chunk_ns: "array[int]" = field(default_factory=lambda: array("q"))
    counted: bool = False  # the server said how many tokens those were
    prompt_tokens: int | None = None  # as the server counted them, if it said
    cached_tokens: int | None = None  # likewise
    resent: bool = False  # its first connection had been closed


class ObservedResults(Results):
    """There are no steps, and the time to the first token cannot be split into its parts."""

    sees_steps = False

    def __init__(self, seen: list[Observation], workload: Workload) -> None:
        by_id = {each.sequence.job.id: each for each in seen}
        self._seen = [by_id[job.id] for job in workload.jobs]
        record = Record()
        for each in seen:
            record.log_ending(each.sequence, 0)
        # Absences are the rows of the timeline that are not made of steps.
        record.absences = [
            Absence(each.sequence.order, "decode", each.chunk_ns[0], each.chunk_ns[-1], step=0)
            for each in seen
            if each.chunk_ns
        ]
        super().__init__(record, workload)

    def token_gaps(self, chosen: NDArray[np.bool_]) -> Callable[[], Iterable[Weighted]]:
        """Tokens that came in one chunk have gaps of 0."""
        seen = list(compress(self._seen, chosen))
        between_chunks = [np.diff(each.chunk_ns) for each in seen]
        together = sum(max(each.sequence.emitted - len(each.chunk_ns), 0) for each in seen)
        gaps_ns = np.concatenate([*between_chunks, [0]])
        counts = np.ones(len(gaps_ns), np.int64)
        counts[-1] = together
        return lambda: [Weighted(gaps_ns, counts)]

    def _cached_tokens(self) -> NDArray[Any]:
        """Unknown if the server never said. One that does may leave out a count of 0."""
        if all(each.cached_tokens is None for each in self._seen):
            return np.full(len(self._seen), np.nan)
        return super()._cached_tokens()

    def _first_token_ns(self) -> NDArray[np.float64]:
        first_ns = np.full(len(self._seen), np.nan)
        for row, each in enumerate(self._seen):
            if each.chunk_ns:
                first_ns[row] = each.chunk_ns[0] - self.origin_ns
        return first_ns

    def _latency_parts(self, queue_ns: NDArray[Any], total_ns: NDArray[Any]) -> Table:
        decode_ns = np.zeros(len(self._seen), np.int64)
        for row, each in enumerate(self._seen):
            if each.chunk_ns:
                decode_ns[row] = each.chunk_ns[-1] - each.chunk_ns[0]
        unknown = np.full(len(self._seen), np.nan)
        parts = dict.fromkeys((*LATENCY_PARTS, "decode_beside_prefill_s"), unknown)
        return parts | {"decode_s": decode_ns / NS_PER_S}
