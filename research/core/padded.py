"""Request-level batching: a batch starts together, is padded to a rectangle, and ends together."""

from research.core.planner import Planner
from research.core.sequence import Sequence
from research.core.step import Grant, Step


class PaddedPlanner(Planner):
    def plan(self, step: Step) -> None:
        roster = self.roster
        if all(sequence.complete for sequence in roster.running):  # any others were cancelled
            for sequence in list(roster.running):
                roster.end(sequence, "finished", step.start_ns)
            self._fill_seats(step)
        width = max((sequence.known - sequence.computed for sequence in roster.running), default=0)
        for sequence in roster.running:
            tokens = 0 if sequence.complete else sequence.known - sequence.computed
            step.grants[sequence] = Grant(
                sequence.computed, tokens, tokens > 0, padding=width - tokens
            )

    def ready_to_end(self, done: list[Sequence]) -> list[Sequence]:
        batch = list(self.roster.running)
        return batch if done and all(sequence.complete for sequence in batch) else []

    def _fill_seats(self, step: Step) -> None:
        """Takes the longest prefix of the queue whose rectangle fits the pool and the model's context."""
        roster, limits = self.roster, self.roster.limits
        prompt = output = 0
        while roster.queue.waiting and (
            sequence := self.hooks.admit(roster.queue.heads(), step.start_ns)
        ):
            prompt, output = (
                max(prompt, sequence.job.prompt_tokens),
                max(output, sequence.job.output_tokens),
            )
            slots = prompt + output - 1
            blocks = (len(roster.running) + 1) * self.kv.blocks_for(slots)
            if (
                not roster.has_seat(sequence)
                or blocks > limits.blocks
                or slots >= limits.context_tokens
            ):
                break
            roster.seat(sequence, slots, [], step)
        widest = max((sequence.reserved for sequence in roster.running), default=0)
        for sequence in roster.running:
            sequence.reserved = widest
            self.kv.grow(sequence, widest)
