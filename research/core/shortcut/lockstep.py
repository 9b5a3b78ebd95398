"""Requests that only decode, which the planner need not visit.

Such a request computes one token and emits one in every step, until it finishes. So its progress
follows from a step counter, it needs a block once every `block_size` steps, and its last step is
known in advance. Before anything else happens to a member it leaves, and its books are made what
they would have been had it been visited all along. That includes outgrowing a window, after which
its blocks are smaller.
"""

from collections.abc import Collection
from heapq import heappop, heappush
from itertools import accumulate, islice, repeat
from operator import floordiv

from msgspec import Struct

from research.clock import NEVER
from research.core.batch import RunningBatch, by_admission
from research.core.memory.interface import Memory
from research.core.record import Record
from research.core.sequence import Sequence, StepCounter
from research.core.step import DECODE, Grant, Step
from research.views import Progress


class _Finish(Struct, order=True):
    """When a member's last token will have been planned, or its last within a window."""

    steps: int
    admission: int
    joined: int  # tells this entry from one that the same sequence left behind earlier
    sequence: Sequence


class Lockstep:
    def __init__(self, batch: RunningBatch, memory: Memory, record: Record) -> None:
        self.members: dict[Sequence, int] = {}  # each one's context, less the step counter
        self._batch = batch
        self._memory = memory
        self._pool = memory.pool
        self._limits = memory.limits
        self._block_size = memory.limits.block_size
        self._window_slots = memory.limits.window_blocks() * self._block_size
        # The most that a decode can claim: a block, and a window of its own if it outgrows one.
        window_bytes = self._window_slots * memory.limits.layout.windowed_bytes
        self._largest_claim = memory.limits.block_bytes + window_bytes
        self._record = record
        self.counter = StepCounter()
        self._progress: dict[Sequence, Progress] = {}  # of each member, in any one step
        self._offset_sum = 0
        self._longest_offset = 0
        self._finishes: list[_Finish] = []  # a heap

        # A member needs a block in those steps whose number, modulo the block size, is its phase.
        # Blocks are set aside on time, but go into a table only when someone is to look at it.
        self._phases: dict[Sequence, int] = {}  # of the members that will need any
        self._growers = [0] * self._block_size  # the bytes that those of each phase need
        self._round_bytes = 0  # of one block for every member
        self.grown_steps = 0  # that blocks have been set aside for, here or by repeats

    # Joining and leaving

    def join(self, sequence: Sequence) -> None:
        """Takes on a sequence that samples in the step just planned, from the next step on.

        It leaves out one that is still using up a partial reservation.
        """
        steps = self.counter.steps + 1
        offset = sequence.computed - steps
        slots = len(sequence.blocks) * self._block_size
        block_bytes = self._memory.next_block_bytes(sequence)
        if slots < sequence.job.kv_tokens:
            if slots - sequence.computed >= self._block_size:
                return
            phase = -offset % self._block_size
            self._phases[sequence] = phase
            self._growers[phase] += block_bytes
        self._round_bytes += block_bytes
        if not self.members or offset > self._longest_offset:
            self._longest_offset = offset
        self.members[sequence] = offset
        self._progress[sequence] = Progress(sequence.view, 1, 1)
        self._offset_sum += offset
        sequence.counter = self.counter
        sequence.counted_from = steps
        del self._batch.runnable[sequence]
        stay = sequence.remaining
        if not sequence.window_blocks and sequence.computed + stay > self._window_slots:
            stay = self._window_slots - sequence.computed
        heappush(self._finishes, _Finish(steps + stay, sequence.admission, steps, sequence))

    def discard(self, sequence: Sequence) -> None:
        """Lets a sequence go, if it is a member, and brings its books up to date."""
        if sequence not in self.members:
            return
        self.update_table(sequence)
        offset = self.members.pop(sequence)
        del self._progress[sequence]
        self._offset_sum -= offset
        if offset == self._longest_offset and self.members:
            self._longest_offset = max(self.members.values())
        block_bytes = self._memory.next_block_bytes(sequence)
        self._round_bytes -= block_bytes
        if sequence in self._phases:
            self._growers[self._phases.pop(sequence)] -= block_bytes
        sequence.counter = None
        self._catch_up(sequence)
        if len(self._finishes) > 2 * len(self.members):
            self._forget_leavers()

    def dissolve(self, sequences: Collection[Sequence]) -> None:
        """Hands any members among these sequences back to the planner."""
        leaving = [sequence for sequence in sequences if sequence in self.members]
        if leaving:
            for sequence in leaving:
                self.discard(sequence)
            self._batch.make_runnable(leaving)

    def update_table(self, sequence: Sequence) -> None:
        """Gives a member the blocks set aside for it. It does nothing to anyone else."""
        if sequence not in self._phases:
            return
        slots = self.members[sequence] + self.grown_steps
        missing = (slots + self._block_size - 1) // self._block_size - len(sequence.blocks)
        if missing > 0:
            sequence.blocks += self._pool.collect(missing)

    def _forget_leavers(self) -> None:
        """One that stops early would stay in the heap, and in memory, until its limit came up."""
        self._finishes[:] = sorted(filter(self._is_current, self._finishes))

    def _catch_up(self, sequence: Sequence) -> None:
        """Records its committed steps, and gives it ordinary grants in those still in flight."""
        in_flight = self._batch.in_flight
        steps = self.counter.steps - sequence.counted_from
        committed = max(steps - len(in_flight), 0)
        if committed:
            self._record.log_span(sequence, DECODE, sequence.counted_from, committed, 1, 1)
            sequence.computed += committed
            sequence.known += committed
        steps_before_joining = len(in_flight) - (steps - committed)
        for step in islice(in_flight, steps_before_joining, None):
            grant = Grant(DECODE, sequence.computed, 1, sequence.blocks, samples=True)
            # A step that was planned before it could start did not know its input yet.
            grant.from_placeholder = step.planned_ns < step.start_ns
            step.grants[sequence] = grant
            step.repeatable = False
            sequence.computed += 1
            sequence.known += 1
            sequence.placeholders += 1

    # One step

    def grow(self) -> None:
        """Sets a block aside for each member that needs one in the step being planned.

        If the pool might run out, the planner deals with those members instead.
        """
        steps = self.counter.steps
        if self.grown_steps > steps:
            return  # a repeat has done so, and then turned out to need a plan
        phase = steps % self._block_size
        growers = self._growers[phase]
        if growers and growers + len(self._batch.runnable) * self._largest_claim > self._pool.free:
            self.dissolve([member for member, own in self._phases.items() if own == phase])
        elif growers:
            self._pool.set_aside(growers)
        self.grown_steps = steps + 1

    def measure(self, step: Step) -> None:
        """Has the step just planned measure itself, with the members as its first decodes."""
        count = len(self.members)
        if count:
            steps = self.counter.steps
            step.measure(count, self._offset_sum + steps * count, self._longest_offset + steps)
        else:
            step.measure(decodes=0, context=0, longest=0)

    def advance(self, steps: int = 1) -> None:
        """Counts steps that are now planned. Members whose stay ends with them leave."""
        self.counter.steps += steps
        finishes = self._finishes
        while finishes and finishes[0].steps <= self.counter.steps:
            finish = heappop(finishes)
            if self._is_current(finish):
                self.discard(finish.sequence)
                if finish.sequence.remaining:
                    self._batch.make_runnable([finish.sequence])

    def positions(self, step: Step) -> dict[Sequence, int]:
        """Where each member decodes in the step just counted. Their tables then reach that far."""
        number = self.counter.steps - 1
        phase = number % self._block_size
        for member in [member for member, own in self._phases.items() if own == phase]:
            self.update_table(member)
        positions = {member: offset + number for member, offset in self.members.items()}
        for sequence in step.grants:
            positions.pop(sequence, None)  # it has only just joined
        return positions

    def progress(self, step: Step, number: int) -> list[Progress]:
        """What the step of this number did for each who is still there, in order of admission."""
        rows = self._progress.copy()
        for later in self._batch.in_flight:
            for sequence in later.grants:
                if sequence.counted_from > number:
                    rows.pop(sequence, None)  # it has joined since
        for sequence, grant in step.grants.items():
            if sequence.ended_ns is None:
                rows[sequence] = Progress(sequence.view, grant.tokens + grant.drafts, grant.emitted)
        return list(map(rows.__getitem__, sorted(rows, key=by_admission)))

    # Many steps

    def steps_without_change(self) -> int:
        """How many more steps can be planned: up to someone's last, or until the pool is tight."""
        if not self.members:
            return NEVER
        while not self._is_current(self._finishes[0]):
            heappop(self._finishes)
        until_finish = self._finishes[0].steps - self.counter.steps
        if not self._round_bytes:
            return until_finish
        until_full = self._pool.free // self._round_bytes * self._block_size
        return min(until_finish, until_full)

    def growth(self, steps: int) -> list[int]:
        """The bytes that the members need in each of this many more steps."""
        phase = self.counter.steps % self._block_size
        rounds = steps // self._block_size + 2
        return (self._growers * rounds)[phase : phase + steps]

    def blocks_in_use(self, growth: list[int]) -> list[int]:
        """How many the pool has in use now, and will have after each step of that growth."""
        block_bytes = self._limits.block_bytes
        rounded_up = self._limits.pool_bytes - self._pool.free + block_bytes - 1
        return list(map(floordiv, accumulate(growth, initial=rounded_up), repeat(block_bytes)))

    def _is_current(self, finish: _Finish) -> bool:
        sequence = finish.sequence
        return sequence in self.members and sequence.counted_from == finish.joined
