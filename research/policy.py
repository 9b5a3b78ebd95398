"""The class that every scheduling policy extends."""

from collections.abc import Hashable, Iterable
from typing import Any, ClassVar, Literal

from research.settings import Configurable, Count, Duration
from research.views import Progress, Replica, Request


class Policy(Configurable):
    """Decides who runs. Every hook has a default, and the defaults give first come, first served.

    A setting is a class attribute: declare `alpha = 0.5` in a subclass, and `MyPolicy(alpha=2)` or
    `+policy.alpha=2` changes it. Times are in seconds.
    """

    max_batch_size: Count = 128
    token_budget: Count = 8192
    chunk_prefill: bool = False
    preemption: Literal["recompute", "swap", "auto", "drop"] = "recompute"

    # Plan each step while the one before it runs.
    plan_ahead: bool = False
    # Take a whole prompt's blocks on admission. Otherwise they are taken chunk by chunk.
    reserve_prompt: bool = True
    # Rank everyone again this often, at a cost in proportion to the queue.
    rerank_every_s: Duration | None = None
    # A request that loses only its seat keeps its KV until the blocks are needed.
    pause_displaced: bool = False
    # Batches start together, are padded to their longest member, and end together.
    padded: bool = False

    # Settings that cannot apply to this policy. A run says so if one of them is set.
    ignores: ClassVar[tuple[str, ...]] = ()

    # What there is to see. The scheduler sets it before `start`.
    replica: Replica

    _section = "policy"
    _not_settings = ("ignores", "replica")
    _newer_settings = ("reserve_prompt", "order", "long_prefill_token_threshold")

    def start(self) -> None:
        """Called once before a run. Set up any state here."""

    # Who goes first

    def rank(self, request: Request, now: float) -> Any:
        """Lower goes first; ties go by arrival. Called each time a request enters the queue."""
        return 0

    def lane(self, request: Request) -> Hashable:
        """Splits the queue: requests with the same key wait in one lane, in order of rank."""
        return None

    def rank_lane(self, lane: Hashable, now: float) -> Any:
        """Lower goes first; ties go by the lanes' first requests. It is quick with many lanes.

        Only the leading lane is asked again, so a rank must not fall while its lane has requests.
        """
        return 0

    def admit(self, heads: list[Request], now: float) -> Request | None:
        """Picks who starts next from the first of each lane, given best first.

        None admits nobody else in this step.
        """
        return heads[0]

    def wake_at(self, now: float) -> float | None:
        """When to be asked again, if this step ran nothing and nothing else happens."""
        return None

    # Who gets what

    def budget(self, now: float) -> int:
        """The most tokens in this step, from 1 to `token_budget`."""
        return self.token_budget

    def chunk(self, request: Request, left: int, now: float) -> int:
        """The most prompt tokens for this request in this step, where `left` remain in the budget.

        An answer below `left` leaves room for the next prompt, so several can be partial at once.
        An answer above it is cut to fit under `chunk_prefill`, and otherwise waits for a step with
        room. With 0 the request gets nothing in this step. A request that is being admitted still
        counts its cache hits in `owed_tokens`, and never gets more than it then needs.
        """
        return request.owed_tokens

    def sit_out(self, now: float) -> Iterable[Request]:
        """Running requests that skip this step. They keep their seats and their KV."""
        return ()

    def reserve(self, request: Request) -> int:
        """KV slots to set aside on admission. There must be room for its known tokens anyway."""
        return 0

    # Who gives way

    def displace(self, request: Request, now: float) -> Iterable[Request]:
        """Running requests that may make way for `request`, first to go first.

        Called when the batch or the pool is full. As few are taken as make room, and none if all
        of them would not.
        """
        return ()

    def victim(self, candidates: list[Request], now: float) -> Request:
        """Picks who loses their KV when the pool runs out. The candidates are given best first."""
        return candidates[-1]

    def shed(self, now: float) -> Iterable[Request]:
        """Waiting requests to end as rejected. Called before each step is planned."""
        return ()

    def retain(self, request: Request, now: float) -> float:
        """For how many seconds its cached blocks are evicted only after all others.

        Called as a request finishes, or leaves a prefill replica, just before `on_end`.
        """
        return 0.0

    # What happened

    def on_arrival(self, request: Request, now: float) -> None:
        """A new request is about to be ranked for the first time."""

    def on_admit(self, request: Request, now: float) -> None:
        """A request took a seat, for the first time or again."""

    def on_step(self, batch: list[Progress], duration_s: float, now: float) -> None:
        """A step ended. `batch` says what it did for each request, in order of admission."""

    def on_end(self, request: Request, now: float) -> None:
        """A request left this replica for good; `request.finished` says whether it completed."""

    # To call, not to override

    def log(self, name: str, value: float, request: Request | None = None) -> None:
        """Records a value of the policy's own metric, which the run then summarises.

        With a request, the last value logged for it also goes into a column of the requests.
        """
        self.replica.log(name, value, request)
