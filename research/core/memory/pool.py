"""A pool of blocks, some of which can be found again by the content that they hold."""

from collections.abc import Callable

from research.core.blocks import BlockNumbers, Blocks
from research.core.memory.eviction import EvictionOrder
from research.core.memory.sharing import published_stretches
from research.core.prefixes.content import Content
from research.core.prefixes.tree import Node, Stretch
from research.core.sequence import Sequence


class BlockPool:
    """Implements `Pool`.

    It reuses blocks in vLLM's order: those that cache nothing, then the least recently freed.
    Blocks that a policy has retained come after all of those.

    Only published blocks can be shared, so only their stretches count holders. Room is counted in
    bytes, because windows and states draw on it too.
    """

    def __init__(
        self, total: int, block_bytes: int, spill: Callable[[Stretch], None] | None = None
    ) -> None:
        """`spill` is told of content that leaves the pool, before its blocks are used again."""
        self.total = total
        self.free = total  # cached blocks that nobody holds count as free
        self.block_bytes = block_bytes
        self.root = Node()
        self.numbers = BlockNumbers()
        self.unheld = EvictionOrder()
        self.collect = self.numbers.collect
        self.end_retentions = self.unheld.end_retentions
        self._spill = spill

    @property
    def retention_end_ns(self) -> int:
        return self.unheld.retention_end_ns

    def set_aside(self, size_bytes: int) -> None:
        self.free -= size_bytes
        if self.unheld.size_bytes > self.free:
            self._evict()

    def give_back(self, size_bytes: int) -> None:
        """Frees room that was set aside for something other than blocks."""
        self.free += size_bytes

    def discard(self, blocks: Blocks) -> None:
        """Frees blocks that were never published, and keeps nothing of them."""
        self.numbers.empty += blocks
        self.free += len(blocks) * self.block_bytes

    def share(self, sequence: Sequence, path: list[Node]) -> None:
        """Starts a table with the blocks of these nodes, which must all be here."""
        for node in path:
            stretch = node.oldest_copy()
            if not stretch.holders:
                self.unheld.remove(stretch)
                self.free -= len(stretch.blocks) * self.block_bytes
            stretch.holders += 1
            sequence.blocks += stretch.blocks
            sequence.last_published = node

    def publish(self, sequence: Sequence, content: Content, count: int) -> None:
        """Lets the first `count` blocks of a table be found."""
        if count <= sequence.published:
            return
        last = sequence.last_published
        if last is not None and count <= content.shareable and self._can_lengthen(last):
            last.oldest_copy().blocks += sequence.blocks[last.end : count]
            last.values += content.values[content.grid.span(last.end, count)]
            last.end = count
            return
        for node in (last or self.root).make_path(content, count):
            stretch = self._hold(node, sequence.blocks)
            stretch.outgrown = 1 if sequence.window_blocks else 0
            sequence.last_published = node

    def retract(self, sequence: Sequence, count: int) -> None:
        """Undoes `publish` past `count` blocks, none of which may have been shared since."""
        while sequence.published > count:
            stretch = next(published_stretches(sequence))
            node = stretch.node
            if node.start < count:
                node.head_until(count)
            sequence.last_published = node.parent if node.start else None
            del node.on_device[stretch.blocks[0]]
            node.prune()

    def release(self, sequence: Sequence, full: int, beside_each: int, beside_last: int) -> None:
        """Frees a table whose first `full` blocks hold content.

        The tail is evicted first, so that a prefix outlives its continuations. A full block that is
        not published still takes its turn: on a real server it would hold something that pushes
        older prefixes out.

        Of the bytes that were given back, `beside_each` stay in the cache with each full block,
        and `beside_last` more with the last.
        """
        if not self.root.children and not self._spill:
            self.discard(sequence.blocks)  # nothing can be found, so the order does not matter
            return
        full = max(full, sequence.published)
        self.discard(sequence.blocks[full:])
        stretches = list(published_stretches(sequence))
        if full > sequence.published:
            stretches.insert(0, self._hold(Node(sequence.published, full), sequence.blocks))
        for stretch in stretches:
            stretch.holders -= 1
            if not stretch.holders:
                stretch.block_bytes = self.block_bytes + beside_each
                stretch.last_bytes = beside_last if stretch.node.end == full else 0
                self.unheld.add(stretch)
                self.free += len(stretch.blocks) * self.block_bytes

    def retain(self, content: Content, count: int, until_ns: int) -> None:
        """Until then, evicts the first `count` blocks that a hit would get after all others."""
        for node in self.root.make_path(content, count):
            self.unheld.retain(node.oldest_copy(), until_ns)

    def _hold(self, node: Node, table: Blocks) -> Stretch:
        """Makes a table's own blocks a copy of a node."""
        blocks = table[node.start : node.end]
        stretch = Stretch(node, blocks, self.unheld.adopt, holders=1)
        node.on_device[blocks[0]] = stretch
        return stretch

    def _can_lengthen(self, node: Node) -> bool:
        """A prompt that comes in chunks then stays one stretch."""
        if not node.is_lone_leaf():
            return False
        stretch = node.oldest_copy()
        return stretch.holders == 1 and not stretch.retained_until_ns

    def _evict(self) -> None:
        while victim := self.unheld.next_to_go(self.free):
            stretch, blocks = victim
            node = stretch.node
            if blocks < len(stretch.blocks) and node.is_lone_leaf() and not self._spill:
                self.numbers.empty += self.unheld.shorten(stretch, blocks)  # quicker than a cut
                return
            self.unheld.remove_tail(stretch, blocks)
            del node.on_device[stretch.blocks[0]]
            if self._spill and not node.on_device:
                self._spill(stretch)
            node.prune()
            self.numbers.empty += stretch.blocks
