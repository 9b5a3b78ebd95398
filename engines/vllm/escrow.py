"""Blocks of vLLM's pool that a plan has promised, and that vLLM has yet to allocate."""

from typing import Any

from research.clock import NEVER
from research.core import Blocks, no_blocks


class Escrow:
    """Implements the core's `Pool`, in which a byte is one token's slot in every layer.

    The blocks are really taken, so the cached prefixes that they push out are gone before the next
    lookup. A block that is given back caches nothing, so vLLM hands it out before any that does.
    """

    retention_end_ns = NEVER

    def __init__(self, pool: Any, slots_per_block: float) -> None:
        self.promised = 0
        self.slots_per_block = slots_per_block
        self._pool = pool
        self._held: list[Any] = []

    @property
    def free_blocks(self) -> int:
        return int(self._pool.get_num_free_blocks() + len(self._held) - self.promised)

    @property
    def free(self) -> int:
        return max(int(self.free_blocks * self.slots_per_block), 0)

    def promise(self, blocks: int) -> None:
        """Promises so many more, and takes from the pool whatever it lacks."""
        self.promised += blocks
        missing = min(self.promised - len(self._held), self._pool.get_num_free_blocks())
        if missing > 0:
            self._held += self._pool.get_new_blocks(missing)
        elif missing < 0:
            self.give_back(-missing)

    def cancel(self, blocks: int) -> None:
        """Promises so many fewer. It never takes any, since vLLM may be allocating."""
        self.promised -= blocks
        self.give_back(max(len(self._held) - self.promised, 0))

    def give_back(self, blocks: int) -> None:
        """Lets vLLM have up to this many. The next `promise` makes up for those still owed."""
        kept = max(len(self._held) - blocks, 0)
        self._pool.free_blocks(self._held[kept:])
        del self._held[kept:]

    def set_aside(self, size_bytes: int) -> None:
        self.promise(round(size_bytes / self.slots_per_block))

    def collect(self, count: int) -> Blocks:
        blocks = no_blocks()
        blocks.extend([0] * count)  # vLLM keeps the numbers, so only the length means anything
        return blocks

    def end_retentions(self, now: int) -> None:
        """Nothing is retained."""
