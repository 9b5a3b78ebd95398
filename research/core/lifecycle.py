"""The state machine: every move that a request makes on a replica.

Others decide which moves to make. Making them all here keeps seats, memory, the queue, the record
and the policy in step with each other.
"""

from copy import copy

from research.core.batch import RunningBatch
from research.core.blocks import no_blocks
from research.core.hooks import Hooks
from research.core.limits import Limits
from research.core.memory.interface import CacheHit, Memory
from research.core.queue import Queue
from research.core.record import Record
from research.core.sequence import ENDINGS, Ending, Sequence, Status, Transfer
from research.core.shortcut.lockstep import Lockstep
from research.core.step import Outcome, Step
from research.costs import Costs, Shape

# Where a request can go from each status. It can also end from any of them.
MOVES: dict[Status, tuple[Status, ...]] = {
    # In the front end, or on its way from a prefill replica.
    "arriving": ("waiting",),
    # In the queue, with no KV on this device.
    "waiting": ("running", "receiving"),
    # It has a seat.
    "running": ("waiting", "paused", "arriving"),
    # In the queue, with its KV still on the device.
    "paused": ("running", "waiting"),
    # Its KV is being copied here from a prefill replica.
    "receiving": ("landed",),
    # As paused, but it has yet to run here.
    "landed": ("running", "waiting"),
}
QUEUED = ("waiting", "paused", "landed")
PARKED = ("paused", "landed")


