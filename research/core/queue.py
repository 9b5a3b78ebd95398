"""The waiting requests, in lanes, each in order of rank."""

from collections.abc import Hashable
from heapq import heapify, heappop, heappush
from operator import attrgetter
from typing import Any

from research.core.sequence import Sequence

by_place = attrgetter("place")

_Entry = tuple[tuple[Any, int], int, Sequence]  # place, ticket, sequence


class Queue:
    """A heap per lane. Leaving only voids a ticket; void entries are dropped when they surface."""

    def __init__(self) -> None:
        self._lanes: dict[Hashable, list[_Entry]] = {}
        self.waiting: dict[Sequence, tuple[int, Hashable]] = {}  # each one's ticket and lane
        self._issued = 0

    def push(self, sequence: Sequence, lane: Hashable) -> None:
        self._issued += 1
        self.waiting[sequence] = self._issued, lane
        heappush(self._lanes.setdefault(lane, []), (sequence.place, self._issued, sequence))

    def discard(self, sequence: Sequence) -> None:
        if (held := self.waiting.pop(sequence, None)) is None:
            return
        heap = self._lanes[held[1]]
        if len(heap) > 2 * len(self.waiting) + 16:
            heap[:] = filter(self._is_valid, heap)
            heapify(heap)
        while heap and not self._is_valid(heap[0]):
            heappop(heap)
        if not heap:
            del self._lanes[held[1]]

    def clear(self) -> None:
        self._lanes.clear()
        self.waiting.clear()

    def heads(self) -> list[Sequence]:
        """The first of each lane, best first."""
        heads = [heap[0][2] for heap in self._lanes.values()]
        if len(heads) > 1:
            heads.sort(key=by_place)
        return heads

    def _is_valid(self, entry: _Entry) -> bool:
        held = self.waiting.get(entry[2])
        return held is not None and held[0] == entry[1]
