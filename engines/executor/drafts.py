"""Guesses at a request's next tokens, for the model to verify in the same step as everyone else's.

The model chooses its own token at every position, and a draft is accepted only if it is that token.
So drafts change how soon the output comes, and never what it is, greedy or sampled.
"""

from array import array
from typing import Protocol

from engines.executor.paged_model import PagedModel
from engines.executor.step_input import Draftable, StepOutput, Verdict
from engines.kernels.batch import Row

NGRAM_SIZES = (4, 3, 2)  # longer matches are tried first
# Unicode's planes 1 to 16, whose million code points are all valid.
FIRST_CODE_POINT = 0x10000
CODE_POINTS = 0x100000


class Drafter(Protocol):
    def propose(self, rows: list[Row], draftables: list[Draftable]) -> list[list[int]]:
        """For each row, as many drafts as it may have, or fewer."""


def with_drafts(row: Row, drafts: list[int]) -> Row:
    logits = range(row.logits.start, row.logits.stop + len(drafts))
    return row._replace(token_ids=row.token_ids + drafts, logits=logits)


def verify(drafts: list[list[int]], chosen: list[int]) -> StepOutput:
    """`chosen` has the model's own token before each row's drafts, and after each of them."""
    output = StepOutput(token_ids=[], verdicts=[])
    first = 0
    for guesses in drafts:
        accepted = 0
        while accepted < len(guesses) and guesses[accepted] == chosen[first + accepted]:
            accepted += 1
        output.token_ids.extend(chosen[first : first + accepted + 1])
        output.verdicts.append(Verdict(len(guesses), accepted))
        first += len(guesses) + 1
    return output


class NgramDrafter:
    """Prompt lookup: proposes what followed the latest earlier use of the last few tokens."""

    def propose(self, rows: list[Row], draftables: list[Draftable]) -> list[list[int]]:
        return [look_up(history, count) for history, count in draftables]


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

    def propose(self, rows: list[Row], draftables: list[Draftable]) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in rows]
        # The first pass computes all that the target will, which keeps the two caches level.
        next_rows = {}
        for index, (row, draftable) in enumerate(zip(rows, draftables, strict=True)):
            end = row.start + len(row.token_ids) + draftable.drafts
            if end <= self._model.shape.context_tokens:  # which may be shorter than the target's
                next_rows[index] = _first_row(row, draftable)

        while next_rows:
            tokens = self._model.sample(list(next_rows.values())).tolist()
            sampling = [(index, row) for index, row in next_rows.items() if row.logits]
            next_rows = {}
            for (index, row), token in zip(sampling, tokens, strict=True):
                drafts[index].append(token)
                if len(drafts[index]) < draftables[index].drafts:
                    position = row.start + len(row.token_ids)
                    next_rows[index] = Row([token], position, row.handle, logits=range(1))
        return drafts


def _first_row(row: Row, draftable: Draftable) -> Row:
    start = row.start
    owes_only_the_last = start == len(draftable.history) - 1
    if owes_only_the_last and start > 0:
        # The draft model never ran its own last draft, and that may have been accepted.
        start -= 1
    token_ids = draftable.history[start : row.start + len(row.token_ids)]
    logits = range(0)
    if draftable.drafts:
        logits = range(len(token_ids) - 1, len(token_ids))
    return Row(token_ids, start, row.handle, logits)
