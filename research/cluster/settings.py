"""The settings that both backends share: the `kv.*`, `admission.*`, `speculation.*` and `cluster.*` keys."""

from dataclasses import dataclass
from typing import Annotated, Any

from research.clock import to_ns
from research.core.limits import Limits
from research.models.shape import ModelShape
from research.settings import Count, Duration, Natural, NonNegative, Share

MAX_REPLICAS = 10_000


@dataclass(frozen=True, kw_only=True)
class KV:
    block_size: Count = 16
    blocks: Count | None = None  # None: as many as the memory holds
    swap_blocks: Natural | None = None
    prefix_cache: bool = True


@dataclass(frozen=True, kw_only=True)
class Admission:
    max_queue: Count | None = None  # an arrival that finds this many waiting is rejected
    timeout_s: Duration | None = None  # for a request to be scheduled for the first time


@dataclass(frozen=True, kw_only=True)
class Speculation:
    draft_tokens: Natural = 0
    draft_model: str | None = None  # the engine's; None is n-gram lookup
    acceptance_rate: Share = 0.7  # the simulator's: the chance that each draft is right
    draft_cost: NonNegative = (
        0.05  # the simulator's: the time to draft one token, in decode steps of the model
    )


@dataclass(frozen=True, kw_only=True)
class ClusterSettings:
    replicas: Annotated[
        int, f"a whole number from 1 to {MAX_REPLICAS:,}", lambda count: 1 <= count <= MAX_REPLICAS
    ]
    prefill_replicas: Annotated[
        int, f"a whole number from 0 to {MAX_REPLICAS:,}", lambda n: 0 <= n <= MAX_REPLICAS
    ]
    router: str | dict[str, Any]
    prefill_policy: dict[str, Any]
    link_gb_per_s: (
        Annotated[float, "a number, 0.001 or more", lambda rate: rate >= 1e-3] | None
    )  # the simulator's, for each GPU; None takes no time
    link_latency_s: Annotated[
        float, "a time in seconds, from 0 to 1,000", lambda seconds: 0 <= seconds <= 1e3
    ]

    @property
    def size(self) -> int:
        return self.replicas + self.prefill_replicas


@dataclass(frozen=True)
class ServingSettings:
    kv: KV = KV()
    admission: Admission = Admission()
    speculation: Speculation = Speculation()

    def limits(self, model: ModelShape, blocks: int, swap_blocks: int) -> Limits:
        context_tokens, context_name = model.context_limit
        timeout_s = self.admission.timeout_s
        return Limits(
            blocks=blocks,
            block_size=self.kv.block_size,
            swap_blocks=swap_blocks,
            prefix_cache=self.kv.prefix_cache,
            context_tokens=context_tokens,
            context_name=context_name,
            max_queue=self.admission.max_queue,
            queue_timeout_ns=None if timeout_s is None else to_ns(timeout_s),
            draft_tokens=self.speculation.draft_tokens,
        )
