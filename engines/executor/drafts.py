"""Guesses at a request's next tokens, for the model to verify in the same step as everyone else's.

The model chooses its own token at every position, and a draft is accepted only if it is that token.
So drafts change how soon the output comes, and never what it is, greedy or sampled.
"""

from array import array
from dataclasses import dataclass
from typing import Protocol

from engines.executor.batch import Row
from engines.executor.paged_model import PagedModel
from engines.executor.sampler import sample
from research.workloads.job import Sampling


@dataclass(slots=True)
class Guess:
    """One row of a step. The drafter appends up to `wanted` tokens to `drafts`."""

    tokens: list[int]  # all that are known
    start: int
    end: int  # the step computes `tokens[start:end]`
    blocks: list[int]
    sampling: Sampling
    wanted: int
    drafts: list[int]


class Drafter(Protocol):
    def propose(self, guesses: list[Guess]) -> None: ...


class NgramDrafter:
    """Prompt lookup: finds the latest earlier use of the last few tokens, and proposes what followed it."""

    def propose(self, guesses: list[Guess]) -> None:
        for guess in guesses:
            if guess.wanted:
                guess.drafts += look_up(guess.tokens, guess.wanted)


def look_up(tokens: list[int], count: int) -> list[int]:
    # As one character for each token, the search is Python's own. Planes 1 to 16 hold a million of them.
    text = array("I", [token % 0x100000 + 0x10000 for token in tokens]).tobytes().decode("utf-32")
    for size in (4, 3, 2):
        if len(text) > size and (at := text.rfind(text[-size:], 0, len(text) - 1)) >= 0:
            following = tokens[at + size : at + size + count]
            return (following * count)[:count]  # a match near the end is a loop
    return []


class ModelDrafter:
    """A smaller model with the same vocabulary. Its KV cache mirrors the target's, through the same block tables."""

    def __init__(self, model: PagedModel) -> None:
        self._model = model

    def propose(self, guesses: list[Guess]) -> None:
        # It computes every token that the target does. When drafting it starts one back, since it never ran
        # its own last draft, and that may have been accepted.
        rows = []
        for guess in guesses:
            start = guess.start - (guess.start == len(guess.tokens) - 1 > 0)
            count = guess.end - start
            rows.append(
                Row(
                    guess.tokens[start : guess.end],
                    start,
                    guess.blocks,
                    range(count - (guess.wanted > 0), count),
                )
            )
        while rows:
            guesses = [guess for guess in guesses if len(guess.drafts) < guess.wanted]
            choices = [(guess.sampling, guess.end + len(guess.drafts)) for guess in guesses]
            for guess, token in zip(
                guesses, sample(self._model.logits(rows), choices), strict=True
            ):
                guess.drafts.append(token)
            rows = [
                Row(guess.drafts[-1:], guess.end + len(guess.drafts) - 1, guess.blocks, range(1))
                for guess in guesses
                if len(guess.drafts) < guess.wanted
            ]
