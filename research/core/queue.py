"""The waiting requests, in lanes, each in order of rank."""

from collections.abc import Hashable
from heapq import heapify, heappop, heappush
from operator import attrgetter
from typing import Any

from msgspec import Struct

from research.core.sequence import Sequence

by_place = attrgetter("place")

SPARE_ENTRIES = 16  # void entries that a heap may keep, however short the queue is


class _QueueEntry(Struct, order=True):
    place: tuple[Any, int]
    ticket: int  # unique, so that a comparison ends here
    sequence: Sequence
    lane: Hashable


class Queue:
    """A heap for each lane. Leaving only voids an entry, which is dropped when it surfaces."""

    def __init__(self) -> None:
        self.waiting: dict[Sequence, _QueueEntry] = {}
        self._lanes: dict[Hashable, list[_QueueEntry]] = {}
        self._tickets = 0

    def push(self, sequence: Sequence, lane: Hashable) -> None:
        """Queues a sequence by its `place`. It must not be waiting already."""
        self._tickets += 1
        entry = _QueueEntry(sequence.place, self._tickets, sequence, lane)
        self.waiting[sequence] = entry
        heappush(self._lanes.setdefault(lane, []), entry)

    def remove(self, sequence: Sequence) -> None:
        """Takes a waiting sequence out, wherever it stands."""
        lane = self.waiting.pop(sequence).lane
        heap = self._lanes[lane]
        if len(heap) > 2 * len(self.waiting) + SPARE_ENTRIES:
            heap[:] = filter(self._is_valid, heap)
            heapify(heap)
        while heap and not self._is_valid(heap[0]):
            heappop(heap)
        if not heap:
            del self._lanes[lane]

    def clear(self) -> None:
        self._lanes.clear()
        self.waiting.clear()

    def heads(self) -> list[Sequence]:
        """The first of each lane, best first."""
        heads = [heap[0].sequence for heap in self._lanes.values()]
        if len(heads) > 1:
            heads.sort(key=by_place)
        return heads

    def _is_valid(self, entry: _QueueEntry) -> bool:
        return self.waiting.get(entry.sequence) is entry
