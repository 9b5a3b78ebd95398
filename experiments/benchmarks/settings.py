"""The `bench.*` keys."""

from dataclasses import dataclass
from typing import Annotated, Any

from research.settings import Count

Suites = Annotated[
    list[str], "a list of engine, simulator", lambda suites: set(suites) <= {"engine", "simulator"}
]


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    suites: Suites
    repeats: Count
    workloads: dict[str, Any]
    llama_server: str | None
    gguf: list[str] | str
    llama_flags: list[Any]
    trace: str | None
    aisimulate: str | None


@dataclass(frozen=True, kw_only=True)
class BenchWorkload:
    batch: Count
    lengths: dict[str, Any] | None
