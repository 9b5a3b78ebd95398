"""Changes to a planned step, by a backend that has the last word on what runs."""

from collections.abc import Collection

from research.core.lifecycle import Lifecycle
from research.core.sequence import Sequence
from research.core.shortcut.lockstep import Lockstep
from research.core.step import Step


class Overruling:
    """What such a backend may do between `Scheduler.plan` and `Scheduler.confirm`."""

    def __init__(self, lifecycle: Lifecycle, lockstep: Lockstep) -> None:
        self._lifecycle = lifecycle
        self._lockstep = lockstep

    @property
    def in_lockstep(self) -> Collection[Sequence]:
        """Who decodes in the step without a grant."""
        return self._lockstep.members

    def skip(self, sequences: Collection[Sequence], step: Step) -> None:
        """Takes running requests out of the step. They keep their seats and their KV."""
        self._lockstep.dissolve(sequences)
        for sequence in sequences:
            step.grants.pop(sequence, None)

    def resize(self, sequence: Sequence, step: Step, start: int, tokens: int) -> None:
        """Has a request compute other tokens than it was granted. It has the KV of those before."""
        grant = step.grants[sequence]
        samples = start + tokens == sequence.known
        sequence.was_cut |= grant.samples and not samples
        sequence.computed = start
        grant.start = start
        grant.tokens = tokens
        grant.samples = samples

    def evict(self, sequence: Sequence, step: Step) -> None:
        """Preempts a running or paused request. Between two plans, give it an empty step."""
        self._lifecycle.preempt(sequence, step)
