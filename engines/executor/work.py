"""A step as plain data, which can cross to the model's thread or to a worker process."""

from collections.abc import Mapping
from dataclasses import dataclass

from research.core.sequence import Sequence
from research.core.step import Step
from research.workloads.job import Sampling

Yield = tuple[list[int], int]  # a row's new tokens, and how many drafts it tried


@dataclass(slots=True)
class Work:
    """One grant."""

    token_ids: list[int]
    start: int
    blocks: list[int]
    samples: bool
    sampling: Sampling
    drafts: int
    padding: int
    known: list[int]  # the prompt and the output so far, if a drafter needs them


def works_of(step: Step, known: Mapping[Sequence, list[int]], drafting: bool) -> list[Work]:
    return [
        Work(
            known[sequence][grant.start : grant.start + grant.tokens],
            grant.start,
            sequence.blocks,
            grant.samples,
            sequence.job.sampling,
            grant.drafts,
            grant.padding,
            known[sequence] if drafting else [],
        )
        for sequence, grant in step.grants.items()
    ]
