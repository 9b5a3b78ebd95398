"""Disaggregated prefill: a request makes its first token on one replica and the rest on another.

Its KV stays where it was computed until the decode replica has a seat and every block for it. So a full decode
pool pushes back, and no two transfers can each hold half of what they need.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from research.core.roster import Roster
    from research.core.sequence import Sequence
    from research.core.step import Step


@dataclass(slots=True)
class Transfer:
    """KV to move between two replicas, block for block."""

    sequence: Sequence
    source: int
    held: list[int]  # the source's table, until the KV has landed or is no longer wanted
    target: int = -1
    from_blocks: list[int] = field(
        default_factory=list
    )  # those of `held` that the target does not have cached
    to_blocks: list[int] = field(default_factory=list)


class Handoffs:
    """One replica's end of them. The cluster collects `outgoing` and `pulls`."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self.outgoing: list[Sequence] = []  # to be given a decode replica
        self.pulls: list[Transfer] = []  # to be started
        self.lent = 0  # tables held for requests that have moved on
        self.receiving: dict[
            Sequence, None
        ] = {}  # each keeps a seat free while its KV is on the way

    def send_off(self, sequence: Sequence, now: int) -> None:
        roster = self._roster
        roster.unseat(sequence)
        sequence.transfer = Transfer(sequence, sequence.replica, sequence.blocks)
        sequence.status, sequence.prefill_replica = "arriving", sequence.replica
        sequence.blocks, sequence.published = [], 0
        del roster.by_id[sequence.job.id]
        roster.record.handed_off(sequence)
        self.outgoing.append(sequence)
        self.lent += 1
        roster.hooks.notify("on_end", sequence, now)

    def release(self, transfer: Transfer) -> None:
        self._roster.kv.pool.release(transfer.held)
        self.lent -= 1

    def pull(self, transfer: Transfer, slots: int, hits: list[int], step: Step) -> None:
        """Admits a request whose KV is elsewhere. Once that has landed, it waits as a paused request does."""
        roster, sequence = self._roster, transfer.sequence
        roster.queue.discard(sequence)
        roster.kv.attach(sequence, slots, hits, step)
        missing = slice(len(hits), roster.kv.blocks_for(sequence.computed))
        transfer.from_blocks, transfer.to_blocks = transfer.held[missing], sequence.blocks[missing]
        sequence.status = "receiving"
        self.receiving[sequence] = None
        self.pulls.append(transfer)
        roster.record.left(sequence, "transfer", step.start_ns)
