"""A job's settings, typed. Sections that a component defines are declared beside it."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from engines.settings import EngineSettings, RemoteSettings
from experiments.config.claims import Claim
from experiments.config.commands import (
    BenchSettings,
    CalibrateSettings,
    PlanSettings,
    ServerSettings,
    ValidateSettings,
)
from experiments.config.plugins import Plugin
from experiments.config.sweep import SweepSettings
from research.cluster.router import Router
from research.cluster.settings import ClusterSettings, ServingSettings
from research.models.precision import Quantization
from research.policy import Policy
from research.settings import Count, Duration, Share
from research.workloads.job import Sampling, Tier
from research.workloads.settings import RequestCount, Synthetic, Trace
from simulator.cost.frontend import FrontendSettings
from simulator.cost.hardware import GPU

BackendName = Literal["simulator", "engine", "remote"]
Percentile = Annotated[float, Meta(ge=1, le=100, description="a percentile from 1 to 100")]


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    name: str
    hub: str
    config: dict[str, Any]
    path: str | None = None
    weights: Literal["pretrained", "random"] = "pretrained"
    tokenizer: str | None = None
    quantization: Quantization | None = None  # None: as the checkpoint declares
    max_context_tokens: Count | None = None

    @property
    def written_config(self) -> dict[str, Any]:
        """`config`, which unlike a checkpoint's has a window only if it says so."""
        return {"sliding_window": None} | self.config

    @property
    def source(self) -> str:
        """The folder or hub name that its files come from."""
        return self.path or self.hub

    @property
    def served_names(self) -> list[str]:
        """What a client of our server may call it."""
        return [self.path] if self.path else [self.hub, self.name]


@dataclass(frozen=True, kw_only=True)
class LocalHardware:
    """`hardware=local`: the one device that the engine runs on."""

    name: str
    profile: str | None

    tensor_parallel = 1


@dataclass(frozen=True, kw_only=True)
class ConstantHardware:
    """`hardware=constant`: every step takes `step_s`."""

    name: str
    step_s: Duration

    profile = None
    tensor_parallel = 1


Hardware = GPU | LocalHardware | ConstantHardware


@dataclass(frozen=True, kw_only=True)
class SLO:
    ttft_s: Duration | None
    tpot_s: Duration | None
    e2e_s: Duration | None = None
    attainment: Share
    ttft_percentile: Percentile | None = None
    tpot_percentile: Percentile | None = None
    e2e_percentile: Percentile | None = None
    itl_p99_s: Duration | None
    queue_p50_s: Duration | None


def percentile_key(latency: str) -> str:
    """Returns `ttft_percentile`, a field of `SLO`, for `ttft_s`."""
    return f"{latency.removesuffix('_s')}_percentile"


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    max_requests: RequestCount | None = None


@dataclass(frozen=True, kw_only=True)
class WandbSettings:
    mode: Literal["offline", "online", "disabled"]
    project: str
    entity: str | None
    group: str | None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Everything that a config says. `validate_config` makes it, so every value has been checked.

    The files that it names, such as a trace or a checkpoint, have not been opened yet.
    """

    seed: int

    # What serves
    model: ModelSettings
    hardware: Hardware
    backend: BackendName
    engine: EngineSettings  # the defaults, on another backend
    remote: RemoteSettings | None  # None on another backend
    charge_hooks: bool  # the simulator's
    policy: Plugin[Policy]
    prefill_policy: Plugin[Policy] | None  # None without a prefill pool
    router: Plugin[Router]
    cluster: ClusterSettings
    serving: ServingSettings
    frontend: FrontendSettings

    # What is asked of it
    traffic: Synthetic | Trace
    tiers: dict[str, Tier]  # at least one
    sampling: Sampling
    slo: SLO
    search: SearchSettings

    # What is shown
    report: bool
    perfetto: bool
    wandb: WandbSettings
    sweep: SweepSettings
    claim: Claim | None

    # Each of these is None under the other commands.
    bench: BenchSettings | None
    calibrate: CalibrateSettings | None
    plan: PlanSettings | None
    server: ServerSettings | None
    validate: ValidateSettings | None

    config: dict[str, Any]  # the same values, to store; validating it gives these settings again
