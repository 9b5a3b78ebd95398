"""The prefix cache's second tier: what the device has evicted, kept in host memory."""

from collections.abc import Callable

from msgspec.structs import replace

from research.core.blocks import BlockNumbers, Blocks, no_blocks
from research.core.limits import Limits
from research.core.memory.eviction import EvictionOrder
from research.core.prefixes.tree import Node, Stretch
from research.core.step import Copy


class HostCache:
    """Blocks move here as they are evicted, and back on a hit. The oldest is dropped first.

    No step waits for the copies out, since real servers make those in the background.
    """

    def __init__(self, limits: Limits, add_copy: Callable[[Copy], None]) -> None:
        self.total = limits.host_cache_blocks * limits.block_bytes
        self.numbers = BlockNumbers()
        self.stored = EvictionOrder()
        self._limits = limits
        self._add_copy = add_copy
        self._taken_bytes = 0

    def store(self, evicted: Stretch) -> None:
        """Takes in blocks that the device is about to reuse."""
        node = evicted.node
        if node.on_host is not None:
            self.stored.remove(node.on_host)
            self.stored.add(node.on_host)
            return
        room = self.total - self._taken_bytes
        if evicted.size_bytes <= room:
            self._copy_in(evicted, others_bytes=room - evicted.size_bytes)
            return
        # Its tail would push out all that is here, and then be pushed out by its head.
        fitting = room // evicted.block_bytes if evicted.block_bytes else 0
        fitting = min(fitting, len(evicted.blocks) - 1)
        if fitting:
            head = node.head_until(node.start + fitting)
            blocks = evicted.blocks[:fitting]
            self._copy_in(replace(evicted, node=head, blocks=blocks, last_bytes=0), others_bytes=0)
        else:
            self._shrink_to(0)

    def take(self, nodes: list[Node]) -> Blocks:
        """Takes out the blocks of consecutive nodes. They keep their room until `load`."""
        blocks = no_blocks()
        for node in nodes:
            assert node.on_host is not None
            blocks += node.on_host.blocks
            self._taken_bytes += node.on_host.size_bytes
            self.stored.remove(node.on_host)
            node.on_host = None
        nodes[-1].prune()
        return blocks

    def load(self, taken: Blocks, into: Blocks) -> None:
        """Copies blocks back to the device, and frees them here."""
        size_blocks = self._limits.stored_blocks(len(taken))
        self._add_copy(Copy(False, into, taken, size_blocks, of_cache=True))
        self.numbers.empty += taken
        self._taken_bytes = 0

    def _copy_in(self, evicted: Stretch, others_bytes: int) -> None:
        """Stores a stretch, once all that is here has shrunk to `others_bytes`."""
        stretch = replace(evicted, on_split=self.stored.adopt, retained_until_ns=0)
        stretch.node.on_host = stretch  # first, so that making room cannot prune the node
        self._shrink_to(others_bytes)
        stretch.blocks = self.numbers.collect(len(evicted.blocks))
        self._add_copy(Copy(True, evicted.blocks, stretch.blocks[:], of_cache=True))
        self.stored.add(stretch)
        if not self.stored.size_bytes:
            self._shrink_to(0)  # it takes no room, and the state that it goes with has gone

    def _shrink_to(self, most_bytes: int) -> None:
        while victim := self.stored.next_to_go(most_bytes):
            stretch, blocks = victim
            self.stored.remove_tail(stretch, blocks)
            stretch.node.on_host = None
            stretch.node.prune()
            self.numbers.empty += stretch.blocks