class Lifecycle:
    """Makes one replica's moves, and collects in `outcome` what a backend must hear of them."""

    def __init__(
        self,
        *,
        hooks: Hooks,
        limits: Limits,
        costs: Costs,
        memory: Memory,
        batch: RunningBatch,
        lockstep: Lockstep,
        record: Record,
    ) -> None:
        self.hooks = hooks
        self.limits = limits
        self.costs = costs
        self.memory = memory
        self.batch = batch
        self.record = record
        self.queue = Queue(lambda lane: hooks.rank_lane(lane, self.now))
        self.present: dict[Sequence, None] = {}  # everyone who is here, whatever their status
        self.parked: dict[Sequence, None] = {}  # queued, with their KV on the device
        self.lent = 0  # tables kept for requests that have been handed off
        self.moves = 0  # made so far
        self.now = 0  # of the scheduler's latest call, for a policy that asks for a move
        self.outcome = Outcome()  # what the scheduler will return next
        self._lockstep = lockstep
        self._unlogged: list[tuple[Sequence, str]] = []

    # Arriving and waiting

    def arrive(self, sequence: Sequence) -> None:
        """Takes in a new or handed-off request. It is "arriving" until `enqueue`."""
        self.present[sequence] = None

    def enqueue(self, sequence: Sequence, now: int) -> None:
        """Shows an arriving request to the policy, and puts it in the queue."""
        self.hooks.notify("on_arrival", sequence, now)
        self._move(sequence, "waiting")
        self._push(sequence, now)

    def rerank(self, sequence: Sequence, now: int) -> None:
        """Ranks a queued or running request again. It does nothing to any other."""
        if sequence in self.queue.waiting:
            self.queue.remove(sequence)
            self._push(sequence, now)
        elif sequence in self.batch.running:
            sequence.place = (self.hooks.rank(sequence, now), sequence.order)

    def rerank_all(self, now: int) -> None:
        waiting = list(self.queue.waiting)
        self.queue.clear()
        for sequence in waiting:
            self._push(sequence, now)
        for sequence in self.batch.running:
            self.rerank(sequence, now)

    # Running

    def seat(self, sequence: Sequence, slots: int, prefix: CacheHit, step: Step) -> None:
        """Admits a queued request with `slots` of memory. The caller has checked that it fits."""
        computed_before = sequence.computed
        self.memory.attach(sequence, slots, prefix)
        self._move(sequence, "running")
        sequence.reserved = slots
        if sequence.scheduled_ns is None:
            sequence.cached_tokens = sequence.computed
            sequence.host_cached_tokens = prefix.host_tokens
            sequence.scheduled_ns = step.planned_ns
            self._log(sequence, "scheduled", step.planned_ns)
        else:
            sequence.reused_tokens += sequence.computed - computed_before
            self._log(sequence, "resumed", step.planned_ns)
        self.hooks.notify("on_admit", sequence, step.planned_ns)

    def pause(self, sequence: Sequence, step: Step) -> None:
        """Sends a running request back to the queue. It keeps its KV."""
        self._move(sequence, "paused")
        self._count_preemption(sequence, step)
        self._log(sequence, "paused", step.planned_ns)
        self._push(sequence, step.planned_ns)

    def preempt(self, sequence: Sequence, step: Step) -> None:
        """Frees a running or parked request's blocks for `step`, as `policy.preemption` says.

        Unless it is dropped, it keeps its output and still gets any token in flight. One whose
        last token is in flight is never dropped or swapped, since it is about to finish.
        """
        now = step.planned_ns
        status_before = sequence.status
        self._move(sequence, "waiting")
        if status_before != "paused":  # which was counted then
            self._count_preemption(sequence, step)

        will_return = sequence.remaining > 0
        swapped = False
        if will_return and self._should_swap(sequence):
            swapped = self.memory.swap_out(sequence)
        self.memory.evict(sequence, self._cacheable_tokens(sequence))
        if not swapped:
            sequence.lost_upto = max(sequence.lost_upto, sequence.computed)
            sequence.computed = 0

        if will_return and self.hooks.policy.preemption == "drop":
            self.end(sequence, "failed", now, "it was preempted, and policy.preemption is drop")
            return
        self._log(sequence, "swapped" if swapped else "evicted", now)
        if status_before == "running":
            self._push(sequence, now)

    def shed(self, now: int) -> None:
        """Rejects the queued requests that the policy gives up on."""
        for sequence in self.hooks.shed(self.queue.waiting, now):
            self.end(sequence, "rejected", now, "the policy shed it")

    def end(self, sequence: Sequence, ending: Ending, now: int, reason: str = "") -> None:
        """Gives a request its one final event, from any status. A second call does nothing."""
        if sequence.ended_ns is not None:
            return
        policy_knows_it = sequence.status != "arriving"
        self._move(sequence, ending)
        del self.present[sequence]
        sequence.drop_placeholders()
        sequence.ended_ns = now
        sequence.reason = reason
        self.record.log_ending(sequence, now)
        self.outcome.ended.append(sequence)

        if ending == "finished":
            sequence.retained_until_ns = self.hooks.retained_until_ns(sequence, now)
        last_step = self.batch.last_step_with(sequence)
        if last_step is None:
            self.memory.release(sequence)
        else:
            last_step.deferred_frees.append(sequence)
        if policy_knows_it:
            self.hooks.notify("on_end", sequence, now)
        # The two refer to each other, which would keep both until a garbage collection.
        del sequence.view

    # Hand-offs from a prefill replica to a decode replica

    def hand_off(self, sequence: Sequence, now: int) -> None:
        """Lets a running request go on to a decode replica. Its blocks stay until `take_back`."""
        retained_until_ns = self.hooks.retained_until_ns(sequence, now)
        self._move(sequence, "arriving")
        del self.present[sequence]
        left_behind = copy(sequence)
        left_behind.retained_until_ns = retained_until_ns
        sequence.transfer = Transfer(sequence, left_behind, source=sequence.replica)
        sequence.prefill_replica = sequence.replica
        sequence.blocks = no_blocks()
        sequence.window_blocks = 0
        sequence.last_published = None
        self.lent += 1
        self.record.log_hand_off(sequence)
        self.outcome.handed_off.append(sequence)
        self.hooks.notify("on_end", sequence, now)

    def take_back(self, transfer: Transfer) -> None:
        """Frees the blocks of a handed-off request, which has been copied or has ended."""
        self.memory.release(transfer.left_behind)
        self.lent -= 1

    def start_receiving(self, transfer: Transfer, slots: int, prefix: CacheHit, step: Step) -> None:
        """Sets a seat and `slots` aside for a queued request whose KV is on another replica."""
        sequence = transfer.sequence
        self.memory.attach(sequence, slots, prefix)
        self._move(sequence, "receiving")
        shared = (prefix.tokens - prefix.host_tokens) // self.limits.block_size
        missing = slice(shared, self.limits.blocks_for(sequence.computed))
        transfer.target = sequence.replica
        transfer.from_blocks = transfer.left_behind.blocks[missing]
        transfer.to_blocks = sequence.blocks[missing]
        transfer.size_blocks = self.limits.stored_blocks(len(transfer.to_blocks))
        self.record.log_absence(sequence, "transfer", step.planned_ns)
        self.outcome.transfers.append(transfer)

    def receive(self, sequence: Sequence, now: int) -> None:
        """Queues a request whose KV has landed."""
        self._move(sequence, "landed")
        self.memory.publish(sequence, sequence.computed)
        self._push(sequence, now)

    # The record

    def log_moves(self, now: int) -> None:
        """Logs the moves that were planned ahead. They take effect now, as a step ends."""
        for sequence, move in self._unlogged:
            if sequence.ended_ns is None:
                self._write(sequence, move, now)
        self._unlogged.clear()

    def _log(self, sequence: Sequence, move: str, now: int) -> None:
        if self.batch.in_flight:
            self._unlogged.append((sequence, move))
        else:
            self._write(sequence, move, now)

    def _write(self, sequence: Sequence, move: str, now: int) -> None:
        if move == "scheduled":
            sequence.scheduled_ns = now
        elif move == "resumed":
            self.record.log_return(sequence, now)
        else:
            self.record.log_absence(sequence, move, now)

    # What the moves share

    def _move(self, sequence: Sequence, status: Status) -> None:
        """Changes a status, and every collection that goes by it. Joining the queue is `_push`."""
        before = sequence.status
        assert status in MOVES[before] or status in ENDINGS, f"from {before} to {status}"
        self.moves += 1
        sequence.status = status

        if before == "running":
            self._lockstep.discard(sequence)
            self.batch.remove(sequence)
        elif before == "receiving":
            del self.batch.receiving[sequence]
        elif before in PARKED:
            del self.parked[sequence]
        if status not in QUEUED and sequence in self.queue.waiting:
            self.queue.remove(sequence)

        if status == "running":
            self.batch.add(sequence)
        elif status == "receiving":
            self.batch.receiving[sequence] = None
        elif status in PARKED:
            self.parked[sequence] = None

    def _push(self, sequence: Sequence, now: int) -> None:
        sequence.place = (self.hooks.rank(sequence, now), sequence.order)
        self.queue.push(sequence, self.hooks.lane(sequence))

    def _count_preemption(self, sequence: Sequence, step: Step) -> None:
        """Also takes back any grant that it had in the step."""
        sequence.preemptions += 1
        step.preempted.append(sequence)
        if step.grants.pop(sequence, None) is not None:
            self.memory.retract(sequence)

    def _should_swap(self, sequence: Sequence) -> bool:
        preemption = self.hooks.policy.preemption
        if preemption != "auto" or not sequence.computed:
            return preemption == "swap"
        # Recomputation rides in a step that reads the weights anyway, so it costs what it adds.
        with_it_s = self.costs.step_s(Shape(chunks=[(sequence.computed, 0)]))
        without_it_s = self.costs.step_s(Shape(decodes=1))
        return 2 * self.costs.swap_s(sequence.computed) <= with_it_s - without_it_s

    def _cacheable_tokens(self, sequence: Sequence) -> int:
        """As in vLLM, a token that was planned as a placeholder is cached once it is committed."""
        step = self.batch.last_step_with(sequence)
        if step is not None and step.grants[sequence].from_placeholder:
            return min(sequence.computed, step.grants[sequence].start)
        return sequence.computed
