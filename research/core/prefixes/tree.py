"""The tree's nodes, each a stretch of content, and the blocks that hold them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from research.core.blocks import Blocks
from research.core.prefixes.content import Content, Grid


class Stretch(Struct, eq=False):
    """The blocks that hold one node's content. They are held, freed and retained together."""

    node: Node
    blocks: Blocks
    on_split: Callable[[Stretch], None]  # is given each head that is cut off it
    holders: int = 0  # tables that have it
    outgrown: int = 0  # those of them that have outgrown their window
    retained_until_ns: int = 0

    # While nobody holds it: the room that it keeps in the cache, and its place in `EvictionOrder`.
    block_bytes: int = 0
    last_bytes: int = 0  # more, with its last block
    freed: int = 0
    entry: Any = None

    @property
    def size_bytes(self) -> int:
        return len(self.blocks) * self.block_bytes + self.last_bytes

    def split(self, head_node: Node) -> Stretch:
        """Keeps its tail, and returns the head that is now this node's."""
        head = replace(self, node=head_node, last_bytes=0)
        length = head_node.end - head_node.start
        self.blocks = head.blocks[length:]
        del head.blocks[length:]
        self.on_split(head)
        return head


class Node(Struct, eq=False):
    """The blocks from `start` to `end` of every table whose content leads here.

    A root has none. A node that is cut in two stays the tail, so its `end` does not change.
    """

    start: int = 0
    end: int = 0
    parent: Node | None = None
    key: Hashable = None  # among its parent's children
    grid: Grid | None = None  # None if its content is unknown, and it has no values
    values: list[int] = field(default_factory=list)
    children: dict[Hashable, Node] = field(default_factory=dict)
    # Requests that compute the same content each have a copy. By first block, the oldest first.
    on_device: dict[int, Stretch] = field(default_factory=dict)
    on_host: Stretch | None = None

    def __repr__(self) -> str:
        return f"Node({self.start}, {self.end})"  # its fields lead to the whole tree

    def oldest_copy(self) -> Stretch:
        """The one that a hit gets, as in vLLM."""
        return next(iter(self.on_device.values()))

    def is_lone_leaf(self) -> bool:
        """Whether nothing but its one copy on the device depends on where it ends."""
        return len(self.on_device) == 1 and not self.children and self.on_host is None

    def match(self, content: Content, most: int) -> tuple[list[Node], int]:
        """On a root: the nodes that some content runs through, and for how many blocks in all."""
        path = []
        node = self
        end = 0
        while end == node.end and end < most:
            child = node.children.get(content.key(end))
            if child is None:
                break
            path.append(child)
            node = child
            end = child._shared_until(content)
        return path, min(end, most)

    def make_path(self, content: Content, end: int) -> list[Node]:
        """The nodes after this one, cut or added so that they hold the content up to `end`."""
        path = []
        node = self
        while node.end < end:
            child = node.children.get(content.key(node.end))
            if child is None:
                node = node._add_child(content, end)
            else:
                node = child.head_until(min(end, child._shared_until(content)))
            path.append(node)
        return path

    def head_until(self, end: int) -> Node:
        """The node from `start` to `end`: this one, or a new parent that is cut off it."""
        if end == self.end:
            return self
        head = Node(self.start, end, self.parent, self.key, self.grid, self.values)
        if self.parent is not None:
            self.parent.children[self.key] = head
        if self.grid is not None:
            kept = _length(self.grid.span(self.start, end))
            self.values = head.values[kept:]
            del head.values[kept:]
            self.key = (self.grid, *self.values[: _length(self.grid.span(end, end + 1))])
        self.start = end
        self.parent = head
        head.children[self.key] = self

        head.on_device = {first: tail.split(head) for first, tail in self.on_device.items()}
        self.on_device = {tail.blocks[0]: tail for tail in self.on_device.values()}
        if self.on_host is not None:
            head.on_host = self.on_host.split(head)
        return head

    def shorten(self, blocks: int) -> None:
        """Forgets the content of a leaf's last blocks."""
        self.end -= blocks
        if self.grid is not None:
            del self.values[_length(self.grid.span(self.start, self.end)) :]

    def prune(self) -> None:
        """Takes it out of the tree if it has no blocks and leads to none, and then its parent."""
        node = self
        while node.parent and not (node.on_device or node.children or node.on_host):
            parent = node.parent
            del parent.children[node.key]
            node.parent = None
            node = parent

    def _shared_until(self, content: Content) -> int:
        """Where it parts from some content whose key has led to it."""
        if self.grid is None:
            return self.end
        return content.agrees_until(self.start, self.end, self.values)

    def _add_child(self, content: Content, end: int) -> Node:
        """Known and unknown content never share a node."""
        child = Node(self.end, end, self, content.key(self.end))
        if self.end < content.shareable:
            child.end = min(end, content.shareable)
            child.grid = content.grid
            child.values = content.values[content.grid.span(child.start, child.end)]
        self.children[child.key] = child
        return child


def _length(span: slice) -> int:
    return int(span.stop - span.start)
