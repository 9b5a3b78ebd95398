"""Paged KV: a table of blocks for each sequence, over a device pool and a host pool.

A table's blocks are those of the layers that attend to every token, and take no room if there are
none. What windowed and recurrent layers keep comes out of the same pool, beside the table.
"""

from collections.abc import Collection, Iterator

from research.clock import NEVER
from research.core.blocks import Blocks, no_blocks
from research.core.limits import Limits
from research.core.memory.host_cache import HostCache
from research.core.memory.interface import NO_HIT, CacheHit
from research.core.memory.pool import BlockPool
from research.core.memory.sharing import (
    hit_stretches,
    holders_among,
    on_device_until,
    on_host_until,
    published_stretches,
)
from research.core.memory.windows import Windows
from research.core.prefixes.content import Content
from research.core.prefixes.tree import Node, Stretch
from research.core.sequence import Sequence
from research.core.step import Copy, Step


class PagedMemory:
    """Implements `Memory`, which documents it."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.block_size = limits.block_size
        full_block_bytes = limits.block_size * limits.layout.full_bytes
        self.copies: list[Copy] = []
        self.host_cache = HostCache(limits, self.copies.append)
        spill = self.host_cache.store if limits.host_cache_blocks else None
        self.pool = BlockPool(limits.pool_bytes, full_block_bytes, spill)
        self.host = BlockPool(limits.swap_blocks * limits.block_bytes, full_block_bytes)
        self._windows = Windows(limits)
        self._window_block_bytes = limits.block_size * limits.layout.windowed_bytes
        self._state_bytes = limits.layout.state_bytes
        self._blocks_for = limits.blocks_for
        self._caching = limits.prefix_cache

    @property
    def free_tokens(self) -> int:
        return self.pool.free // self.limits.layout.slot_bytes

    def next_block_bytes(self, sequence: Sequence) -> int:
        if sequence.window_blocks:
            return self.pool.block_bytes
        return self.pool.block_bytes + self._window_block_bytes

    def cached_prefix(self, sequence: Sequence, before: Step | None = None) -> CacheHit:
        if not self._caching or sequence.blocks:
            return NO_HIT
        if not (sequence.preemptions or sequence.job.token_ids or sequence.job.hashes):
            return NO_HIT
        most = (sequence.known - 1) // self.block_size  # its last token must run, to yield the next
        path, matched = self.pool.root.match(self._content(sequence), most)
        on_device = on_device_until(path, matched)
        if before is not None:
            on_device = min(on_device, self._written_until(path, before))
        end = on_device
        # One that is swapped out, or on a prefill replica, has a copy of its own to come.
        if on_device < matched and not sequence.computed:
            end = on_host_until(path, on_device, matched)
        host_tokens = (end - on_device) * self.block_size
        return CacheHit(end * self.block_size, host_tokens, (path, on_device))

    def fits(
        self,
        sequence: Sequence,
        slots: int,
        prefix: CacheHit,
        without: Collection[Sequence] = (),
        spare_slots: float = 0,
    ) -> bool:
        pool = self.pool
        spare_bytes = max(spare_slots, 0) * self.limits.layout.slot_bytes
        needed = self._needed_bytes(sequence, slots, prefix, without) + spare_bytes
        if needed <= pool.free:
            return True
        leaving = holders_among(without)
        saved = sum(len(other.blocks) - other.published for other in without)
        for stretch, holders in leaving.items():
            if stretch.holders == holders:
                saved += len(stretch.blocks)
        # A hit saves a block only if someone else goes on holding it. Any other was counted free.
        for stretch, blocks in hit_stretches(prefix):
            if stretch.holders > leaving.get(stretch, 0):
                saved += blocks
        return needed - saved * pool.block_bytes <= pool.free

    def sharing_writes(self, step: Step) -> Collection[Sequence]:
        shared = {stretch for stretch, _ in self._unwritten(step) if stretch.holders > 1}
        if not shared:
            return ()
        return {each for each in step.grants if not shared.isdisjoint(published_stretches(each))}

    def attach(self, sequence: Sequence, slots: int, prefix: CacheHit) -> None:
        shared = (prefix.tokens - prefix.host_tokens) // self.block_size
        path = []
        if shared:
            # Whoever has made way since the hit was found may have cut its nodes.
            path = self.pool.root.make_path(self._content(sequence), shared)
            prefix = CacheHit(prefix.tokens, prefix.host_tokens, (path, shared))
        needed = self._needed_bytes(sequence, slots, prefix) - shared * self.pool.block_bytes
        if prefix.tokens:
            self.pool.share(sequence, path)
            sequence.computed = max(sequence.computed, prefix.tokens)
        if prefix.host_tokens:
            end = prefix.tokens // self.block_size
            last = sequence.last_published or self.pool.root
            # Making room evicts blocks to the host, which must not push these out of it.
            taken = self.host_cache.take(last.make_path(self._content(sequence), end))
            self._grow(sequence, slots, needed)
            self.host_cache.load(taken, into=sequence.blocks[shared:end])
        else:
            self._grow(sequence, slots, needed)
        if sequence.host_blocks:
            missed = slice(shared, len(sequence.host_blocks))
            on_host = sequence.host_blocks[missed]
            if on_host:
                self._copy(sequence.blocks[missed], on_host, to_host=False)
            self._release_host_blocks(sequence)

    def claim(self, sequence: Sequence, slots: int) -> bool:
        if sequence.window_blocks:
            slots = max(slots, sequence.reserved)  # keeps room for the chunks that it has reserved
        elif slots <= len(sequence.blocks) * self.block_size:
            return True
        needed = self._needed_bytes(sequence, slots, NO_HIT)
        if needed > self.pool.free:
            return False
        self._grow(sequence, slots, needed)
        return True

    def publish(self, sequence: Sequence, tokens: int) -> None:
        if self._caching and (sequence.job.token_ids or sequence.job.hashes):
            content = self._content(sequence)
            self.pool.publish(sequence, content, min(content.shareable, tokens // self.block_size))

    def retract(self, sequence: Sequence) -> None:
        self.pool.retract(sequence, sequence.computed // self.block_size)

    def slide(self, sequence: Sequence) -> None:
        held_before = sequence.window_blocks
        self._windows.resize(sequence, max(sequence.computed, sequence.reserved))
        self.pool.give_back((held_before - sequence.window_blocks) * self._window_block_bytes)

    def trim(self, sequence: Sequence, slots: int) -> None:
        kept = self._blocks_for(slots)
        if sequence.window_blocks:
            kept = max(kept, sequence.window_blocks)  # it does not go back into the window
        else:
            self.pool.give_back(len(sequence.blocks[kept:]) * self._window_block_bytes)
        self.pool.discard(sequence.blocks[kept:])
        del sequence.blocks[kept:]

    def swap_out(self, sequence: Sequence) -> bool:
        written = sequence.blocks[: self._blocks_for(sequence.computed)]
        size_bytes = self.limits.bytes_for(sequence.computed)
        if not written or size_bytes > self.host.free:
            return False
        self.host.set_aside(size_bytes)
        sequence.host_blocks = self.host.collect(len(written))
        self._copy(written, sequence.host_blocks, to_host=True)
        return True

    def evict(self, sequence: Sequence, cacheable: int) -> None:
        if self._caching:
            self.pool.publish(sequence, self._content(sequence), cacheable // self.block_size)
        self._release_blocks(sequence, cacheable)

    def release(self, sequence: Sequence) -> None:
        if sequence.blocks:
            self.publish(sequence, sequence.computed)
            self._release_blocks(sequence, sequence.computed)
        if sequence.host_blocks:
            self._release_host_blocks(sequence)
        if sequence.retained_until_ns:
            content = self._content(sequence)
            path, matched = self.pool.root.match(content, content.shareable)
            self.pool.retain(content, on_device_until(path, matched), sequence.retained_until_ns)
        sequence.content = None

    def _needed_bytes(
        self, sequence: Sequence, slots: int, prefix: CacheHit, without: Collection[Sequence] = ()
    ) -> int:
        """What `slots` would take, before any saving on the table's own blocks.

        Hits and those in `without` are allowed for in the windows and the states alone.
        """
        missing = self._blocks_for(slots) - len(sequence.blocks)
        needed = missing * self.pool.block_bytes if missing > 0 else 0
        if self._window_block_bytes:
            windowed = self._windows.needed(sequence, slots, prefix, without)
            needed += windowed * self._window_block_bytes
        if self._state_bytes:
            if not sequence.blocks:
                needed += self._state_bytes
            needed -= len(without) * self._state_bytes
        return needed

    def _grow(self, sequence: Sequence, slots: int, needed_bytes: int) -> None:
        self.pool.set_aside(needed_bytes)  # below 0 if a window shrinks
        missing = self._blocks_for(slots) - len(sequence.blocks)
        if missing > 0:
            sequence.blocks += self.pool.collect(missing)
        if self._window_block_bytes:
            self._windows.resize(sequence, slots)

    def _copy(self, on_device: Blocks, on_host: Blocks, *, to_host: bool) -> None:
        size_blocks = self.limits.stored_blocks(len(on_host))
        self.copies.append(Copy(to_host, on_device, on_host, size_blocks))

    def _content(self, sequence: Sequence) -> Content:
        if sequence.content is None:
            sequence.content = Content(sequence.job, sequence.order, self.block_size)
        if sequence.output_ids:
            sequence.content.add_output(sequence.output_ids)
        return sequence.content

    def _unwritten(self, step: Step) -> Iterator[tuple[Stretch, int]]:
        """What can already be hit, though the step has yet to write it, and from which block."""
        for sequence, grant in step.grants.items():
            written = grant.start // self.block_size
            for stretch in published_stretches(sequence):
                if stretch.node.end <= written:
                    break
                yield stretch, max(written, stretch.node.start)

    def _written_until(self, path: list[Node], step: Step) -> int:
        """The first block that a hit on the path would get unwritten, or else `NEVER`."""
        hit = {node.oldest_copy() for node in path if node.on_device}
        starts = [start for stretch, start in self._unwritten(step) if stretch in hit]
        return min(starts, default=NEVER)

    def _release_blocks(self, sequence: Sequence, tokens: int) -> None:
        """What stays in the prefix cache keeps its last window and its state, to go on from."""
        beside_each = self._window_block_bytes
        beside_last = self._state_bytes
        if sequence.window_blocks:
            beside_each = 0
            beside_last += self.limits.window_blocks() * self._window_block_bytes
        if self._window_block_bytes:
            self.pool.give_back(self._windows.release(sequence) * self._window_block_bytes)
        if self._state_bytes:
            self.pool.give_back(self._state_bytes)
        self.pool.release(sequence, tokens // self.block_size, beside_each, beside_last)
        # A grant in flight still has the old table.
        sequence.blocks = no_blocks()
        sequence.last_published = None

    def _release_host_blocks(self, sequence: Sequence) -> None:
        blocks = sequence.host_blocks
        size_bytes = self.limits.bytes_for(len(blocks) * self.block_size)
        self.host.give_back(size_bytes - len(blocks) * self.host.block_bytes)
        self.host.discard(blocks)
        sequence.host_blocks = no_blocks()
