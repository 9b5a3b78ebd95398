"""The tables of a run on someone else's server, of which only the client's side can be seen."""

from array import array
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from research.clock import NS_PER_S
from research.core.sequence import Sequence
from research.results.record import Absence, Record
from research.results.tables import LATENCY_PARTS, Results, Table
from research.workloads.client import Workload


@dataclass(slots=True)
class Observation:
    sequence: Sequence
    chunk_ns: "array[int]" = field(
        default_factory=lambda: array("q")
    )  # when each chunk of tokens came
    counted: bool = False  # the server said how many tokens those were


class ObservedResults(Results):
    """There are no steps, and the time to the first token cannot be split into its parts."""

    def __init__(self, seen: list[Observation], workload: Workload) -> None:
        record, by_id = Record(), {each.sequence.job.id: each for each in seen}
        self._seen = [by_id[job.id] for job in workload.jobs]
        for each in seen:
            record.ended(each.sequence, 0)
        record.absences = [  # the timeline's rows that are not made of steps
            Absence(each.sequence.order, "decode", each.chunk_ns[0], each.chunk_ns[-1], 0)
            for each in seen
            if each.chunk_ns
        ]
        super().__init__(record, workload)

    def token_gaps(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Tokens that came in one chunk have gaps of 0."""
        finished = [each for each in self._seen if each.sequence.status == "finished"]
        gaps = np.concatenate([*(np.diff(each.chunk_ns) for each in finished), [0]])
        together = sum(max(each.sequence.generated - len(each.chunk_ns), 0) for each in finished)
        return gaps, np.append(np.ones(len(gaps) - 1, np.int64), together)

    def _first_token_ns(self) -> NDArray[np.float64]:
        return np.array(
            [each.chunk_ns[0] - self.origin_ns if each.chunk_ns else np.nan for each in self._seen],
            float,
        )

    def _latency_parts(self, queue_ns: NDArray[Any], total_ns: NDArray[Any]) -> Table:
        decode_ns = np.array(
            [each.chunk_ns[-1] - each.chunk_ns[0] if each.chunk_ns else 0 for each in self._seen]
        )
        unknown = dict.fromkeys(
            (*LATENCY_PARTS, "decode_beside_prefill_s"), np.full(len(total_ns), np.nan)
        )
        return unknown | {"decode_s": decode_ns / NS_PER_S}
