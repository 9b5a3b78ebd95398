"""Who has a seat, and which steps are in flight for them."""

from collections import deque
from collections.abc import Collection
from operator import attrgetter

from research.core.sequence import Sequence
from research.core.step import Step
from research.policy import Policy
from research.views import Request

by_admission = attrgetter("admission")


class RunningBatch:
    """The seats of one replica. Its dicts keep their order of admission."""

    def __init__(self, policy: Policy) -> None:
        self.running: dict[Sequence, Request] = {}  # each with the policy's view of it
        # Those of them that the next plan must visit. The others are in lockstep, or have had
        # their last step here planned and only wait for it to end.
        self.runnable: dict[Sequence, None] = {}
        self.receiving: dict[Sequence, None] = {}  # each keeps a seat free while its KV arrives
        self.in_flight: deque[Step] = deque()  # planned and not committed, oldest first
        self._policy = policy
        self._tier_caps: dict[Sequence, int] = {}  # of running requests whose tiers cap the batch
        self._admissions = 0

    def has_seat(self, sequence: Sequence, without: Collection[Sequence] = ()) -> bool:
        """Whether a waiting sequence could join, if the running ones in `without` had left."""
        taken = len(self.running) + len(self.receiving) - len(without)
        own_cap = sequence.job.tier.max_batch_size
        if own_cap is not None and taken >= own_cap:
            return False
        for other, cap in self._tier_caps.items():
            if taken >= cap and other not in without:
                return False
        return taken < self._policy.max_batch_size

    def add(self, sequence: Sequence) -> None:
        self._admissions += 1
        sequence.admission = self._admissions
        self.running[sequence] = sequence.view
        self.runnable[sequence] = None
        cap = sequence.job.tier.max_batch_size
        if cap is not None:
            self._tier_caps[sequence] = cap

    def remove(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self.runnable.pop(sequence, None)
        self._tier_caps.pop(sequence, None)

    def make_runnable(self, sequences: Collection[Sequence]) -> None:
        """Has the next plan visit these running sequences again, in their order of admission."""
        visited = {*self.runnable, *sequences}
        self.runnable = {sequence: None for sequence in self.running if sequence in visited}

    def last_step_with(self, sequence: Sequence) -> Step | None:
        """The newest step in flight that has a grant for the sequence."""
        for step in reversed(self.in_flight):
            if sequence in step.grants:
                return step
        return None
