"""A step as plain data, which can cross to the model's thread or to a worker process."""

from dataclasses import dataclass, field
from typing import NamedTuple

from research.core import Copy, Grant, Step
from research.workloads.job import Sampling


@dataclass(slots=True)
class StepInput:
    """The lists after `copies` have one entry for each grant."""

    copies: list[Copy]
    grants: list[Grant] = field(default_factory=list)
    token_ids: list[list[int]] = field(default_factory=list)  # empty for a placeholder
    samplings: list[Sampling] = field(default_factory=list)
    histories: list[list[int]] = field(default_factory=list)  # all known tokens, for a drafter
    # For the index of each grant whose token is a placeholder, the index of the grant in the step
    # before that samples it.
    fed_by: dict[int, int] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        step: Step,
        previous: Step | None,
        known: list[list[int]],
        *,
        drafting: bool,
    ) -> "StepInput":
        """`previous` is the step still in flight, and `known` each grant's committed tokens."""
        step_input = cls(step.copies, list(step.grants.values()))
        previous_index = {}
        if previous is not None:
            previous_index = {sequence: index for index, sequence in enumerate(previous.grants)}
        for index, (sequence, grant) in enumerate(step.grants.items()):
            history = known[index]
            step_input.token_ids.append(history[grant.start : grant.start + grant.tokens])
            step_input.samplings.append(sequence.job.sampling)
            if grant.from_placeholder:
                step_input.fed_by[index] = previous_index[sequence]
            if drafting:
                step_input.histories.append(history)
        return step_input


class GrantOutput(NamedTuple):
    """What the model made of one grant."""

    token_ids: list[int]  # its accepted drafts and one more, or none if it does not sample
    drafts: int  # that were tried
