"""Where every request is, and every move between arriving, waiting, running and ended.

The scheduler decides which moves to make. Making them here keeps seats, blocks, the queue and
the record in step with each other.
"""

from collections import deque
from collections.abc import Collection

from research.clock import NEVER
from research.core.handoff import Handoffs
from research.core.hooks import Hooks
from research.core.kv import KVTables
from research.core.limits import Limits
from research.core.lockstep import Lockstep
from research.core.queue import Queue
from research.core.sequence import Sequence
from research.core.step import Step
from research.costs import Costs, Shape
from research.results.record import Ending, Record


class Roster:
    def __init__(self, hooks: Hooks, limits: Limits, costs: Costs) -> None:
        self.hooks, self.limits, self.costs = hooks, limits, costs
        self.record = Record()
        self.kv = KVTables(limits)
        self.lockstep = Lockstep(self.kv, self.record)
        self.queue = Queue()
        self.handoffs = Handoffs(self)
        self.arriving: deque[tuple[int, Sequence]] = (
            deque()
        )  # in order, with when each is through the front end
        # Dicts serve as sets that keep their order.
        self.running: dict[Sequence, None] = {}
        self.stepwise: dict[Sequence, None] = {}  # running, and not in lockstep
        self.paused: dict[Sequence, None] = {}  # waiting, with their KV still on the device
        self.by_id: dict[str, Sequence] = {}
        self.ended: list[Sequence] = []  # for the backend to collect
        self.expects_arrivals = True
        self._batch_caps: dict[Sequence, int] = {}  # of running requests whose tiers set one

    @property
    def backlog(self) -> int:
        return len(self.queue.waiting) + len(self.arriving)

    def has_seat(self, sequence: Sequence, without: Collection[Sequence] = ()) -> bool:
        cap = min(self.hooks.policy.max_batch_size, sequence.job.tier.max_batch_size or NEVER)
        if self._batch_caps:
            cap = min(
                [cap, *(limit for other, limit in self._batch_caps.items() if other not in without)]
            )
        return len(self.running) + len(self.handoffs.receiving) - len(without) < cap

    def slots_to_admit(self, sequence: Sequence) -> int:
        """Room for all its known tokens, not just the first chunk: else it would only be preempted later."""
        return max(sequence.known, min(self.hooks.reserve(sequence), self.limits.kv_tokens))

    def has_room_for(self, sequence: Sequence) -> bool:
        if not self.has_seat(sequence):
            return False
        paused = [other for other in self.paused if other is not sequence]
        return self.kv.fits(
            sequence, self.slots_to_admit(sequence), self.kv.cached_prefix(sequence), paused
        )

    def enqueue(self, sequence: Sequence, now: int) -> None:
        sequence.status = "waiting"
        self.hooks.rank(sequence, now)
        self.queue.push(sequence, self.hooks.lane(sequence))

    def rerank(self, now: int) -> None:
        waiting = list(self.queue.waiting)
        self.queue.clear()
        for sequence in waiting:
            self.enqueue(sequence, now)
        for sequence in self.running:
            self.hooks.rank(sequence, now)

    def seat(self, sequence: Sequence, slots: int, hits: list[int], step: Step) -> None:
        self.queue.discard(sequence)
        before = sequence.computed
        self.kv.attach(sequence, slots, hits, step)
        if sequence.scheduled_ns is None:
            sequence.scheduled_ns, sequence.cached_tokens = step.start_ns, sequence.computed
        else:
            sequence.reused_tokens += sequence.computed - before
            self.paused.pop(sequence, None)
            self.record.returned(sequence, step.start_ns)
        sequence.status, sequence.reserved = "running", slots
        self.running[sequence] = self.stepwise[sequence] = None
        if sequence.job.tier.max_batch_size:
            self._batch_caps[sequence] = sequence.job.tier.max_batch_size
        self.hooks.notify("on_admit", sequence, step.start_ns)

    def leave_lockstep(self, sequences: Collection[Sequence]) -> None:
        for sequence in sequences:
            if sequence.lockstep:
                self.lockstep.leave(sequence)
        self.stepwise = {sequence: None for sequence in self.running if not sequence.lockstep}

    def preempt(self, sequence: Sequence, step: Step, *, keep_kv: bool = False) -> None:
        """Sends a running sequence back to the queue with its output, or takes the KV of a paused one."""
        now, mode, was_running = (
            step.start_ns,
            self.hooks.policy.preemption,
            sequence in self.running,
        )
        self.unseat(sequence)
        if keep_kv:
            self.paused[sequence] = None
        elif mode != "drop":
            self.kv.evict(
                sequence,
                step,
                swap=mode == "swap" or (mode == "auto" and self._swap_is_cheaper(sequence)),
            )
        if was_running:
            sequence.preemptions += 1
            step.preempted.append(sequence)
            step.grants.pop(sequence, None)
        if mode == "drop" and not keep_kv:
            self.end(sequence, "failed", now, "it was preempted, and policy.preemption is drop")
            return
        self.record.left(
            sequence, "paused" if keep_kv else "swapped" if sequence.host_blocks else "evicted", now
        )
        if was_running:
            self.enqueue(sequence, now)

    def end(self, sequence: Sequence, status: Ending, now: int, reason: str = "") -> None:
        """A request's one final event, from whatever state."""
        if sequence.ended_ns is not None:
            return
        seen_by_policy = sequence.status != "arriving"
        self.unseat(sequence)
        self.queue.discard(sequence)
        self.kv.free(sequence)
        sequence.status, sequence.ended_ns, sequence.reason = status, now, reason
        if self.by_id.get(sequence.job.id) is sequence:
            del self.by_id[sequence.job.id]
        self.record.ended(sequence, now)
        self.ended.append(sequence)
        if seen_by_policy:
            self.hooks.notify("on_end", sequence, now)
        del (
            sequence.view
        )  # they refer to each other, which would keep both until a garbage collection

    def unseat(self, sequence: Sequence) -> None:
        if sequence.lockstep:
            self.lockstep.leave(sequence)
        for group in (
            self.running,
            self.stepwise,
            self.paused,
            self._batch_caps,
            self.handoffs.receiving,
        ):
            group.pop(sequence, None)

    def _swap_is_cheaper(self, sequence: Sequence) -> bool:
        # Recomputation rides in a step that would read the weights anyway, so it costs only what it adds.
        recompute_s = self.costs.step_s(Shape([(sequence.computed, 0)])) - self.costs.step_s(
            Shape(decodes=1)
        )
        return 2 * self.costs.swap_s(sequence.computed) <= recompute_s
