"""The `sweep.*` keys: what reports compare, and over which time."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass

from research.core import ENDINGS
from research.errors import InputError
from research.results.custom import CUSTOM_STATISTICS
from research.results.distributions import STATISTICS
from research.results.metrics import LATENCIES
from research.results.sessions import SESSION_TIMES
from research.results.tables import LATENCY_PARTS
from research.settings import NonNegative, check, check_attributes

RATES = ("output_tokens_per_s", "requests_per_s", "goodput_per_s")

# The numeric columns of results.csv, so that a wrong name is refused before anything has run.
TIER_METRICS = (
    *(f"requests.{status}" for status in ("submitted", *ENDINGS)),
    *(f"{latency}.{statistic}" for latency in LATENCIES for statistic in STATISTICS),
    *RATES,
    "tokens.prompt",
    "tokens.output",
    "slo_attainment",
)
RUN_METRICS = (
    *TIER_METRICS,
    *(f"itl_s.{statistic}" for statistic in STATISTICS),
    *(f"tokens.{kind}" for kind in ("computed", "cached", "host_cached", "padding")),
    *(f"utilization.{kind}" for kind in ("busy", "compute", "bandwidth")),
    *(f"mean_latency_parts_s.{part.removesuffix('_s')}" for part in LATENCY_PARTS),
    *(f"sessions.{time}.{statistic}" for time in SESSION_TIMES for statistic in STATISTICS),
    "sessions.count",
    "sessions.completed",
    "duration_s",
    "steps",
    "preemptions",
    "swaps",
    "kv_transfers",
    "padding_share",
    "cache_hit_rate",
    "fairness",
    "capacity.rate_per_s",
)


@dataclass(frozen=True, kw_only=True)
class SweepSettings:
    baseline: str | float | bool | None = None
    window_s: list[float] | None = None
    warmup_s: NonNegative = 0.0
    metrics: list[str] | None = None

    def __post_init__(self) -> None:
        check_attributes(self, "sweep")
        if self.window_s is not None:
            _check_window(self.window_s)
            if self.warmup_s:
                raise InputError("give sweep.window_s or sweep.warmup_s, not both")
        if self.metrics == []:
            raise InputError("sweep.metrics must name a column of results.csv, or be null")
        for metric in self.metrics or []:
            _check_metric(metric)


def suggest_metric(metric: str, known: Iterable[str]) -> str:
    """Returns a hint to follow the news that there is no such metric."""
    known = list(known)
    completed = [name for name in known if name.startswith(metric)]
    close = completed or difflib.get_close_matches(metric, known, n=1)
    if close:
        return f"did you mean {close[0]}?"
    return "examples are ttft_s.p99 and goodput_per_s"


def _check_window(window_s: list[float]) -> None:
    if len(window_s) != 2:
        raise InputError(f"sweep.window_s must be [start,end] in seconds, not {window_s}")
    start_s, end_s = window_s
    check("the start of sweep.window_s", start_s, NonNegative)
    check("the end of sweep.window_s", end_s, NonNegative)
    if end_s <= start_s:
        raise InputError(f"sweep.window_s must end after it starts, not {window_s}")


def _check_metric(metric: str) -> None:
    """Any name of a tier or of a policy's own metric passes, since only the runs can tell."""
    check("each of sweep.metrics", metric, str)
    prefix = "steady." if metric.startswith("steady.") else ""
    name = metric.removeprefix(prefix)
    known = [prefix + each for each in RUN_METRICS]
    if name.startswith("tiers."):
        if any(name.endswith(f".{each}") for each in TIER_METRICS):
            return
        tier, _, _ = name.removeprefix("tiers.").partition(".")
        known = [f"{prefix}tiers.{tier}.{each}" for each in TIER_METRICS]
    if name.startswith("custom."):
        own_name, _, statistic = name.removeprefix("custom.").rpartition(".")
        if own_name and statistic in CUSTOM_STATISTICS:
            return
        known = [f"{prefix}custom.{own_name or statistic}.{each}" for each in STATISTICS]
    if metric not in known:
        raise InputError(f"sweep.metrics: {metric} is no metric; {suggest_metric(metric, known)}")
