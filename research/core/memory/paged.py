"""Paged KV: a table of blocks for each sequence, over a device pool and a host pool."""

from collections import Counter
from collections.abc import Collection
from itertools import islice, takewhile

from research.core.limits import Limits
from research.core.memory.interface import NO_HIT, CacheHit
from research.core.memory.keys import block_keys, shareable_blocks
from research.core.memory.pool import BlockPool
from research.core.sequence import Sequence
from research.core.step import Copy, Step


class PagedMemory:
    """Implements `Memory`, which documents it."""

    def __init__(self, limits: Limits) -> None:
        self.block_size = limits.block_size
        self.pool = BlockPool(limits.blocks)
        self.host = BlockPool(limits.swap_blocks)
        self._blocks_for = limits.blocks_for
        self._caching = limits.prefix_cache

    @property
    def free_tokens(self) -> int:
        return self.pool.free * self.block_size

    def cached_prefix(self, sequence: Sequence, before: Step | None = None) -> CacheHit:
        if not self._caching or sequence.blocks:
            return NO_HIT
        # Its last token must run, to yield the next.
        count = (sequence.known - 1) // self.block_size
        if not sequence.preemptions:
            count = min(count, shareable_blocks(sequence, self.block_size))
        if not count:
            return NO_HIT
        keys = block_keys(sequence, count, self.block_size)
        hits = self.pool.find(islice(keys, count))
        if before is not None:
            unwritten = self._published_by(before)
            hits = list(takewhile(lambda block: block not in unwritten, hits))
        return CacheHit(len(hits) * self.block_size, hits)

    def fits(
        self, sequence: Sequence, slots: int, prefix: CacheHit, without: Collection[Sequence] = ()
    ) -> bool:
        pool = self.pool
        needed = self._blocks_for(slots) - len(sequence.blocks)
        if needed <= pool.free:
            return True
        released = Counter(block for other in without for block in other.blocks)
        freed = [block for block, count in released.items() if pool.holders(block) == count]
        # A hit saves a block only if someone else goes on holding it. Any other was counted free.
        held = [block for block in prefix.blocks if pool.holders(block) > released.get(block, 0)]
        return needed - len(held) <= pool.free + len(freed)

    def spare_slots(self, sequence: Sequence) -> int:
        return (len(sequence.blocks) + self.pool.free) * self.block_size - sequence.known

    def sharing_writes(self, step: Step) -> Collection[Sequence]:
        shared = {block for block in self._published_by(step) if self.pool.holders(block) > 1}
        if not shared:
            return ()
        return {sequence for sequence in step.grants if not shared.isdisjoint(sequence.blocks)}

    def attach(self, sequence: Sequence, slots: int, prefix: CacheHit, step: Step) -> None:
        if prefix.blocks:
            self.pool.share(prefix.blocks)
            sequence.blocks += prefix.blocks
            sequence.published = len(prefix.blocks)
            sequence.computed = max(sequence.computed, prefix.tokens)
        self.claim(sequence, slots)
        if sequence.host_blocks:
            missed = slice(len(prefix.blocks), len(sequence.host_blocks))
            on_host = sequence.host_blocks[missed]
            if on_host:
                step.copies.append(
                    Copy(to_host=False, device_blocks=sequence.blocks[missed], host_blocks=on_host)
                )
            self._release_host_blocks(sequence)

    def claim(self, sequence: Sequence, slots: int) -> bool:
        if slots <= len(sequence.blocks) * self.block_size:
            return True
        missing = self._blocks_for(slots) - len(sequence.blocks)
        if missing > self.pool.free:
            return False
        sequence.blocks += self.pool.take(missing)
        return True

    def publish(self, sequence: Sequence, tokens: int) -> None:
        if sequence.job.token_ids or sequence.job.hashes:
            shareable = shareable_blocks(sequence, self.block_size)
            self._publish_blocks(sequence, min(shareable, tokens // self.block_size))

    def retract(self, sequence: Sequence) -> None:
        written = sequence.computed // self.block_size
        while sequence.published > written:
            sequence.published -= 1
            self.pool.retract(sequence.blocks[sequence.published])

    def trim(self, sequence: Sequence, slots: int) -> None:
        kept = self._blocks_for(slots)
        self.pool.release(sequence.blocks[kept:])
        del sequence.blocks[kept:]

    def swap_out(self, sequence: Sequence, step: Step) -> bool:
        written = sequence.blocks[: self._blocks_for(sequence.computed)]
        if not 0 < len(written) <= self.host.free:
            return False
        sequence.host_blocks = self.host.take(len(written))
        step.copies.append(
            Copy(to_host=True, device_blocks=written, host_blocks=sequence.host_blocks)
        )
        return True

    def evict(self, sequence: Sequence, cacheable: int) -> None:
        self._publish_blocks(sequence, cacheable // self.block_size)
        self._release_blocks(sequence, cacheable)

    def release(self, sequence: Sequence) -> None:
        if sequence.blocks:
            self.publish(sequence, sequence.computed)
            self._release_blocks(sequence, sequence.computed)
        if sequence.host_blocks:
            self._release_host_blocks(sequence)
        sequence.block_keys = []

    def _publish_blocks(self, sequence: Sequence, count: int) -> None:
        if not self._caching or count <= sequence.published:
            return
        keys = block_keys(sequence, count, self.block_size)
        for index in range(sequence.published, count):
            self.pool.publish(sequence.blocks[index], keys[index])
        sequence.published = count

    def _published_by(self, step: Step) -> set[int]:
        """The blocks that can already be hit, though the step has yet to write them."""
        blocks: set[int] = set()
        for sequence, grant in step.grants.items():
            blocks.update(sequence.blocks[grant.start // self.block_size : sequence.published])
        return blocks

    def _release_blocks(self, sequence: Sequence, tokens: int) -> None:
        full = max(sequence.published, tokens // self.block_size)
        self.pool.release(sequence.blocks, full)
        # A grant in flight still has the old list.
        sequence.blocks = []
        sequence.published = 0

    def _release_host_blocks(self, sequence: Sequence) -> None:
        self.host.release(sequence.host_blocks)
        sequence.host_blocks = []
