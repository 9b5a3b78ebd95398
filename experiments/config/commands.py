"""The sections that belong to one command each. `conf/NAME.yaml` explains their keys."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from research.settings import Count, Duration, Natural, Positive
from research.workloads.settings import Synthetic

Counts = Annotated[
    list[int],
    "a list of whole numbers, each 1 or more",
    lambda values: len(values) > 0 and all(type(value) is int and value >= 1 for value in values),
]
Suites = Annotated[
    list[str],
    "a list of engine, host, simulator",
    lambda suites: set(suites) <= {"engine", "host", "simulator"},
]
Names = Annotated[
    list[str], "a list of names", lambda names: all(isinstance(name, str) for name in names)
]
Factor = Annotated[float, "a number above 1", lambda factor: factor > 1]
GPUName = Annotated[str, "a letter, then letters, digits or underscores", str.isidentifier]
Port = Annotated[int, "a whole number from 0 to 65535", lambda port: 0 <= port <= 65535]


@dataclass(frozen=True, kw_only=True)
class BenchWorkload:
    batch: Count
    lengths: Synthetic | None  # None is the shipped engine_benchmark.jsonl


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    suites: Suites
    repeats: Count
    workloads: dict[str, BenchWorkload]
    llama_server: str | None
    gguf: list[str] | str
    llama_flags: list[Any]
    trace: str | None
    aisimulate: str | None
    policies: Names = field(default_factory=list)
    fleet_traces: Names = field(default_factory=list)
    baseline: str | None = None
    vllm_url: str | None = None
    vllm_workloads: dict[str, Synthetic] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class CalibrateSettings:
    tables: str | None
    runs: list[str] | str
    published: str | None
    fit: list[str]
    seconds: Positive
    max_factor: Factor | None = None


@dataclass(frozen=True, kw_only=True)
class PlanSettings:
    prices: dict[str, float]  # of each candidate GPU, for an hour
    tensor_parallel: Counts
    token_budgets: Counts
    max_batch_sizes: Counts
    disaggregated: bool
    max_gpus: Count
    sample_requests: Count
    window_s: Duration
    spare_replicas: Natural = 0
    period_s: Duration | None = None
    # The user's own GPUs: the `hardware.*` keys of each. Its price moves to `prices`.
    gpus: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str
    port: Port
    api_key_env: str
    max_body_bytes: Count
    drain_s: Duration
    record_prompts: bool


@dataclass(frozen=True, kw_only=True)
class ValidateSettings:
    runs: list[str] | str
    repeats: Count
