"""Finds the fewest replicas that pass a test, on the assumption that more never hurt."""

from bisect import bisect_left
from collections.abc import Callable

from experiments.planning.layouts import Layout, Pool

Passes = Callable[[Layout], bool]


def size(guess: Layout, passes: Passes, most_gpus: int, *pools: Pool) -> Layout | None:
    """Returns a layout that passes, and would not with a replica less in any of these pools.

    Returns None if none does within `most_gpus`. The nearer the guess, the fewer are tested.
    """
    grown = grow(guess, passes, most_gpus, *pools)
    return shrink(grown, passes, *pools) if grown else None


def grow(layout: Layout, passes: Passes, most_gpus: int, *pools: Pool) -> Layout | None:
    """Adds as few replicas as will pass to each of these pools, by default to all."""
    most = room(layout, most_gpus, *pools)
    if most < 0:
        return None
    extra = _first(lambda count: passes(layout.resized(count, *pools)), most + 1)
    return layout.resized(extra, *pools) if extra <= most else None


def shrink(layout: Layout, passes: Passes, *pools: Pool) -> Layout:
    """Takes replicas from these pools in turn, by default from all, until none can spare one."""
    while True:
        before = layout
        for pool in pools or layout.pools:
            layout = _shrink_pool(layout, pool, passes)
        if layout == before:
            return layout


def room(layout: Layout, most_gpus: int, *pools: Pool) -> int:
    """Returns how many more replicas each of these pools could have; below 0 if it is too large."""
    return (most_gpus - layout.gpus) // (layout.tensor_parallel * len(pools or layout.pools))


def _shrink_pool(layout: Layout, pool: Pool, passes: Passes) -> Layout:
    def needs_the_rest(removed: int) -> bool:
        return not passes(layout.resized(-(removed + 1), pool))

    unneeded = _first(needs_the_rest, layout.size(pool) - 1)
    return layout.resized(-unneeded, pool)


def _first(holds: Callable[[int], bool], limit: int) -> int:
    """Returns the least number below `limit` for which it holds, or else `limit`.

    It gallops before it bisects, since the answer is often 0.
    """
    low = 0
    high = 0
    while high < limit and not holds(high):
        low = high + 1
        high = 2 * high + 1
    return bisect_left(range(limit), True, lo=low, hi=min(high, limit), key=holds)
