"""A pool of block numbers, some of which can be found again by the content that they hold."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from heapq import heappop, heappush
from itertools import takewhile

from research.clock import NEVER

Evicted = tuple[int, Hashable | None, int]  # a block, its key if it has one, and the bytes it kept


class BlockPool:
    """Implements `Pool`.

    It reuses blocks in vLLM's order: those that cache nothing, then the least recently freed.
    Blocks that a policy has retained come after all of those.

    Only a block with a key can be shared, so only those are reference counted. That keeps taking
    and releasing to bulk list operations on workloads that share nothing.

    Room is counted in bytes, because windows and states draw on it too.
    """

    def __init__(
        self, total: int, block_bytes: int, spill: Callable[[list[Evicted]], None] | None = None
    ) -> None:
        """`spill` is told of the blocks that are evicted, before they are handed out again."""
        self._spill = spill
        self.total = total
        self.free = total  # cached blocks that nobody holds count as free
        self.block_bytes = block_bytes
        self.numbered = 0  # blocks that have ever been handed out

        # The blocks that nobody holds, in the order in which they are taken.
        self._empty: list[int] = []
        self._evictable: OrderedDict[int, int] = OrderedDict()  # each with the bytes that it keeps
        self._spared: OrderedDict[int, int] = OrderedDict()  # retained, and so passed over there
        self._evictable_bytes = 0  # of both

        self._retained_until: dict[int, int] = {}
        self._retentions: list[tuple[int, list[int]]] = []  # a heap, by when each ends

        self._block_of: dict[Hashable, int] = {}
        self._duplicates: dict[Hashable, list[int]] = {}  # more blocks with a key, oldest first
        self._key_of: dict[int, Hashable] = {}
        self._holders: dict[int, int] = {}  # of the blocks that have a key and are in use

    def set_aside(self, size_bytes: int) -> None:
        self.free -= size_bytes
        if self._evictable_bytes > self.free:
            self._evict()

    def give_back(self, size_bytes: int) -> None:
        """Frees room that was set aside for something other than blocks."""
        self.free += size_bytes

    def collect(self, count: int) -> list[int]:
        """`count` must be 1 or more."""
        blocks = self._empty[-count:]
        del self._empty[-count:]
        missing = count - len(blocks)
        if missing:
            blocks += range(self.numbered, self.numbered + missing)
            self.numbered += missing
        return blocks

    def release(
        self, blocks: list[int], full: int = 0, *, beside_each: int = 0, beside_last: int = 0
    ) -> None:
        """Frees a table whose first `full` blocks hold content. The rest must have no keys.

        The tail is evicted first, so that a prefix outlives its continuations. A full block with
        no key still takes its turn: on a real server it would hold something that pushes older
        prefixes out.

        Of the bytes that were given back, `beside_each` stay in the cache with each full block,
        and `beside_last` more with the last.
        """
        if not self._key_of and not self._spill:
            full = 0  # nothing can be found, so the order does not matter
        self._empty += blocks[full:]
        evictable_before = len(self._evictable)
        kept_bytes = self.block_bytes + beside_each
        for block in reversed(blocks[:full]):
            others = self._holders.pop(block, 1) - 1
            if others:
                self._holders[block] = others
            else:
                self._evictable[block] = kept_bytes
        cached = len(self._evictable) - evictable_before
        self.free += (len(blocks) - full + cached) * self.block_bytes
        self._evictable_bytes += cached * kept_bytes
        if cached and blocks[full - 1] in self._evictable:
            self._evictable[blocks[full - 1]] += beside_last
            self._evictable_bytes += beside_last

    def publish(self, block: int, key: Hashable) -> None:
        """Names the content of a block that one table holds, so that `find` can return it."""
        self._key_of[block] = key
        self._holders[block] = 1
        if self._block_of.setdefault(key, block) != block:
            self._duplicates.setdefault(key, []).append(block)

    def retract(self, block: int) -> None:
        """Undoes `publish`, for a block that has not been shared since."""
        self._forget(block)
        del self._holders[block]

    def find(self, keys: Iterable[Hashable]) -> list[int]:
        """The blocks that hold the keys, up to the first miss."""
        found = takewhile(self._block_of.__contains__, keys)
        return list(map(self._block_of.__getitem__, found))

    def share(self, blocks: list[int]) -> None:
        """Becomes a holder of blocks that `find` returned."""
        for block in blocks:
            if block in self._holders:
                self._holders[block] += 1
            else:
                self._holders[block] = 1
                unheld = self._spared if block in self._spared else self._evictable
                self._evictable_bytes -= unheld.pop(block)
                self.free -= self.block_bytes

    def retain(self, blocks: list[int], until_ns: int) -> None:
        """Until then, has blocks that `find` returned evicted only after all others."""
        retained_until = self._retained_until
        for block in blocks:
            retained_until[block] = max(until_ns, retained_until.get(block, 0))
        if until_ns < NEVER:
            heappush(self._retentions, (until_ns, blocks))

    @property
    def retention_end_ns(self) -> int:
        return self._retentions[0][0] if self._retentions else NEVER

    def end_retentions(self, now: int) -> None:
        """A block whose time is up takes the place in the order that it would have had anyway."""
        while self._retentions and self._retentions[0][0] <= now:
            _, blocks = heappop(self._retentions)
            ended = [block for block in blocks if self._retained_until.get(block, NEVER) <= now]
            for block in ended:
                del self._retained_until[block]
            if not self._spared.keys().isdisjoint(ended):
                self._put_back_spared()

    def holders(self, block: int) -> int:
        """How many tables hold a block that has a key or is in use."""
        if block in self._key_of:
            return self._holders.get(block, 0)
        return 1

    def count_held(self, blocks: list[int]) -> int:
        """How many of the blocks that `find` returned are in someone's table."""
        return sum(map(self._holders.__contains__, blocks))

    def is_cached(self, block: int) -> bool:
        return block in self._key_of

    def free_blocks(self) -> list[int]:
        """Every numbered block that nobody holds. It is slow, and meant for checks."""
        return [*self._empty, *self._spared, *self._evictable]

    def _evict(self) -> None:
        """Shrinks the cache to what is free. Blocks that take no room go with the one before."""
        excess = self._evictable_bytes - self.free
        evicted: list[Evicted] = []
        while excess > 0 or self._oldest_takes_no_room():
            if not self._evictable:
                block, kept_bytes = self._spared.popitem(last=False)
            else:
                block, kept_bytes = self._evictable.popitem(last=False)
                if block in self._retained_until:
                    self._spared[block] = kept_bytes
                    continue
            excess -= kept_bytes
            key = self._key_of.get(block)
            if key is not None:
                self._forget(block)
            if self._spill and key not in self._block_of:
                evicted.append((block, key, kept_bytes))
            self._empty.append(block)
        self._evictable_bytes = self.free + excess
        if self._spill:
            self._spill(evicted)

    def _oldest_takes_no_room(self) -> bool:
        unheld = self._evictable or self._spared
        return next(iter(unheld.values()), None) == 0

    def _put_back_spared(self) -> None:
        """They are older than any that has not been passed over, so they go to the front."""
        while self._spared:
            block, kept_bytes = self._spared.popitem()
            self._evictable[block] = kept_bytes
            self._evictable.move_to_end(block, last=False)

    def _forget(self, block: int) -> None:
        """Takes a block's key away. The oldest other block with that key is found from now on."""
        key = self._key_of.pop(block)
        self._retained_until.pop(block, None)
        duplicates = self._duplicates.get(key)
        if duplicates is None:
            del self._block_of[key]
            return
        if self._block_of[key] == block:
            self._block_of[key] = duplicates.pop(0)
        else:
            duplicates.remove(block)
        if not duplicates:
            del self._duplicates[key]
