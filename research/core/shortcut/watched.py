"""Repeats for a policy that hears of every step, or has a say in it.

Its hooks are called just as they would be, and the rest of planning and committing is left out. The
repeats stop at the first answer that changes the step.
"""

from typing import Protocol

from research.core.batch import RunningBatch
from research.core.hooks import Hooks
from research.core.memory.interface import Memory
from research.core.queue import Queue
from research.core.record import Record
from research.core.sequence import Sequence
from research.core.shortcut.lockstep import Lockstep
from research.core.shortcut.repeats import Repeats
from research.core.step import Step


class Lifecycle(Protocol):
    """What this needs of the state machine, which imports this package."""

    hooks: Hooks
    batch: RunningBatch
    memory: Memory
    queue: Queue
    record: Record
    now: int


class Planner(Protocol):
    """Likewise of the planner."""

    def chunk(self, sequence: Sequence, start: int, left: int, step: Step) -> int: ...

    def would_try_queue(self, left: int) -> bool: ...


class WatchedRepeats:
    def __init__(
        self, lifecycle: Lifecycle, planner: Planner, lockstep: Lockstep, repeats: Repeats
    ) -> None:
        self._lifecycle = lifecycle
        self._planner = planner
        self._lockstep = lockstep
        self._repeats = repeats
        self._hooks = lifecycle.hooks
        self._batch = lifecycle.batch
        self._pool = lifecycle.memory.pool
        self._waiting = lifecycle.queue.waiting
        self._repeated_ns = 0  # when the latest repeat ended
        self._reported = False  # the policy has heard of the next step to be committed

    def report(self, step: Step, now: int) -> None:
        """Calls `on_step` for a step that has just been logged, unless `run` has done so."""
        if self._reported:
            self._reported = False
        elif "on_step" in self._hooks.own:
            progress = self._lockstep.progress(step, self._lifecycle.record.steps - 1)
            if progress:
                self._hooks.on_step(progress, max(step.start_ns, self._repeated_ns), now)

    def limit(self) -> int:
        """As `Repeats.limit`, if the policy's answers allow."""
        newest = self._batch.in_flight[-1]
        if len(newest.grants) > 1 or self._batch.runnable.keys() != newest.grants.keys():
            return 0  # someone was passed over, and would be asked about again
        if self._waiting and newest.tried_queue:
            return 0  # the first repeat would try it too, so timing any would be wasted
        return self._repeats.limit()

    def run(self, end_ns: list[int]) -> int:
        """As `Repeats.run`, and returns how many times the step was planned again."""
        lockstep = self._lockstep
        growth = lockstep.growth(len(end_ns))
        kv_blocks = lockstep.blocks_in_use(growth)
        steps_before = lockstep.counter.steps
        self._ask(end_ns, growth)
        repeats = lockstep.counter.steps - steps_before
        if repeats < len(end_ns):
            self._reported = True
            self._hooks.keep_answers()
        if repeats:
            self._repeated_ns = end_ns[repeats - 1]
            self._repeats.log(end_ns[:repeats], kv_blocks[: repeats + 1])
            lockstep.advance(0)
        return repeats

    def _ask(self, end_ns: list[int], growth: list[int]) -> None:
        """Calls the hooks that `commit` and `plan` would, and counts each step that is the same."""
        hooks = self._hooks
        lifecycle = self._lifecycle
        lockstep = self._lockstep
        counter = lockstep.counter
        step = self._batch.in_flight[0]
        progress = []
        if "on_step" in hooks.own:
            progress = lockstep.progress(step, lifecycle.record.steps)
        may_stop_anyone = "shed" in hooks.own or "sit_out" in hooks.own
        sets_budget = "budget" in hooks.own
        only_decodes = not step.grants and not self._waiting
        running = len(self._batch.running)
        start_ns = max(step.start_ns, self._repeated_ns)

        for now, size_bytes in zip(end_ns, growth, strict=True):
            lifecycle.now = now
            hooks.answers.clear()
            if progress:
                hooks.on_step(progress.copy(), start_ns, now)
            if may_stop_anyone and self._stops_anyone(now):
                return
            if size_bytes:
                self._pool.set_aside(size_bytes)
            lockstep.grown_steps += 1
            # Any hook may have changed the policy's settings.
            budget = hooks.budget(now) if sets_budget else hooks.policy.token_budget
            if budget < running or not (only_decodes or self._serves_the_rest(step, budget)):
                hooks.answers["budget"] = budget
                return
            counter.steps += 1
            start_ns = now

    def _stops_anyone(self, now: int) -> bool:
        hooks = self._hooks
        if "shed" in hooks.own and hooks.shed(self._waiting, now):
            return True
        return "sit_out" in hooks.own and bool(hooks.sit_out(self._batch.running, now))

    def _serves_the_rest(self, step: Step, budget: int) -> bool:
        """Gives a prompt its next chunk, if that is as before and nobody could be admitted."""
        left = budget - len(self._lockstep.members)
        for sequence, grant in step.grants.items():
            if self._planner.chunk(sequence, sequence.computed, left, step) != grant.tokens:
                return False
            left -= grant.tokens
        if self._waiting and self._planner.would_try_queue(left):
            return False
        if step.grants:
            self._repeats.advance_chunk(1)
        return True
