"""Which stretches a table or a cache hit is made of."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain

from research.core.memory.interface import CacheHit
from research.core.prefixes.tree import Node, Stretch
from research.core.sequence import Sequence


def published_stretches(sequence: Sequence) -> Iterator[Stretch]:
    """Those that make up the published part of a table, from its tail to its head."""
    node = sequence.last_published
    while node is not None and node.end:
        yield node.on_device[sequence.blocks[node.start]]
        node = node.parent


def may_publish_copies(sequence: Sequence) -> bool:
    """Whether the tree might already have the blocks that follow its published ones."""
    if sequence.last_published is None:
        return sequence.content is not None
    return bool(sequence.last_published.children)


def holders_among(sequences: Iterable[Sequence]) -> Counter[Stretch]:
    """How many of these sequences hold each stretch."""
    return Counter(chain.from_iterable(map(published_stretches, sequences)))


def hit_stretches(prefix: CacheHit) -> Iterator[tuple[Stretch, int]]:
    """Those that a hit would share on the device, each with how many of its blocks."""
    if prefix.found:
        path, end = prefix.found
        for node in path:
            if node.start < end:
                yield node.oldest_copy(), min(node.end, end) - node.start


def on_device_until(path: list[Node], end: int) -> int:
    """How many of a path's first `end` blocks are on the device, up to the first that is not."""
    for node in path:
        if not node.on_device:
            return node.start
    return end


def on_host_until(path: list[Node], start: int, end: int) -> int:
    """Where the blocks that follow `start` on the host stop."""
    for node in path:
        if node.end > start and node.on_host is None:
            return max(node.start, start)
    return end
