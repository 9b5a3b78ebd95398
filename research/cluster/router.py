"""The class that every router extends, and what it can see."""

from collections.abc import Callable

from research.core.scheduler import Scheduler
from research.settings import Configurable
from research.views import Request


class Destination:
    """One replica as a router sees it, as it stands now."""

    __slots__ = ("_catch_up", "_scheduler", "index")

    def __init__(self, index: int, scheduler: Scheduler, catch_up: Callable[[], None]) -> None:
        self.index = index
        self._scheduler, self._catch_up = scheduler, catch_up

    def __repr__(self) -> str:
        return f"Destination({self.index})"

    @property
    def requests(self) -> int:
        """Sent to it, and not yet ended or handed off."""
        return len(self._scheduler.roster.by_id)

    @property
    def waiting(self) -> int:
        return self._scheduler.roster.backlog

    @property
    def free_kv_tokens(self) -> int:
        self._catch_up()
        kv = self._scheduler.roster.kv
        return kv.pool.free * kv.block_size

    def cached_tokens(self, request: Request) -> int:
        """How much of the request its prefix cache holds."""
        self._catch_up()
        kv = self._scheduler.roster.kv
        return len(kv.cached_prefix(request._sequence)) * kv.block_size


class Router(Configurable):
    """Decides which replica gets a request. A setting is a class attribute, as in `Policy`."""

    _section = "cluster.router"

    def start(self, seed: int) -> None:
        """Called once before a run. Set up any state here."""

    def route(self, request: Request, replicas: list[Destination], now: float) -> Destination:
        """Picks one of the replicas, which are those of one pool that are alive, in order."""
        raise NotImplementedError("a router must define route()")
