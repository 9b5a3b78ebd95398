"""The order in which cached blocks are given up."""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from itertools import count

from msgspec import Struct

from research.clock import NEVER
from research.core.blocks import Blocks
from research.core.prefixes.tree import Stretch

SPARE_ENTRIES = 64  # void entries that a heap may keep, however few stretches there are


class _Entry(Struct, order=True):
    is_retained: bool
    freed: int
    before_end: int  # the parts of a stretch that has been cut go tail first
    ticket: int  # unique, so that a comparison ends here
    stretch: Stretch


class _Retention(Struct, order=True):
    until_ns: int
    ticket: int
    stretch: Stretch


class EvictionOrder:
    """The stretches that nobody holds, the least recently freed first, and retained ones last.

    Leaving only voids an entry of the heap, which is dropped when it surfaces.
    """

    def __init__(self) -> None:
        self.size_bytes = 0
        self.retention_end_ns = NEVER  # when `end_retentions` may next change the order
        self._heap: list[_Entry] = []
        self._void = 0
        self._retentions: list[_Retention] = []  # a heap, with a stretch at most once
        self._most_retentions = SPARE_ENTRIES  # before those of evicted stretches are dropped
        self._tickets = count()

    def __iter__(self) -> Iterator[Stretch]:
        """In no order."""
        return (entry.stretch for entry in filter(_is_valid, self._heap))

    def add(self, stretch: Stretch) -> None:
        stretch.freed = next(self._tickets)
        self.size_bytes += stretch.size_bytes
        self._enter(stretch)

    def remove(self, stretch: Stretch) -> None:
        self.size_bytes -= stretch.size_bytes
        self._make_void(stretch)

    def adopt(self, head: Stretch) -> None:
        """Gives the head that has been cut off a stretch the same place and retention."""
        if head.entry:
            self._enter(head)
        if head.retained_until_ns:
            self._watch(head)

    def next_to_go(self, most_bytes: int) -> tuple[Stretch, int] | None:
        """The oldest, and how many of its last blocks must go for the rest to fit `most_bytes`.

        Blocks that take no room go with the one before.
        """
        heap = self._heap
        while heap and not _is_valid(heap[0]):
            heappop(heap)
            self._void -= 1
        if not heap:
            return None
        oldest = heap[0].stretch
        excess = self.size_bytes - most_bytes
        if excess <= 0 and (oldest.block_bytes or oldest.last_bytes):
            return None
        if not oldest.block_bytes:
            return oldest, len(oldest.blocks)
        blocks = -((oldest.last_bytes - excess) // oldest.block_bytes)
        return oldest, min(max(blocks, 1), len(oldest.blocks))

    def remove_tail(self, stretch: Stretch, blocks: int) -> None:
        """Cuts a stretch down to its last blocks, and removes it. The rest stays as another."""
        if blocks < len(stretch.blocks):
            stretch.node.head_until(stretch.node.end - blocks)
        self.remove(stretch)
        stretch.retained_until_ns = 0

    def shorten(self, stretch: Stretch, blocks: int) -> Blocks:
        """Takes the last blocks off a stretch that is its node's only use, and returns them."""
        self.size_bytes -= blocks * stretch.block_bytes + stretch.last_bytes
        stretch.last_bytes = 0
        stretch.node.shorten(blocks)
        tail = stretch.blocks[-blocks:]
        del stretch.blocks[-blocks:]
        return tail

    def retain(self, stretch: Stretch, until_ns: int) -> None:
        """Until then it goes after all others, whether or not it is held now."""
        if not stretch.retained_until_ns:
            self._set_retention(stretch, until_ns)
            self._watch(stretch)
        elif until_ns > stretch.retained_until_ns:
            stretch.retained_until_ns = until_ns  # which is seen when the earlier time comes

    def end_retentions(self, now: int) -> None:
        """A stretch whose time is up takes the place that it would have had anyway."""
        retentions = self._retentions
        while retentions and retentions[0].until_ns <= now:
            stretch = heappop(retentions).stretch
            if stretch.retained_until_ns > now:
                self._watch(stretch)
            else:
                self._set_retention(stretch, 0)
        self.retention_end_ns = retentions[0].until_ns if retentions else NEVER

    def _enter(self, stretch: Stretch) -> None:
        is_retained = stretch.retained_until_ns > 0
        ticket = next(self._tickets)
        stretch.entry = _Entry(is_retained, stretch.freed, -stretch.node.end, ticket, stretch)
        heappush(self._heap, stretch.entry)

    def _make_void(self, stretch: Stretch) -> None:
        stretch.entry = None
        self._void += 1
        if 2 * self._void > len(self._heap) + SPARE_ENTRIES:
            self._heap[:] = filter(_is_valid, self._heap)
            heapify(self._heap)
            self._void = 0

    def _set_retention(self, stretch: Stretch, until_ns: int) -> None:
        stretch.retained_until_ns = until_ns
        if stretch.entry:
            self._make_void(stretch)
            self._enter(stretch)

    def _watch(self, stretch: Stretch) -> None:
        until_ns = stretch.retained_until_ns
        if until_ns == NEVER:
            return
        retentions = self._retentions
        if len(retentions) > self._most_retentions:
            retentions[:] = [each for each in retentions if each.stretch.retained_until_ns]
            heapify(retentions)
            self._most_retentions = 2 * len(retentions) + SPARE_ENTRIES
        heappush(retentions, _Retention(until_ns, next(self._tickets), stretch))
        self.retention_end_ns = retentions[0].until_ns


def _is_valid(entry: _Entry) -> bool:
    return entry.stretch.entry is entry
