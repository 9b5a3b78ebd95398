"""A pool of block numbers, some of which can be found again by the content they hold."""

from collections import Counter, deque
from collections.abc import Hashable, Iterable
from itertools import repeat, starmap


class BlockPool:
    """Free blocks are reused least recently freed first, and keep their content until then.

    Only a block with a key can be shared, so only those are reference counted. That keeps taking
    and releasing to bulk list operations on workloads that share nothing.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self.free = total  # cached blocks that nobody holds count as free
        self._never_used = range(total)
        self._freed: deque[int] = deque()
        self._rescued: Counter[int] = (
            Counter()
        )  # entries of `_freed` to skip: a hit took the block back
        self._block_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}
        self._holders: dict[int, int] = {}  # of blocks that have a key and are in use

    def take(self, count: int) -> list[int]:
        """Hands out blocks to be overwritten. The caller has checked that enough are free."""
        self.free -= count
        oldest = self._evict_oldest if self._key_of else self._freed.popleft
        if not self._never_used:
            return [*starmap(oldest, repeat((), count))]
        fresh, self._never_used = self._never_used[:count], self._never_used[count:]
        return [*fresh, *starmap(oldest, repeat((), count - len(fresh)))]

    def release(self, blocks: list[int]) -> None:
        """Frees a table tail first, so that a prefix outlives its continuations."""
        if self._holders:
            blocks = [block for block in blocks if self._drop_holder(block)]
        self._freed.extend(reversed(blocks))
        self.free += len(blocks)

    def publish(self, block: int, key: Hashable) -> None:
        """Names the content of a full block in use. If another block has that content, it stays the one to be found."""
        if key not in self._block_of and block not in self._key_of:
            self._block_of[key] = block
            self._key_of[block] = key
            self._holders[block] = 1

    def find(self, keys: Iterable[Hashable]) -> list[int]:
        """The blocks that hold the keys, up to the first miss."""
        blocks = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def share(self, blocks: list[int]) -> None:
        """Becomes a holder of blocks that `find` returned."""
        for block in blocks:
            if block not in self._holders:
                self._rescued[block] += 1
                self.free -= 1
            self._holders[block] = self._holders.get(block, 0) + 1

    def holders(self, block: int) -> int:
        """How many tables hold a block that has a key or is in use."""
        return self._holders.get(block, 0) if block in self._key_of else 1

    def free_blocks(self) -> list[int]:
        """Every free block. Slow: for checks."""
        entries = Counter(self._freed)
        entries.subtract(self._rescued)
        return [*self._never_used, *entries.elements()]

    def is_cached(self, block: int) -> bool:
        return block in self._key_of

    def _evict_oldest(self) -> int:
        while (block := self._freed.popleft()) in self._rescued:
            self._rescued[block] -= 1
            if not self._rescued[block]:
                self._rescued.pop(block)
        if block in self._key_of:
            del self._block_of[self._key_of.pop(block)]
        return block

    def _drop_holder(self, block: int) -> bool:
        """Returns whether that was the last."""
        others = self._holders.pop(block, 1) - 1
        if others:
            self._holders[block] = others
        return not others
