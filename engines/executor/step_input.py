"""A step and its result as plain data, which can cross to the model's thread or to a worker."""

from dataclasses import dataclass, field
from typing import NamedTuple

from engines.executor.request_state import Changes
from engines.kernels.batch import NO_DECODES, Decodes, Row
from research.core import Copy


class Draftable(NamedTuple):
    """What a drafter needs to know of a row."""

    history: list[int]  # all of the request's known tokens
    drafts: int  # the most that it may be given


@dataclass(slots=True)
class StepInput:
    copies: list[Copy] = field(default_factory=list)
    changes: Changes = field(default_factory=Changes)
    decodes: Decodes = NO_DECODES  # of the requests in lockstep
    rows: list[Row] = field(default_factory=list)  # one for each grant
    draftables: list[Draftable] = field(default_factory=list)  # likewise, if there is a drafter


class Verdict(NamedTuple):
    """What came of a row's drafts."""

    tried: int
    accepted: int


class StepOutput(NamedTuple):
    """For each decode, and then for each row that samples."""

    token_ids: list[int]  # end to end: one each, and one more for each accepted draft
    verdicts: list[Verdict]  # none without a drafter
