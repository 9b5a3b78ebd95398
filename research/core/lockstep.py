"""The simulator's shortcut: work in proportion to what changes, not to the size of the batch.

A decoding request computes one token and emits one in every step, until it finishes. So the core
need not visit it: its progress follows from the step counter, it needs a block once every
`block_size` steps, and the step of its finish is known in advance. Results are exactly those of
visiting everyone, which is what the engine does and what the tests compare this with.
"""

from heapq import heappop, heappush
from itertools import accumulate, chain

from research.core.kv import KVTables
from research.core.sequence import Sequence
from research.results.record import Activity, Record


class Lockstep:
    def __init__(self, kv: KVTables, record: Record) -> None:
        self.members: dict[Sequence, int] = {}  # each one's context, less the step counter
        self._kv = kv
        self._record = record
        self._offset_sum = 0
        self._longest_offset = 0
        self._finishes: list[
            tuple[int, int, int, Sequence]
        ] = []  # a heap of (step, order, joined, sequence)
        self._growers: list[dict[Sequence, None]] = [
            {} for _ in range(kv.block_size)
        ]  # by step, modulo that

    def join(self, sequence: Sequence) -> bool:
        """Takes on a decoding sequence, unless it is still using up a partial reservation."""
        step, slots = self._record.steps, len(sequence.blocks) * self._kv.block_size
        offset = sequence.computed - step
        if slots < sequence.job.kv_tokens:
            if slots - sequence.computed >= self._kv.block_size:
                return False
            self._growers[-offset % self._kv.block_size][sequence] = None
        if not self.members or offset > self._longest_offset:
            self._longest_offset = offset
        sequence.lockstep = self
        self.members[sequence] = offset
        self._offset_sum += offset
        heappush(self._finishes, (step + sequence.remaining, sequence.order, step, sequence))
        return True

    def leave(self, sequence: Sequence) -> None:
        """Brings the sequence's books up to date."""
        steps = self.steps_since_joining(sequence)
        offset = self.members.pop(sequence)
        self._offset_sum -= offset
        if offset == self._longest_offset:
            self._longest_offset = max(self.members.values(), default=0)
        self._growers[-offset % self._kv.block_size].pop(sequence, None)
        sequence.lockstep = None
        if steps:
            sequence.computed += steps
            sequence.known += steps
            self._record.ran(sequence, Activity.DECODE, self._record.steps - steps, steps, 1, 1)

    def steps_since_joining(self, sequence: Sequence) -> int:
        return self.members[sequence] + self._record.steps - sequence.computed

    def contexts(self) -> tuple[int, int]:
        """The members' summed context, and the longest."""
        step = self._record.steps
        return self._offset_sum + step * len(
            self.members
        ), self._longest_offset + step if self.members else 0

    def growers(self) -> dict[Sequence, None]:
        """The members that need one more block for the coming step."""
        return self._growers[self._record.steps % self._kv.block_size]

    def grow_through(self, steps: int) -> list[int]:
        """Hands out the blocks of the steps after the coming one. Returns how many were in use before each."""
        pool, size = self._kv.pool, self._kv.block_size
        first = (self._record.steps + 1) % size
        groups = (self._growers * ((first + steps) // size + 1))[first : first + steps]
        in_use = list(accumulate(map(len, groups), initial=pool.total - pool.free))
        in_use.pop()
        self._kv.add_one_block_each([*chain.from_iterable(groups)])
        return in_use

    def max_repeats(self) -> int:
        """How many steps can follow the coming one before anyone finishes or the pool could run out."""
        while not self._is_current(self._finishes[0]):
            heappop(self._finishes)
        until_finish = self._finishes[0][0] - self._record.steps - 1
        return min(until_finish, self._kv.pool.free // len(self.members) * self._kv.block_size)

    def pop_finished(self) -> list[Sequence]:
        finished = []
        while self._finishes and self._finishes[0][0] <= self._record.steps:
            entry = heappop(self._finishes)
            if self._is_current(entry):
                self.leave(entry[3])
                finished.append(entry[3])
        return finished

    def _is_current(self, entry: tuple[int, int, int, Sequence]) -> bool:
        _, _, joined, sequence = entry
        return sequence.lockstep is self and sequence.computed - self.members[sequence] == joined
