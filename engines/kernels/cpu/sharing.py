"""Shares numbered items of work among threads.

Each thread takes its own run of items in order, so it can prefetch the next. When those are gone
it helps the others, since cores differ in speed and items in size.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic
from numpy.typing import NDArray

Shares = NDArray[np.int64]  # a row for each thread

NEXT, STOP = range(2)  # the columns: the next item of a run, and where the run ends
COLUMNS = 16  # keeps each thread's row on a cache line of its own
NO_ITEM = -1


@njit(cache=True)
def divide(items: int, threads: int) -> Shares:
    """Returns equal runs of the items from 0 up to `items`, for `take`."""
    shares = np.empty((threads, COLUMNS), np.int64)
    for thread in range(threads):
        shares[thread, NEXT] = thread * items // threads
        shares[thread, STOP] = (thread + 1) * items // threads
    return shares


@njit(cache=True)
def take(shares: Shares, thread: int) -> int:
    """Returns an item that no other call returns, or NO_ITEM once all have been taken."""
    threads = len(shares)
    for turn in range(thread, thread + threads):
        owner = turn if turn < threads else turn - threads
        if shares[owner, NEXT] < shares[owner, STOP]:
            item: int = _fetch_and_increment(shares, owner * COLUMNS + NEXT)
            if item < shares[owner, STOP]:
                return item
    return NO_ITEM


@intrinsic
def _fetch_and_increment(typing_context: Any, counters: Any, index: Any) -> Any:
    """Adds 1 to `counters.flat[index]` atomically, and returns its value before."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, offset = args
        data = context.make_array(counters)(context, builder, array).data
        one = ir.IntType(64)(1)
        return builder.atomic_rmw("add", builder.gep(data, [offset]), one, "monotonic")

    return types.int64(counters, types.int64), emit
