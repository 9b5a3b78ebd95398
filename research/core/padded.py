"""Request-level batching: a batch starts together, is padded to a rectangle, and ends together."""

from research.core.memory.interface import NO_HIT
from research.core.planner import Planner
from research.core.sequence import Sequence
from research.core.step import DECODE, PADDING, PREFILL, Grant, Step


class PaddedPlanner(Planner):
    def plan(self, step: Step) -> None:
        """Gives every seat the same width, or starts the next batch once this one has ended."""
        if not any(map(_owed_tokens, self._batch.running)):
            if self._batch.in_flight:
                return
            # These were waiting for a member that has since been cancelled.
            for sequence in list(self._batch.running):
                self._lifecycle.end(sequence, "finished", step.planned_ns)
            self._fill_seats(step)
        width = max(map(_owed_tokens, self._batch.running), default=0)
        for sequence in self._batch.running:
            step.grants[sequence] = _padded_grant(sequence, width)

    def ready_to_end(self, complete: list[Sequence]) -> list[Sequence]:
        members = list(self._batch.running)
        if all(sequence.complete for sequence in members):
            return members
        return []

    def _fill_seats(self, step: Step) -> None:
        """Takes the longest prefix of the queue whose rectangle fits the pool and the context."""
        longest_prompt = 0
        longest_output = 0
        while self._queue.waiting:
            sequence = self._hooks.admit(self._queue, step.planned_ns)
            if sequence is None or not self._batch.has_seat(sequence):
                break
            longest_prompt = max(longest_prompt, sequence.job.prompt_tokens)
            longest_output = max(longest_output, sequence.job.output_tokens)
            slots = longest_prompt + longest_output - 1
            if not self._next_seat_fits(slots, longest_prompt):
                break
            self._lifecycle.seat(sequence, slots, NO_HIT, step)

        widest = max((sequence.reserved for sequence in self._batch.running), default=0)
        for sequence in self._batch.running:
            sequence.reserved = widest
            self._memory.claim(sequence, widest)

    def _next_seat_fits(self, slots: int, prompt: int) -> bool:
        """Whether the batch can have one more seat, if each of its seats has this many slots."""
        limits = self._limits
        seats = len(self._batch.running) + 1
        seat_bytes = limits.pool_bytes // seats
        fits = limits.bytes_for(slots, prompt) <= seat_bytes and slots < limits.context_tokens
        # `slots` comes from true output lengths. That is peeking, unless any would have fitted.
        always_fits = limits.bytes_for(limits.context_tokens, prompt) <= seat_bytes
        if seats > 1 and not (fits and always_fits):
            self._lifecycle.record.used_oracle = True
        return fits


def _owed_tokens(sequence: Sequence) -> int:
    """It owes none once it has stopped, or its last token has been planned."""
    if sequence.complete or not sequence.remaining:
        return 0
    return sequence.known - sequence.computed


def _padded_grant(sequence: Sequence, width: int) -> Grant:
    tokens = _owed_tokens(sequence)
    if not tokens:
        activity = PADDING
    elif sequence.is_decoding():
        activity = DECODE
    else:
        activity = PREFILL
    return Grant(
        activity,
        sequence.computed,
        tokens,
        sequence.blocks,
        samples=tokens > 0,
        from_placeholder=tokens > 0 and sequence.placeholders > 0,
        padding=width - tokens,
    )
