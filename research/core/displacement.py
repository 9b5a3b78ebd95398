"""Who makes way for the head of the queue, when the batch or the pool is full."""

from collections.abc import Collection
from itertools import chain

from research.core.lifecycle import Lifecycle
from research.core.memory.interface import CacheHit
from research.core.queue import by_place
from research.core.sequence import Sequence
from research.core.step import Step


def choose_victims(
    lifecycle: Lifecycle,
    offered: Collection[Sequence],
    sequence: Sequence,
    slots: int,
    prefix: CacheHit,
    step: Step,
) -> dict[Sequence, bool]:
    """The fewest who make room for `sequence`, each with whether it keeps its KV.

    They come from the parked requests, and the running ones that the policy has `offered`. There
    are none if there is no way to make room. Nobody is moved.
    """
    batch = lifecycle.batch
    memory = lifecycle.memory
    # Two requests that share what this step will write both have to stay in it.
    movable = (other for other in offered if not memory.shares_writes(other, step))

    unseated: list[Sequence] = []
    while not batch.has_seat(sequence, without=unseated):
        victim = next(movable, None)
        if victim is None:
            return {}
        unseated.append(victim)

    paused: list[Sequence] = []
    evicted: list[Sequence] = []
    if lifecycle.hooks.policy.pause_displaced:
        paused = unseated
    else:
        evicted = unseated

    # Blocks come first from those who are not running anyway, the worst ranked first.
    parked = [other for other in lifecycle.parked if other is not sequence]
    parked.sort(key=by_place, reverse=True)
    holders = chain(parked, paused, movable)
    while not memory.fits(sequence, slots, prefix, without=evicted):
        victim = next(holders, None)
        if victim is None:
            return {}
        evicted.append(victim)
    return dict.fromkeys(paused, True) | dict.fromkeys(evicted, False)
