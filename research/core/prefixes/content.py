"""What is known of a request's tokens: their ids, a trace's hashes, or nothing."""

from collections.abc import Hashable
from itertools import compress, count
from operator import ne

from msgspec import Struct

from research.workloads.job import Job


class Grid(Struct, frozen=True, cache_hash=True):
    """How ids or hashes lie on the pool's blocks: so many `values` span so many `blocks`."""

    values: int
    blocks: int
    of_hashes: bool

    def span(self, start: int, end: int) -> slice:
        """The values that the blocks from `start` to `end` add to those before them."""
        return slice(-(-start * self.values // self.blocks), -(-end * self.values // self.blocks))

    def blocks_in(self, values: int) -> int:
        """How many leading blocks this many values describe."""
        return values * self.blocks // self.values


class Content:
    """Two requests share their first blocks if the values that describe those are equal.

    Past `shareable` blocks nothing is known. Only the request itself can find those again, after a
    preemption.
    """

    __slots__ = ("_job", "_owner", "grid", "shareable", "values")

    def __init__(self, job: Job, owner: int, block_size: int) -> None:
        self._job = job
        self._owner = owner
        if job.token_ids is None and job.hashes is not None:
            tokens, values = job.hashes.block_tokens.as_integer_ratio()
            self.grid = Grid(values * block_size, tokens, of_hashes=True)
            self.values = list(job.hashes.values)
            self.shareable = job.hashes.tokens // block_size
        else:
            self.grid = Grid(block_size, 1, of_hashes=False)
            self.values = list(job.token_ids or ())
            self.shareable = self.grid.blocks_in(len(self.values))

    def add_output(self, output_ids: list[int]) -> None:
        """Takes in those of a request's output tokens that it does not have yet."""
        prompt_ids = self._job.token_ids
        if prompt_ids is not None:
            self.values += output_ids[len(self.values) - len(prompt_ids) :]
            self.shareable = self.grid.blocks_in(len(self.values))

    def key(self, block: int) -> Hashable:
        """Tells a block from the others that could follow the same prefix."""
        if block >= self.shareable:
            return self._owner
        return (self.grid, *self.values[self.grid.span(block, block + 1)])

    def agrees_until(self, start: int, end: int, others: list[int]) -> int:
        """The first of these blocks that is not known to be as `others` describe, or else `end`."""
        span = self.grid.span(start, end)
        own = self.values[span]
        if own != others:
            same = next(compress(count(), map(ne, own, others)), len(own))
            end = self.grid.blocks_in(span.start + same)
        return end if end < self.shareable else self.shareable
