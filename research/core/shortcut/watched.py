"""Repeats for a policy that hears of every step, or has a say in it.

Its hooks are called just as they would be, and the rest of planning and committing is left out. The
repeats stop at the first answer that changes the step.
"""

from research.clock import Times
from research.core.lifecycle import Lifecycle
from research.core.planner import Planner
from research.core.shortcut.lockstep import Lockstep
from research.core.shortcut.repeats import Repeats
from research.core.step import Step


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
        self._waiting = lifecycle.queue.waiting
        self._repeated_ns = 0  # when the latest repeat ended

    def report(self, step: Step, now: int) -> None:
        """Calls `on_step` for a step that has just been logged."""
        if "on_step" in self._hooks.own:
            record = self._lifecycle.record
            progress = self._lockstep.progress(step, record.steps - 1)
            if progress:
                self._hooks.on_step(progress, max(step.start_ns, self._repeated_ns), now)

    def limit(self) -> int:
        """As `Repeats.limit`, if the policy's answers allow."""
        newest = self._batch.in_flight[-1]
        if len(newest.grants) > 1 or self._batch.runnable.keys() != newest.grants.keys():
            return 0  # someone was passed over, and would be asked about again
        if self._waiting and newest.tried_queue:
            return 0
        return self._repeats.limit()

    def run(self, end_ns: Times) -> int:
        """As `Repeats.run`, and returns how many times the step was planned again."""
        hooks = self._hooks
        lifecycle = self._lifecycle
        lockstep = self._lockstep
        oldest = self._batch.in_flight[0]
        chunks = oldest.grants.copy()
        progress = []
        if "on_step" in hooks.own:
            progress = lockstep.progress(oldest, lifecycle.record.steps)
        may_stop_anyone = "shed" in hooks.own or "sit_out" in hooks.own
        only_decodes = not (chunks or self._waiting or "budget" in hooks.own)
        running = len(self._batch.running)
        start_ns = max(oldest.start_ns, self._repeated_ns)

        kv_blocks = []
        for now in end_ns:
            lifecycle.now = now
            hooks.answers.clear()
            if progress:
                hooks.on_step(progress.copy(), start_ns, now)
            if may_stop_anyone and self._stops_anyone(now):
                break
            in_use = lockstep.grow_once()
            # Any hook may have changed the policy's settings.
            has_no_question = only_decodes and hooks.policy.token_budget >= running
            if not (has_no_question or self._grants_the_same(oldest, now)):
                break
            if chunks:
                self._repeats.advance_chunks(chunks, 1)
            lockstep.advance()
            kv_blocks.append(in_use)
            start_ns = now

        self._repeated_ns = start_ns
        repeats = len(kv_blocks)
        if repeats < len(end_ns):
            hooks.keep_answers()
        if repeats:
            self._repeats.log(chunks, end_ns[:repeats], kv_blocks)
        return repeats

    # These ask what `Scheduler.plan` would, in its order, up to the first difference.

    def _stops_anyone(self, now: int) -> bool:
        hooks = self._hooks
        if "shed" in hooks.own and hooks.shed(self._waiting, now):
            return True
        return "sit_out" in hooks.own and bool(hooks.sit_out(self._batch.running, now))

    def _grants_the_same(self, step: Step, now: int) -> bool:
        budget = self._hooks.budget(now)
        if budget < len(self._batch.running):
            return False
        left = budget - len(self._lockstep.members)
        for sequence, grant in step.grants.items():
            if self._planner.chunk(sequence, sequence.computed, left, step) != grant.tokens:
                return False
            left -= grant.tokens
        return not (self._waiting and self._planner.would_try_queue(left))
