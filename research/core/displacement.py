"""Who makes way for the head of the queue, when the batch or the pool is full."""

from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from research.core.lifecycle import Lifecycle
from research.core.memory.interface import CacheHit
from research.core.queue import by_place
from research.core.sequence import Sequence
from research.core.step import Step


class Victims(NamedTuple):
    everyone: list[Sequence]  # in the order in which they go
    evicted: list[Sequence]  # those of them who lose their KV; the others only pause


def choose_victims(
    lifecycle: Lifecycle,
    offered: Collection[Sequence],
    sequence: Sequence,
    slots: int,
    prefix: CacheHit,
    step: Step,
) -> Victims | None:
    """The fewest who make room for `sequence`, or None if there is no way. Nobody is moved.

    They come from the parked requests, and from the running ones that the policy has `offered`.
    """
    memory = lifecycle.memory
    # Two requests that share what this step will write both have to stay in it.
    entangled = memory.sharing_writes(step)
    movable = deque(other for other in offered if other not in entangled)

    unseated: list[Sequence] = []
    while not lifecycle.batch.has_seat(sequence, without=unseated):
        if not movable:
            return None
        unseated.append(movable.popleft())

    # Blocks come first from those who are not running anyway, the worst ranked first.
    parked = [other for other in lifecycle.parked if other is not sequence]
    parked.sort(key=by_place, reverse=True)
    if lifecycle.hooks.policy.pause_displaced:
        evicted = []
        holders = deque([*parked, *unseated, *movable])
    else:
        evicted = list(unseated)
        holders = deque([*parked, *movable])
    while not memory.fits(sequence, slots, prefix, without=evicted):
        if not holders:
            return None
        evicted.append(holders.popleft())

    others = [other for other in evicted if other not in unseated]
    return Victims(unseated + others, evicted)
