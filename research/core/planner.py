"""Continuous batching: how one step is put together."""

from collections.abc import Collection

from research.core.displacement import choose_victims
from research.core.lifecycle import Lifecycle
from research.core.memory.interface import CacheHit
from research.core.queue import by_place
from research.core.sequence import Sequence
from research.core.shortcut.lockstep import Lockstep
from research.core.step import DECODE, PREFILL, RECOMPUTE, Grant, Step


class Planner:
    """Fills a step with grants. It moves requests as it must, but does not advance them."""

    def __init__(self, lifecycle: Lifecycle, lockstep: Lockstep) -> None:
        self._lifecycle = lifecycle
        self._lockstep = lockstep
        self._batch = lifecycle.batch
        self._queue = lifecycle.queue
        self._memory = lifecycle.memory
        self._limits = lifecycle.limits
        self._hooks = lifecycle.hooks
        self._policy = lifecycle.hooks.policy

        # These describe the step being planned.
        self._budget = 0
        self._left = 0
        self._ran_short = False

    def plan(self, step: Step) -> None:
        """Serves the decodes, then their drafts, then unfinished prompts, and then the queue."""
        batch = self._batch
        lockstep = self._lockstep
        self._ran_short = False
        resting: Collection[Sequence] = ()
        if "sit_out" in self._hooks.own:
            resting = self._hooks.sit_out(batch.running, step.planned_ns)
            lockstep.dissolve(resting)
        lockstep.grow()
        if batch.runnable:
            self._grow_decodes(step, resting)

        self._budget = self._hooks.budget(step.planned_ns)
        if len(batch.running) > self._budget:
            lockstep.dissolve(batch.running)  # there may not be a token for each
        self._left = self._budget - len(lockstep.members)
        if batch.runnable:
            self._serve_running(step, resting)

        # Admitting into a pool that has just run out would only force the next preemption.
        while self._queue.waiting and not self._ran_short:
            if not self._admit_next(step):
                break

    def ready_to_end(self, complete: list[Sequence]) -> list[Sequence]:
        """Who finishes now, given those whose output a step has just completed."""
        return complete

    def has_room_for(self, sequence: Sequence, spare_slots: float) -> bool:
        """Whether a queued sequence could be admitted without displacing anyone who runs."""
        if not self._batch.has_seat(sequence):
            return False
        slots = max(sequence.known, self._hooks.reserve(sequence, self._limits.most_slots))
        parked = [other for other in self._lifecycle.parked if other is not sequence]
        prefix = self._memory.cached_prefix(sequence)
        return self._memory.fits(sequence, slots, prefix, parked, spare_slots)

    def would_try_queue(self, left: int) -> bool:
        """Whether a step with so many tokens left could admit anyone."""
        has_room = left > 0 and len(self._batch.running) < self._policy.max_batch_size
        return has_room or "displace" in self._hooks.own

    # Running requests

    def _grow_decodes(self, step: Step, resting: Collection[Sequence]) -> None:
        for sequence in list(self._batch.runnable):
            if sequence.is_decoding() and sequence not in resting:
                self._claim(sequence, sequence.known, step)

    def _serve_running(self, step: Step, resting: Collection[Sequence]) -> None:
        prompts = []
        for sequence in self._batch.runnable:
            if sequence in resting:
                continue
            if not sequence.is_decoding():
                prompts.append(sequence)
            elif self._left > 0:
                self._grant_decode(sequence, step)

        if self._limits.draft_tokens:
            for sequence, grant in step.grants.items():
                self._add_drafts(sequence, grant)

        if len(prompts) > 1:
            prompts.sort(key=by_place)
        for sequence in prompts:
            if sequence.status != "running":
                continue  # an earlier prompt has just taken its blocks
            tokens = self.chunk(sequence, sequence.computed, self._left, step)
            if tokens and self._claim(sequence, sequence.computed + tokens, step):
                self._grant(sequence, tokens, step)

    def _claim(self, sequence: Sequence, slots: int, step: Step) -> bool:
        """Preempts until a running sequence has `slots`. Returns False if it had to go itself."""
        while sequence.status == "running":
            if self._memory.claim(sequence, slots):
                return True
            # Parked requests give way first, since that costs nobody a seat.
            candidates: Collection[Sequence] = self._lifecycle.parked
            if not candidates:
                candidates = self._batch.running
                self._ran_short = True
            victim = self._hooks.victim(candidates, step.planned_ns)
            self._left += self._granted_tokens(victim, step)
            self._lifecycle.preempt(victim, step)
        return False

    def _add_drafts(self, sequence: Sequence, grant: Grant) -> None:
        """Drafts use only spare tokens and blocks: a guess is not worth a preemption."""
        grant.drafts = min(self._limits.draft_tokens, max(sequence.remaining - 1, 0), self._left)
        while not self._memory.claim(sequence, sequence.known + grant.drafts):
            grant.drafts -= 1
        self._left -= grant.drafts

    # The queue

    def _admit_next(self, step: Step) -> bool:
        """Admits the head of the queue if it can. Nothing overtakes a head that has to wait."""
        if not self.would_try_queue(self._left):
            return False
        step.tried_queue = True
        sequence = self._hooks.admit(self._queue, step.planned_ns)
        if sequence is None or sequence in step.preempted or sequence.placeholders:
            return False

        # It needs room for all its known tokens. With room for only a chunk, it would be
        # preempted before long.
        reservation = self._hooks.reserve(sequence, self._limits.most_slots)
        slots = max(sequence.known, reservation)
        prefix = self._memory.cached_prefix(sequence)
        if self._batch.has_seat(sequence) and self._memory.fits(sequence, slots, prefix):
            tokens = self._first_chunk(sequence, prefix, self._left, step)
        else:
            offered = self._hooks.displace(sequence, self._batch.running, step.planned_ns)
            if not offered and not self._lifecycle.parked:
                return False
            # Those who make way will not write what they were granted, so it counts on none of it.
            prefix = self._memory.cached_prefix(sequence, before=step)
            tokens = self._displace(offered, sequence, slots, prefix, step)
        if not tokens:
            # In a fuller pool it may no longer fit, and would then be offered others' tokens.
            if "displace" in self._hooks.own:
                step.repeatable = False
            return False

        if sequence.transfer:
            self._lifecycle.start_receiving(sequence.transfer, slots, prefix, step)
            return True
        if self._policy.reserve_prompt is False:
            slots = max(reservation, max(sequence.computed, prefix.tokens) + tokens)
        self._lifecycle.seat(sequence, slots, prefix, step)
        self._grant(sequence, tokens, step)
        return True

    def _displace(
        self,
        offered: Collection[Sequence],
        sequence: Sequence,
        slots: int,
        prefix: CacheHit,
        step: Step,
    ) -> int:
        """Makes room for a sequence and returns its first chunk, or does nothing and returns 0."""
        for other in offered:
            self._lockstep.update_table(other)
        victims = choose_victims(self._lifecycle, offered, sequence, slots, prefix, step)
        if victims is None:
            return 0
        left = self._left + sum(self._granted_tokens(victim, step) for victim in victims.everyone)
        tokens = self._first_chunk(sequence, prefix, left, step)
        if not tokens:
            return 0
        self._left = left
        for victim in victims.everyone:
            if victim in victims.evicted:
                self._lifecycle.preempt(victim, step)
            else:
                self._lifecycle.pause(victim, step)
        return tokens

    def _first_chunk(self, sequence: Sequence, prefix: CacheHit, left: int, step: Step) -> int:
        start = sequence.computed
        if prefix.tokens:
            start = max(start, prefix.tokens)
            step.repeatable = False  # any later step may evict the prefix, and change the answer
        return self.chunk(sequence, start, left, step)

    # Tokens

    def chunk(self, sequence: Sequence, start: int, left: int, step: Step) -> int:
        """How many of the tokens from `start` on go into this step."""
        if left <= 0:
            return 0
        if sequence.is_decoding():
            return 1
        wanted = self._hooks.chunk(sequence, sequence.known - start, left, self._lifecycle.now)
        if wanted <= left:
            return wanted
        if self._policy.chunk_prefill or sequence.was_cut:
            return left
        # A whole prompt that no step could hold runs as its step's only prefill.
        only_decodes = all(grant.activity is DECODE for grant in step.grants.values())
        if wanted > self._budget and only_decodes:
            return wanted
        return 0

    def _grant(self, sequence: Sequence, tokens: int, step: Step) -> None:
        if sequence.is_decoding():
            self._grant_decode(sequence, step)
            return
        start = sequence.computed
        end = start + tokens
        activity = RECOMPUTE if start < sequence.lost_upto else PREFILL
        self._memory.publish(sequence, end)
        grant = Grant(activity, start, tokens, sequence.blocks, samples=end == sequence.known)
        step.grants[sequence] = grant
        self._left -= tokens

    def _grant_decode(self, sequence: Sequence, step: Step) -> None:
        grant = Grant(DECODE, sequence.computed, 1, sequence.blocks, samples=True)
        if sequence.placeholders:
            grant.from_placeholder = True
        step.grants[sequence] = grant
        self._left -= 1

    def _granted_tokens(self, sequence: Sequence, step: Step) -> int:
        """How much of the budget would come back if the sequence left the step."""
        if sequence in self._lockstep.members:
            return 1
        grant = step.grants.get(sequence)
        if grant is None:
            return 0
        return grant.tokens + grant.drafts
