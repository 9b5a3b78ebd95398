"""Counts the blocks of the layers that attend only to a window.

While a table fits in the window, those layers have a block for each of its blocks, and share it
wherever that one is shared. A table that outgrows the window lets go of them all. From then on it
has `window_blocks` of its own, which it writes round and round.
"""

from collections.abc import Collection

from research.core.limits import Limits
from research.core.memory.interface import CacheHit
from research.core.memory.sharing import hit_stretches, holders_among, published_stretches
from research.core.sequence import Sequence


class Windows:
    """It only counts. Its caller takes the room from the pool, and gives it back."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._longest_table = limits.window_blocks()  # that fits in the window

    def needed(
        self, sequence: Sequence, slots: int, prefix: CacheHit, without: Collection[Sequence]
    ) -> int:
        """How many more would be in use if it had `slots`, and those in `without` had none."""
        start = max(sequence.computed, prefix.tokens)
        own = self._own_blocks(sequence, slots, start)
        if own:
            return own - self._held_only_by([sequence, *without])
        missing = max(self._limits.blocks_for(slots) - len(sequence.blocks), 0)
        if not prefix.tokens and not without:
            return missing
        leaving = holders_among(_within_window(without))
        for stretch, blocks in hit_stretches(prefix):
            if stretch.holders - stretch.outgrown > leaving[stretch]:
                missing -= blocks
        return missing - self._held_only_by(without)

    def resize(self, sequence: Sequence, slots: int) -> None:
        """Sets `window_blocks` for a sequence whose table now has `slots`."""
        own = self._own_blocks(sequence, slots, sequence.computed)
        if own and not sequence.window_blocks:
            for stretch in published_stretches(sequence):
                stretch.outgrown += 1
        sequence.window_blocks = own

    def release(self, sequence: Sequence) -> int:
        """Call it just before a table is freed. Returns how many blocks that frees here."""
        freed = self._held_only_by([sequence])
        if sequence.window_blocks:
            for stretch in published_stretches(sequence):
                stretch.outgrown -= 1
        sequence.window_blocks = 0
        return freed

    def _own_blocks(self, sequence: Sequence, slots: int, start: int) -> int:
        """Its `window_blocks` if it had `slots`, and were to compute them from `start` on."""
        limits = self._limits
        table = max(limits.blocks_for(slots), len(sequence.blocks))
        if table <= self._longest_table and not sequence.window_blocks:
            return 0
        chunk = min(slots, sequence.known) - start
        if chunk <= 1:
            return self._longest_table
        return min(table, limits.window_blocks(chunk))

    def _held_only_by(self, sequences: Collection[Sequence]) -> int:
        """How many would be free if these sequences had none."""
        freed = 0
        for sequence in sequences:
            freed += sequence.window_blocks or len(sequence.blocks) - sequence.published
        for stretch, leaving in holders_among(_within_window(sequences)).items():
            if stretch.holders - stretch.outgrown == leaving:
                freed += len(stretch.blocks)
        return freed


def _within_window(sequences: Collection[Sequence]) -> list[Sequence]:
    return [sequence for sequence in sequences if not sequence.window_blocks]
