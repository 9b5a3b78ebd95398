"""What the core needs of KV memory.

Block numbers, sharing, eviction order, and what each kind of layer keeps all stay behind it.
"""

from collections.abc import Collection
from typing import Any, Protocol

from msgspec import Struct

from research.core.blocks import Blocks
from research.core.limits import Limits
from research.core.sequence import Sequence
from research.core.step import Copy, Step


class CacheHit(Struct, frozen=True):
    """The start of a waiting sequence that is already in memory. It holds until memory changes."""

    tokens: int
    host_tokens: int = 0  # the last of them, which must be copied back from the host
    found: Any = None  # only the memory that made it reads this


NO_HIT = CacheHit(0)


class Pool(Protocol):
    """A memory as a whole. The shortcut grows many sequences at once by going to it directly."""

    @property
    def free(self) -> int:
        """The bytes that nobody holds, as `Limits.block_bytes` counts them."""

    @property
    def retention_end_ns(self) -> int:
        """When `end_retentions` may next change the order of eviction."""

    def end_retentions(self, now: int) -> None:
        """Stops sparing the cached blocks whose time is up."""

    def set_aside(self, size_bytes: int) -> None:
        """Takes room, evicting what it must. The caller has checked that enough is free."""

    def collect(self, count: int) -> Blocks:
        """Hands out blocks for a table, whose room has been set aside."""


class Memory(Protocol):
    limits: Limits
    # What must move to or from the host before the step being planned runs, in order. Whoever
    # takes these empties the list.
    copies: list[Copy]

    @property
    def pool(self) -> Pool: ...

    # Questions

    @property
    def free_tokens(self) -> int:
        """Slots that nobody holds. Those that only cache a prefix count as free."""

    def next_block_bytes(self, sequence: Sequence) -> int:
        """What one more block takes, unless the sequence outgrows a window with it."""

    def cached_prefix(self, sequence: Sequence, before: Step | None = None) -> CacheHit:
        """What a waiting sequence need not compute.

        That includes what the step being planned will write, unless it is given as `before`.
        """

    def fits(
        self,
        sequence: Sequence,
        slots: int,
        prefix: CacheHit,
        without: Collection[Sequence] = (),
        spare_slots: float = 0,
    ) -> bool:
        """Whether a waiting sequence could hold `slots` and leave `spare_slots` free.

        Those in `without` are taken to hold none.
        """

    def sharing_writes(self, step: Step) -> Collection[Sequence]:
        """Those in a step who share with another some KV that the step has yet to write."""

    # Taking

    def attach(self, sequence: Sequence, slots: int, prefix: CacheHit) -> None:
        """Gives a waiting sequence `slots` that `fits`, and counts the prefix as computed.

        Whatever it has on the host is copied back.
        """

    def claim(self, sequence: Sequence, slots: int) -> bool:
        """Grows a running sequence to at least `slots`. If they are not free, it takes nothing."""

    def publish(self, sequence: Sequence, tokens: int) -> None:
        """Lets others hit its first `tokens`, which are written by the end of this step."""

    # Giving back

    def retract(self, sequence: Sequence) -> None:
        """Hides whatever was published past `computed`: that grant will not run after all."""

    def slide(self, sequence: Sequence) -> None:
        """Frees what windowed layers no longer need, now that `computed` has moved on."""

    def trim(self, sequence: Sequence, slots: int) -> None:
        """Frees what a sequence holds past `slots`."""

    def swap_out(self, sequence: Sequence) -> bool:
        """Copies a sequence's KV to the host. Returns False if there is no room."""

    def evict(self, sequence: Sequence, cacheable: int) -> None:
        """Frees a preempted sequence's slots. It may find its first `cacheable` tokens again."""

    def release(self, sequence: Sequence) -> None:
        """Frees all that a sequence holds, on the device and the host. It will not be back.

        What it leaves in the prefix cache is evicted last until its `retained_until_ns`.
        """
