"""A pool of block numbers, some of which can be found again by the content that they hold."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable


class BlockPool:
    """Reuses blocks in vLLM's order: those that cache nothing, then the least recently freed.

    Only a block with a key can be shared, so only those are reference counted. That keeps taking
    and releasing to bulk list operations on workloads that share nothing.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self.free = total  # cached blocks that nobody holds count as free

        # The blocks that nobody holds, in the order in which they are taken.
        self._empty: list[int] = []
        self._never_used = range(total)
        self._evictable: OrderedDict[int, None] = OrderedDict()

        self._block_of: dict[Hashable, int] = {}
        self._duplicates: dict[Hashable, list[int]] = {}  # more blocks with a key, oldest first
        self._key_of: dict[int, Hashable] = {}
        self._holders: dict[int, int] = {}  # of the blocks that have a key and are in use

    def take(self, count: int) -> list[int]:
        """Hands out blocks to be overwritten. The caller has checked that enough are free."""
        self.set_aside(count)
        return self.collect(count)

    def set_aside(self, count: int) -> None:
        """Takes blocks, evicting what it must, but leaves their numbers to a later `collect`."""
        self.free -= count
        while len(self._evictable) > self.free:
            block, _ = self._evictable.popitem(last=False)
            if block in self._key_of:
                self._forget(block)
            self._empty.append(block)

    def collect(self, count: int) -> list[int]:
        """Hands out one or more of the blocks that were set aside."""
        blocks = self._empty[-count:]
        del self._empty[-count:]
        missing = count - len(blocks)
        if missing:
            blocks += self._never_used[:missing]
            self._never_used = self._never_used[missing:]
        return blocks

    def release(self, blocks: list[int], full: int = 0) -> None:
        """Frees a table whose first `full` blocks hold content. The rest must have no keys.

        The tail is evicted first, so that a prefix outlives its continuations. A full block with
        no key still takes its turn: on a real server it would hold something that pushes older
        prefixes out.
        """
        if not self._key_of:
            full = 0  # nothing can be found, so the order does not matter
        self._empty += blocks[full:]
        self.free += len(blocks) - full
        for block in reversed(blocks[:full]):
            others = self._holders.pop(block, 1) - 1
            if others:
                self._holders[block] = others
            else:
                self._evictable[block] = None
                self.free += 1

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
        blocks = []
        for key in keys:
            block = self._block_of.get(key)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def share(self, blocks: list[int]) -> None:
        """Becomes a holder of blocks that `find` returned."""
        for block in blocks:
            if block in self._holders:
                self._holders[block] += 1
            else:
                self._holders[block] = 1
                del self._evictable[block]
                self.free -= 1

    def holders(self, block: int) -> int:
        """How many tables hold a block that has a key or is in use."""
        if block in self._key_of:
            return self._holders.get(block, 0)
        return 1

    def is_cached(self, block: int) -> bool:
        return block in self._key_of

    def free_blocks(self) -> list[int]:
        """Every free block, and any that are set aside. It is slow, and meant for checks."""
        return [*self._empty, *self._never_used, *self._evictable]

    def _forget(self, block: int) -> None:
        """Takes a block's key away. The oldest other block with that key is found from now on."""
        key = self._key_of.pop(block)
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
