"""Block tables: which blocks each sequence holds, on the device and on the host."""

from collections import Counter
from collections.abc import Collection
from itertools import islice

from research.core.blocks import BlockPool
from research.core.limits import Limits
from research.core.prefix import block_keys, shareable_blocks
from research.core.sequence import Sequence
from research.core.step import Copy, Step


class KVTables:
    def __init__(self, limits: Limits) -> None:
        self.block_size = limits.block_size
        self.pool = BlockPool(limits.blocks)
        self.host = BlockPool(limits.swap_blocks)
        self._caching = limits.prefix_cache

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def missing(self, sequence: Sequence, tokens: int) -> int:
        """Blocks that the sequence must add to hold this many tokens."""
        return max(0, -(-tokens // self.block_size) - len(sequence.blocks))

    def grow(self, sequence: Sequence, tokens: int) -> None:
        if tokens > len(sequence.blocks) * self.block_size:
            sequence.blocks += self.pool.take(self.missing(sequence, tokens))

    def add_one_block_each(self, sequences: list[Sequence]) -> None:
        blocks = self.pool.take(len(sequences))
        for sequence in sequences:
            sequence.blocks.append(blocks.pop())

    def trim(self, sequence: Sequence, tokens: int) -> None:
        keep = self.blocks_for(tokens)
        self.pool.release(sequence.blocks[keep:])
        del sequence.blocks[keep:]

    def cached_prefix(self, sequence: Sequence) -> list[int]:
        """Blocks that a waiting sequence need not compute. Its last token must run, to yield the next."""
        job = sequence.job
        if (
            not self._caching
            or sequence.blocks
            or not (job.token_ids or job.hashes or sequence.preemptions)
        ):
            return []
        count = (sequence.known - 1) // self.block_size
        if not sequence.preemptions:
            count = min(count, shareable_blocks(sequence, self.block_size))
        return (
            self.pool.find(islice(block_keys(sequence, count, self.block_size), count))
            if count
            else []
        )

    def fits(
        self, sequence: Sequence, tokens: int, hits: list[int], without: Collection[Sequence] = ()
    ) -> bool:
        """Whether `attach` would find its blocks, once the sequences in `without` had released theirs."""
        needed = self.missing(sequence, tokens) - len(hits)
        if not hits and needed <= self.pool.free:
            return True
        released = Counter(block for other in without for block in other.blocks)
        freed = sum(self.pool.holders(block) == count for block, count in released.items())
        # A hit on a block that nobody holds uses up a free block too.
        needed += sum(self.pool.holders(block) == released.get(block, 0) for block in hits)
        return needed <= self.pool.free + freed

    def attach(self, sequence: Sequence, tokens: int, hits: list[int], step: Step) -> None:
        """Gives a sequence its table: cache hits first, then new blocks, filled from the host if it was swapped."""
        if hits:
            self.pool.share(hits)
            sequence.blocks += hits
            sequence.published = len(hits)
        self.grow(sequence, tokens)
        if sequence.host_blocks:
            part = slice(len(hits), len(sequence.host_blocks))
            if sequence.host_blocks[part]:
                step.copies.append(Copy(False, sequence.blocks[part], sequence.host_blocks[part]))
            self.host.release(sequence.host_blocks)
            sequence.host_blocks = []
        sequence.computed = max(sequence.computed, len(hits) * self.block_size)

    def publish(self, sequence: Sequence, *, for_itself: bool = False) -> None:
        """Offers full blocks to the cache. They count as full only once the step that wrote them is committed."""
        job = sequence.job
        if not (self._caching and (for_itself or job.token_ids or job.hashes)):
            return
        first, count = (
            sequence.published,
            min(sequence.computed // self.block_size, len(sequence.blocks)),
        )
        if for_itself:
            first = 0
        else:
            count = min(count, shareable_blocks(sequence, self.block_size))
        if count > first:
            keys = block_keys(sequence, count, self.block_size)
            for index in range(first, count):
                self.pool.publish(sequence.blocks[index], keys[index])
            sequence.published = count

    def evict(self, sequence: Sequence, step: Step, *, swap: bool) -> None:
        """Takes a sequence off the device. Its KV is lost unless it swaps and the host has room."""
        self.publish(sequence, for_itself=True)
        written = sequence.blocks[: self.blocks_for(sequence.computed)]
        if swap and 0 < len(written) <= self.host.free:
            sequence.host_blocks = self.host.take(len(written))
            step.copies.append(Copy(True, written, sequence.host_blocks))
        else:
            sequence.lost_upto = max(sequence.lost_upto, sequence.computed)
            sequence.computed = 0
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.published = [], 0

    def free(self, sequence: Sequence) -> None:
        self.publish(sequence)
        self.pool.release(sequence.blocks)
        if sequence.host_blocks:
            self.host.release(sequence.host_blocks)
        sequence.blocks, sequence.host_blocks, sequence.block_keys = [], [], []
