"""The read-only view of a scheduler that its policy gets."""

import math
from numbers import Real

import numpy as np

from research.core.intake import Intake
from research.core.lifecycle import Lifecycle
from research.core.planner import Planner
from research.core.sequence import sequence_of
from research.costs import Costs
from research.views import Replica, Request


class ReplicaView(Replica):
    """Implements `Replica`, which documents it."""

    __slots__ = ("_intake", "_lifecycle", "_planner", "_seed")

    def __init__(self, lifecycle: Lifecycle, intake: Intake, planner: Planner, seed: int) -> None:
        self._lifecycle = lifecycle
        self._intake = intake
        self._planner = planner
        self._seed = seed

    @property
    def running(self) -> list[Request]:
        return list(self._lifecycle.batch.running.values())

    @property
    def waiting(self) -> int:
        return len(self._lifecycle.queue.waiting)

    @property
    def head(self) -> Request | None:
        queue = self._lifecycle.queue
        return queue.head().view if queue.waiting else None

    @property
    def heads(self) -> list[Request]:
        return [sequence.view for sequence in self._lifecycle.queue.heads()]

    @property
    def queue(self) -> list[Request]:
        return [sequence.view for sequence in self._lifecycle.queue.in_order()]

    @property
    def free_kv_tokens(self) -> int:
        return self._lifecycle.memory.free_tokens

    @property
    def total_kv_tokens(self) -> int:
        return self._lifecycle.limits.kv_tokens

    @property
    def host_cache_tokens(self) -> int:
        limits = self._lifecycle.limits
        return limits.host_cache_blocks * limits.block_size

    @property
    def max_context_tokens(self) -> int:
        # The last token is never fed back, so it needs no slot.
        limits = self._lifecycle.limits
        return min(limits.context_tokens, limits.most_slots + 1)

    @property
    def expects_arrivals(self) -> bool:
        return self._intake.expects_arrivals or self._intake.arriving > 0

    @property
    def costs(self) -> Costs:
        return self._lifecycle.costs

    @property
    def seed(self) -> int:
        return self._seed

    def oracle_output_tokens(self, request: Request) -> int:
        self._lifecycle.record.used_oracle = True
        return sequence_of(request).job.output_tokens

    def has_room_for(self, request: Request, spare_tokens: float = 0) -> bool:
        return self._planner.has_room_for(sequence_of(request), spare_tokens)

    def cached_tokens(self, request: Request) -> int:
        sequence = sequence_of(request)
        if sequence.status in ("arriving", "waiting"):
            return self._lifecycle.memory.cached_prefix(sequence).tokens
        return sequence.cached_tokens

    def rerank(self, request: Request) -> None:
        self._lifecycle.rerank(sequence_of(request), self._lifecycle.now)

    def log(self, name: str, value: float, request: Request | None = None) -> None:
        lifecycle = self._lifecycle
        if not isinstance(name, str) or not name.strip():
            lifecycle.hooks.fail(f"log() takes a metric's name first, not {name!r}")
        if not isinstance(value, Real | np.bool_) or not math.isfinite(value):
            lifecycle.hooks.fail(f"log() takes a finite number for {name!r}, not {value!r}")
        sequence = None if request is None else sequence_of(request)
        lifecycle.record.log_custom(name, float(value), sequence, lifecycle.now)
