"""Steps that would be planned just as the one before was, and so need not be.

Such a step has the decodes in lockstep, and at most one chunk from the middle of a prompt.
"""

from research.core.batch import RunningBatch
from research.core.memory.interface import Memory
from research.core.memory.sharing import may_publish_copies
from research.core.record import Record
from research.core.shortcut.lockstep import Lockstep
from research.core.step import PREFILL, Step
from research.costs import shape_after


class Repeats:
    def __init__(
        self,
        batch: RunningBatch,
        memory: Memory,
        lockstep: Lockstep,
        record: Record,
    ) -> None:
        self._in_flight = batch.in_flight
        self._memory = memory
        self._pool = memory.pool
        self._lockstep = lockstep
        self._record = record

    def limit(self) -> int:
        """How many more steps would be planned just like those in flight, if no message came.

        The oldest of them must be `repeatable`.
        """
        oldest = self._in_flight[0]
        newest = self._in_flight[-1]
        if newest is not oldest and not _is_same_plan(oldest, newest):
            return 0
        if not newest.grants:
            return self._lockstep.steps_without_change()

        # Unless a hook sized it, a chunk that does not sample has taken the whole budget.
        ((sequence, grant),) = oldest.grants.items()
        # Recomputation turns into prefill on the way, and a single token is timed as a decode is.
        if grant.activity is not PREFILL or grant.tokens == 1:
            return 0
        # What has a copy on the device is not moved to the host, so evictions must keep their turn.
        if self._memory.limits.host_cache_blocks and may_publish_copies(sequence):
            return 0
        # The chunk that reaches the last token samples, and one past its slots needs blocks.
        last_end = min(sequence.known - 1, sequence.reserved)
        if sequence.window_blocks:
            last_end -= self._memory.limits.chunk_tokens  # from there on it gives blocks back
        chunks = (last_end - sequence.computed) // grant.tokens
        if chunks <= 0:
            return 0
        return min(chunks, self._lockstep.steps_without_change())

    def run(self, end_ns: list[int]) -> None:
        """Commits a step and plans another at each of these times, `limit` of them at most."""
        repeats = len(end_ns)
        lockstep = self._lockstep
        growth = lockstep.growth(repeats)
        kv_blocks = lockstep.blocks_in_use(growth)
        self._pool.set_aside(sum(growth))
        lockstep.grown_steps += repeats
        if self._in_flight[0].grants:
            self.advance_chunk(repeats)
        self.log(end_ns, kv_blocks)
        lockstep.advance(repeats)

    def advance_chunk(self, repeats: int) -> None:
        ((sequence, grant),) = self._in_flight[0].grants.items()
        sequence.computed += repeats * grant.tokens
        self._memory.publish(sequence, sequence.computed)

    def log(self, end_ns: list[int], kv_blocks: list[int]) -> None:
        """Logs the steps that ended at these times. `kv_blocks` is from `blocks_in_use`.

        The steps in flight stay the same objects. The oldest stands for all its repeats, and one
        that was planned ahead slides along behind them.
        """
        repeats = len(end_ns)
        record = self._record
        oldest = self._in_flight[0]
        newest = self._in_flight[-1]
        for sequence, grant in oldest.grants.items():
            record.log_span(sequence, PREFILL, record.steps, repeats, grant.tokens, 0)
        self._memory.copies.clear()  # of evicted blocks to the host cache, which take no time

        kv_blocks[0] = newest.kv_blocks
        newest.kv_blocks = kv_blocks.pop()
        if newest is not oldest:
            kv_blocks.insert(0, oldest.kv_blocks)
            oldest.kv_blocks = kv_blocks.pop()
            newest.planned_ns = end_ns[-1]
            newest.shape = shape_after(newest.shape, repeats)
        record.log_repeats(end_ns, kv_blocks)


def _is_same_plan(step: Step, ahead: Step) -> bool:
    return (
        ahead.repeatable
        and step.planned_ns < step.start_ns  # or its repeats would not be logged as planned ahead
        and ahead.grants.keys() == step.grants.keys()
        and ahead.prefill_tokens == step.prefill_tokens
        and ahead.running == step.running
        and ahead.waiting == step.waiting
    )
