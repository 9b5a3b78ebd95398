"""How many draft tokens a simulated step accepts."""

import random

from research.core import Sample, Sequence, Step


class Acceptance:
    """Each draft is accepted with the same probability, until the first that is not."""

    def __init__(self, rate: float = 0.0, seed: int = 0) -> None:
        self._rate = rate
        self._random = random.Random(seed)

    def draw(self, step: Step) -> dict[Sequence, Sample]:
        """What each of the step's grants yields."""
        samples = {}
        for sequence, grant in step.grants.items():
            accepted = 0
            while accepted < grant.drafts and self._random.random() < self._rate:
                accepted += 1
            samples[sequence] = Sample(tokens=1 + accepted)
        return samples
