"""Guesses at a request's next tokens, for the model to verify in the same step as everyone else's.

The model chooses its own token at every position, and a draft is accepted only if it is that token.
So drafts change how soon the output comes, and never what it is, greedy or sampled.
"""

from array import array
from typing import Protocol

from engines.executor.paged_model import PagedModel
from engines.executor.sampler import Draw, sample
from engines.executor.step_input import StepInput
from engines.kernels.batch import Row
from research.core import Grant

NGRAM_SIZES = (4, 3, 2)  # longer matches are tried first
# Unicode's planes 1 to 16, whose million code points are all valid.
FIRST_CODE_POINT = 0x10000
CODE_POINTS = 0x100000


class Drafter(Protocol):
    def propose(self, step: StepInput) -> list[list[int]]:
        """For each grant, as many drafts as it allows, or fewer."""


class NgramDrafter:
    """Prompt lookup: proposes what followed the latest earlier use of the last few tokens."""

    def propose(self, step: StepInput) -> list[list[int]]:
        return [
            look_up(history, grant.drafts)
            for grant, history in zip(step.grants, step.histories, strict=True)
        ]


def look_up(tokens: list[int], count: int) -> list[int]:
    """`count` drafts, or none if the last few tokens have not come up before."""
    if not count:
        return []
    # With one character for each token, the search is Python's own.
    code_points = array("I", [token % CODE_POINTS + FIRST_CODE_POINT for token in tokens])
    text = code_points.tobytes().decode("utf-32")
    for size in NGRAM_SIZES:
        match = text.rfind(text[-size:], 0, len(text) - 1)
        if match >= 0:
            following = tokens[match + size : match + size + count]
            return (following * count)[:count]  # a match near the end is a loop
    return []


class ModelDrafter:
    """A smaller model with the same vocabulary. Its KV cache has the target's block tables."""

    def __init__(self, model: PagedModel) -> None:
        self._model = model

    def propose(self, step: StepInput) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in step.grants]
        # The first pass computes all that the target will, which keeps the two caches level.
        rows = list(map(_first_row, step.grants, step.histories))
        wanting = [index for index, grant in enumerate(step.grants) if grant.drafts]
        while rows:
            positions = [len(step.histories[index]) + len(drafts[index]) for index in wanting]
            samplings = [step.samplings[index] for index in wanting]
            draws = list(map(Draw, samplings, positions))
            tokens = sample(self._model.logits(rows), draws).tolist()

            rows = []
            still_wanting = []
            for index, position, token in zip(wanting, positions, tokens, strict=True):
                grant = step.grants[index]
                drafts[index].append(token)
                if len(drafts[index]) < grant.drafts:
                    rows.append(Row([token], position, grant.blocks, logits=range(1)))
                    still_wanting.append(index)
            wanting = still_wanting
        return drafts


def _first_row(grant: Grant, history: list[int]) -> Row:
    start = grant.start
    owes_only_the_last = start == len(history) - 1
    if owes_only_the_last and start > 0:
        # The draft model never ran its own last draft, and that may have been accepted.
        start -= 1
    token_ids = history[start : grant.start + grant.tokens]
    logits = range(0)
    if grant.drafts:
        logits = range(len(token_ids) - 1, len(token_ids))
    return Row(token_ids, start, grant.blocks, logits)
