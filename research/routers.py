"""The built-in routers. They use only the public API."""

import random
from itertools import count
from operator import attrgetter

from research import Destination, Request, Router
from research.settings import Natural, NonNegative

_load = attrgetter("requests")


class RoundRobin(Router):
    """Each replica in turn."""

    def start(self, seed: int) -> None:
        self._turns = count()

    def route(self, request: Request, replicas: list[Destination], now: float) -> Destination:
        return replicas[next(self._turns) % len(replicas)]


class LeastLoaded(Router):
    """The replica with the fewest unfinished requests."""

    def route(self, request: Request, replicas: list[Destination], now: float) -> Destination:
        return min(replicas, key=_load)


class PowerOfTwo(Router):
    """The less loaded of two replicas drawn at random (Mitzenmacher, 1996)."""

    def start(self, seed: int) -> None:
        self._random = random.Random(seed)

    def route(self, request: Request, replicas: list[Destination], now: float) -> Destination:
        return min(self._random.sample(replicas, 2), key=_load)


class Prefix(Router):
    """The replica that has most of the prompt cached, of those that are not too busy."""

    # A replica may have this share more requests than the least loaded, and then this many more.
    slack_share: NonNegative = 0.5
    slack_requests: Natural = 8

    def route(self, request: Request, replicas: list[Destination], now: float) -> Destination:
        by_load = sorted(replicas, key=_load)
        most = by_load[0].requests * (1 + self.slack_share) + self.slack_requests
        open_ones = [replica for replica in by_load if replica.requests <= most]
        return max(open_ones, key=lambda replica: replica.cached_tokens(request))


PRESETS = {
    "round_robin": RoundRobin,
    "least_loaded": LeastLoaded,
    "power_of_two": PowerOfTwo,
    "prefix": Prefix,
}
