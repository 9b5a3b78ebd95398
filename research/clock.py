"""The core counts integer nanoseconds; policies, settings and results speak seconds."""

from collections.abc import Callable

NS_PER_S = 1_000_000_000
NEVER = 2**63 - 1

Stopwatch = Callable[[], int]  # reads real time, which only a backend can


def to_ns(seconds: float) -> int:
    return round(seconds * NS_PER_S)


def stopped() -> int:
    """The `Stopwatch` of a caller that times nothing."""
    return 0
