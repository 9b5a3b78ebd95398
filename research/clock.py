"""The core counts integer nanoseconds; policies, settings and results speak seconds."""

NS_PER_S = 1_000_000_000
NEVER = 2**63 - 1


def to_ns(seconds: float) -> int:
    return round(seconds * NS_PER_S)
