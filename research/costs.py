"""What a step's cost depends on, and the estimates that a policy may ask for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol


class Shape(NamedTuple):
    """A batch as the hardware sees it. A context counts the tokens already in the KV cache."""

    chunks: Sequence[tuple[int, int]] = ()  # (tokens, context) of each row of several tokens
    decodes: int = 0  # rows that compute one token
    decode_context: int = 0  # their contexts, summed
    longest_context: int = 0  # and the longest of them
    logits: int = 0  # positions that go through the output head

    @property
    def tokens(self) -> int:
        tokens = self.decodes
        for width, _ in self.chunks:
            tokens += width
        return tokens


def shape_after(shape: Shape, steps: int) -> Shape:
    """The shape that a step has once it has been repeated so many times."""
    chunks, decodes, context, longest, logits = shape
    chunks = [(tokens, start + steps * tokens) for tokens, start in chunks]
    if decodes:
        context += steps * decodes
        longest += steps
    return Shape(chunks, decodes, context, longest, logits)


class Costs(Protocol):
    def step_s(self, shape: Shape) -> float:
        """How long a step of this shape takes."""

    def swap_s(self, tokens: int) -> float:
        """How long this many tokens' KV takes to copy one way between device and host."""


@dataclass(frozen=True)
class Roofline:
    """Rough costs without a profile: a step takes the longer of reading weights and computing."""

    floor_s: float
    token_s: float
    context_token_s: float
    swap_token_s: float

    def step_s(self, shape: Shape) -> float:
        context = shape.decode_context + sum(start for _, start in shape.chunks)
        return max(self.floor_s, self.token_s * shape.tokens) + self.context_token_s * context

    def swap_s(self, tokens: int) -> float:
        return self.swap_token_s * tokens
