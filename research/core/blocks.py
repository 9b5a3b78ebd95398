"""Block numbers, which the engine uses as places in its KV tensors."""

from array import array
from collections.abc import MutableSequence

Blocks = MutableSequence[int]  # always from `no_blocks`, since a list cannot be added to an array


def no_blocks() -> Blocks:
    """An array, which copies a long prompt's thousands of numbers without looking at each."""
    return array("I")


class BlockNumbers:
    """Numbers are made only as they are needed, so a vast pool costs nothing until it is used."""

    def __init__(self) -> None:
        self.made = 0
        self.empty = no_blocks()  # those whose blocks hold nothing

    def collect(self, count: int) -> Blocks:
        """`count` must be 1 or more."""
        blocks = self.empty[-count:]
        del self.empty[-count:]
        missing = count - len(blocks)
        if missing:
            blocks.extend(range(self.made, self.made + missing))
            self.made += missing
        return blocks
