"""The `sweep.*` keys: what reports compare, and over which time."""

from dataclasses import dataclass

from research.settings import NonNegative


@dataclass(frozen=True, kw_only=True)
class SweepSettings:
    baseline: str | None = None
    window_s: list[float] | None = None
    warmup_s: NonNegative = 0.0
    metrics: list[str] | None = None
