"""How many draft tokens a simulated step accepts."""

import random

from research.core.sequence import Sequence
from research.core.step import Result, Step


class Acceptance:
    """Each draft is accepted with the same probability, until the first that is not."""

    def __init__(self, rate: float = 0.0, seed: int = 0) -> None:
        self._rate = rate
        self._random = random.Random(seed)

    def draw(self, step: Step) -> dict[Sequence, Result]:
        results = {}
        for sequence, grant in step.grants.items():
            accepted = 0
            while accepted < grant.drafts and self._random.random() < self._rate:
                accepted += 1
            results[sequence] = Result(1 + accepted)
        return results
