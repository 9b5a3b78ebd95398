"""Continuous batching: how one step is put together."""

from collections.abc import Collection
from itertools import chain

from research.core.queue import by_place
from research.core.roster import Roster
from research.core.sequence import Sequence
from research.core.step import Grant, Step


class Planner:
    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.hooks, self.policy, self.kv = roster.hooks, roster.hooks.policy, roster.kv
        self._budget = 0  # of the step being planned
        self._left = 0

    def plan(self, step: Step) -> None:
        """Running requests get their blocks, then their tokens. What is left goes to the queue."""
        roster, hooks = self.roster, self.hooks
        resting = hooks.sit_out(roster.running, step.start_ns) if "sit_out" in hooks.own else ()
        if resting:
            roster.leave_lockstep(resting)
        ran_short = self._grow(step, resting)
        self._budget = (
            hooks.budget(step.start_ns) if "budget" in hooks.own else self.policy.token_budget
        )
        if len(roster.running) > self._budget:
            roster.leave_lockstep(roster.running)  # there may not be a token for each
        self._left = self._budget - len(roster.lockstep.members)
        if roster.stepwise:
            self._grant_running(step, resting)
        # Admitting into a pool that just ran out would only force the next preemption.
        while roster.queue.waiting and not ran_short and self._admit_next(step):
            pass

    def ready_to_end(self, done: list[Sequence]) -> list[Sequence]:
        """Of those whose output a step completed, who leaves now."""
        return done

    def _grow(self, step: Step, resting: Collection[Sequence]) -> bool:
        """Finds a slot for every known token, preempting until they fit. Returns whether anyone lost a seat."""
        roster, kv = self.roster, self.kv
        ran_short = False
        while True:
            # Admission covered all but the newest token, so nobody is short of more than one block.
            growers = [*roster.lockstep.growers()]
            for sequence in roster.stepwise:
                if (
                    sequence.known > len(sequence.blocks) * kv.block_size
                    and sequence not in resting
                ):
                    growers.append(sequence)
            if len(growers) <= kv.pool.free:
                break
            ran_short |= not roster.paused
            roster.preempt(self.hooks.victim(roster.paused or roster.running, step.start_ns), step)
        if growers:
            kv.add_one_block_each(growers)
        return ran_short

    def _grant_running(self, step: Step, resting: Collection[Sequence]) -> None:
        """Decodes first, then their drafts, then unfinished prompts."""
        roster, prompts = self.roster, []
        for sequence in roster.stepwise:
            if sequence in resting:
                continue
            if not sequence.decoding:
                prompts.append(sequence)
            elif self._left:
                step.grants[sequence] = Grant(sequence.computed, 1, True)
                self._left -= 1
        if roster.limits.draft_tokens:
            for sequence, grant in step.grants.items():
                self._add_drafts(sequence, grant)
        if len(prompts) > 1:
            prompts.sort(key=by_place)
        for sequence in prompts:
            if tokens := self._chunk(sequence.known - sequence.computed, self._left, step):
                self._grant(sequence, tokens, step)

    def _add_drafts(self, sequence: Sequence, grant: Grant) -> None:
        """Drafts use spare tokens and blocks only: a guess is not worth a preemption."""
        slots = (len(sequence.blocks) + self.kv.pool.free) * self.kv.block_size
        grant.drafts = min(
            self.roster.limits.draft_tokens,
            sequence.remaining - 1,
            self._left,
            slots - sequence.known,
        )
        self._left -= grant.drafts
        self.kv.grow(sequence, sequence.known + grant.drafts)

    def _admit_next(self, step: Step) -> bool:
        """Seats the head of the queue if it can. Nothing overtakes a head that has to wait."""
        roster = self.roster
        full = self._left <= 0 or len(roster.running) >= self.policy.max_batch_size
        if full and "displace" not in self.hooks.own:
            return False
        sequence = self.hooks.admit(roster.queue.heads(), step.start_ns)
        if sequence is None or sequence in step.preempted:
            return False
        slots, hits = roster.slots_to_admit(sequence), self.kv.cached_prefix(sequence)
        owed = sequence.known - max(sequence.computed, len(hits) * self.kv.block_size)

        victims: dict[Sequence, bool] = {}
        if not (roster.has_seat(sequence) and self.kv.fits(sequence, slots, hits)):
            victims = self._victims(sequence, slots, hits, step)
            if not victims:
                return False
        left = (
            self._left + sum(self._planned_tokens(victim, step) for victim in victims)
            if victims
            else self._left
        )
        tokens = self._chunk(owed, left, step)
        if not tokens:
            return False
        for victim, keep_kv in victims.items():
            roster.preempt(victim, step, keep_kv=keep_kv)
        self._left = left
        if sequence.transfer:
            roster.handoffs.pull(sequence.transfer, slots, hits, step)
        else:
            roster.seat(sequence, slots, hits, step)
            self._grant(sequence, tokens, step)
        return True

    def _victims(
        self, sequence: Sequence, slots: int, hits: list[int], step: Step
    ) -> dict[Sequence, bool]:
        """The fewest who make room for `sequence`, and whether each keeps its KV. Empty if there is no way."""
        roster = self.roster
        offered = iter(self.hooks.displace(sequence, roster.running, step.start_ns))
        unseated: list[Sequence] = []
        while not roster.has_seat(sequence, unseated):
            if (victim := next(offered, None)) is None:
                return {}
            unseated.append(victim)
        pausing, evicted = (unseated, []) if self.policy.pause_displaced else ([], unseated)
        paused = sorted(
            (other for other in roster.paused if other is not sequence), key=by_place, reverse=True
        )
        holders = chain(paused, pausing, offered)
        while not self.kv.fits(sequence, slots, hits, evicted):
            if (victim := next(holders, None)) is None:
                return {}
            evicted.append(victim)
        return dict.fromkeys(pausing, True) | dict.fromkeys(evicted, False)

    def _planned_tokens(self, sequence: Sequence, step: Step) -> int:
        if grant := step.grants.get(sequence):
            return grant.tokens + grant.drafts
        return 1 if sequence.lockstep else 0

    def _chunk(self, owed: int, left: int, step: Step) -> int:
        """How many of the owed tokens go into this step."""
        if left <= 0:
            return 0
        if owed <= left or self.policy.chunk_prefill:
            return min(owed, left)
        # A whole prompt that no step could hold runs as its step's only prefill.
        return (
            owed
            if owed > self._budget and all(sequence.decoding for sequence in step.grants)
            else 0
        )

    def _grant(self, sequence: Sequence, tokens: int, step: Step) -> None:
        step.grants[sequence] = Grant(
            sequence.computed, tokens, sequence.computed + tokens == sequence.known
        )
        self._left -= tokens
