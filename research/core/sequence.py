"""The core's books on one request."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from research.results.record import Ending
from research.views import Request
from research.workloads.job import Job

if TYPE_CHECKING:
    from research.core.handoff import Transfer
    from research.core.lockstep import Lockstep

Status = Literal["arriving", "waiting", "running", "receiving"] | Ending


@dataclass(slots=True, eq=False)
class Sequence:
    """There is no prefill or decode phase: a sequence owes `known - computed` tokens and yields one when it owes none.

    A waiting sequence that has `blocks` is paused, and one that has `host_blocks` is swapped out.
    """

    job: Job
    order: int  # of arrival
    received_ns: int
    known: int  # the prompt and the output so far
    computed: int = 0  # tokens whose KV exists: on the device, the host or another replica
    complete: bool = False  # it has all its output
    status: Status = "arriving"
    reason: str = ""
    place: tuple[Any, int] = (0, 0)  # (rank, order): lower goes first
    output_ids: list[int] = field(
        default_factory=list
    )  # filled by a backend that makes real tokens

    blocks: list[int] = field(default_factory=list)
    host_blocks: list[int] = field(default_factory=list)
    block_keys: list[Hashable] = field(default_factory=list)
    reserved: int = 0  # slots that it holds even while it does not need them
    published: int = 0  # leading blocks already offered to the prefix cache

    replica: int = 0
    prefill_replica: int | None = None  # where it was before a hand-off
    transfer: Transfer | None = None  # while its KV is still there

    lockstep: Lockstep | None = None  # while set, `known` and `computed` lag behind
    view: Request = field(init=False)

    cached_tokens: int = 0  # prefix cache hits on first admission
    reused_tokens: int = 0  # hits on resuming, which are mostly its own blocks
    lost_upto: int = 0  # computing tokens before this position is recomputation
    preemptions: int = 0
    scheduled_ns: int | None = None
    cancelled_ns: int | None = None
    ended_ns: int | None = None

    def __post_init__(self) -> None:
        self.view = Request(self)

    @property
    def generated(self) -> int:
        return self.known - self.job.prompt_tokens

    @property
    def remaining(self) -> int:
        return self.job.prompt_tokens + self.job.output_tokens - self.known

    @property
    def decoding(self) -> bool:
        return self.job.prompt_tokens <= self.computed == self.known - 1

    def uncounted_steps(self) -> int:
        return 0 if self.lockstep is None else self.lockstep.steps_since_joining(self)
