"""From Hydra's config to checked objects. Every key is either used or refused."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, MissingMandatoryValue, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from experiments import plugins
from research import policies
from research.cluster.cluster import Fleet
from research.cluster.router import Router
from research.cluster.settings import KV, Admission, ClusterSettings, ServingSettings, Speculation
from research.errors import InputError
from research.models.shape import ModelShape
from research.policy import Policy
from research.routers import PRESETS as ROUTERS
from research.settings import Duration, Natural, NonNegative, Share, build, check, refuse_unknown
from research.workloads.client import Workload
from research.workloads.job import GREEDY, Sampling, Tier
from research.workloads.settings import Synthetic, Trace
from research.workloads.shaping import shape_workload
from research.workloads.synthetic import generate

if TYPE_CHECKING:
    from engines.models.checkpoint import Checkpoint
    from engines.models.text import Tokenizer

SCALARS = {"seed": Natural, "report": bool, "perfetto": bool}
GROUPS = ("model", "hardware", "backend", "policy", "workload", "tiers", "experiment")
SECTIONS = ("kv", "admission", "speculation", "sampling", "cluster", "slo", "sweep", "wandb")
COMMANDS = ("calibrate", "validate", "bench", "plan", "server")
KEYS = (*SCALARS, *GROUPS, *SECTIONS, *COMMANDS)
STAND_IN_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

# ${pick:key,{a:1,b:2},default}: a default that depends on another setting.
OmegaConf.register_new_resolver(
    "pick", lambda key, choices, default: choices.get(key, default), replace=True
)


def _class_default(name: str) -> Any:
    """`${default:FCFS.token_budget}`: an attribute of a built-in policy's class."""
    value = attrgetter(name)(policies)
    return OmegaConf.create(list(value)) if isinstance(value, tuple) else value


OmegaConf.register_new_resolver("default", _class_default, replace=True)


@dataclass(frozen=True)
class Invocation:
    folder: Path
    overrides: list[str] = field(default_factory=list)
    choices: dict[str, Any] = field(default_factory=dict)  # the preset of each group
    sweep: Path | None = None

    def sets(self, key: str) -> bool:
        return any(override.lstrip("+").partition("=")[0] == key for override in self.overrides)


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    name: str
    hub: str
    config: dict[str, Any]
    path: str | None = None
    weights: Literal["pretrained", "random"] = "pretrained"
    tokenizer: str | None = None


@dataclass(frozen=True, kw_only=True)
class SLO:
    ttft_s: Duration | None
    tpot_s: Duration | None
    attainment: Share
    itl_p99_s: Duration | None
    queue_p50_s: Duration | None


@dataclass(frozen=True, kw_only=True)
class SweepSettings:
    baseline: str | None = None
    warmup_s: NonNegative = 0.0


@dataclass(frozen=True, kw_only=True)
class WandbSettings:
    mode: Literal["offline", "online", "disabled"]
    project: str
    entity: str | None
    group: str | None


class Setup:
    """One job's settings. `config` may be a stored one, to set a finished run up again."""

    def __init__(self, config: DictConfig | Mapping[str, Any], invocation: Invocation) -> None:
        self.invocation, self.config = invocation, _resolved(config)
        self.notices: list[str] = []
        config = self.config
        refuse_unknown(config, KEYS, "")
        for key, value in config.items():
            check(key, value, SCALARS.get(key, dict))
        self.seed: int = config["seed"]
        self.model = build(ModelSettings, config["model"], "model")
        self.slo = build(SLO, config["slo"], "slo")
        self.wandb = build(WandbSettings, config["wandb"], "wandb")
        build(SweepSettings, config["sweep"], "sweep")
        self.sampling = build(Sampling, config["sampling"], "sampling")
        self.serving = ServingSettings(
            build(KV, config["kv"], "kv"),
            build(Admission, config["admission"], "admission"),
            build(Speculation, config["speculation"], "speculation"),
        )
        self.cluster = build(ClusterSettings, config["cluster"], "cluster")
        self._router()
        self.tiers = {
            str(name): self._tier(str(name), tier)
            for name, tier in (config["tiers"] or {"default": {}}).items()
        }
        workload = config["workload"]
        self.traffic = (
            build(Trace, workload, "workload")
            if "path" in workload
            else build(Synthetic, workload, "workload")
        )
        if isinstance(self.traffic, Trace):
            config["workload"]["path"] = os.path.abspath(
                os.path.expanduser(self.traffic.path)
            )  # so a stored run finds it
        self._policy_class = plugins.load_class(Policy, config["policy"].get("_target_"), "policy")
        self._settle_policy()

    @property
    def backend(self) -> str:
        return str(self.config["backend"].get("name"))

    @property
    def on_engine(self) -> bool:
        return self.backend == "engine"

    @property
    def backend_keys(self) -> dict[str, Any]:
        return {key: value for key, value in self.config["backend"].items() if key != "name"}

    def changed(self, **sections: Mapping[str, Any]) -> "Setup":
        """A copy with some keys of these sections replaced."""
        config = self.config | {
            name: self.config[name] | dict(values) for name, values in sections.items()
        }
        return Setup(config, Invocation(self.invocation.folder, choices=self.invocation.choices))

    @property
    def labels(self) -> dict[str, str]:
        """Short names for tables and W&B."""
        choices, builtin = (
            self.invocation.choices,
            self._policy_class.__module__.startswith("research."),
        )
        preset = (
            choices.get("policy")
            if builtin and not self.invocation.sets("policy._target_")
            else None
        )
        return {
            "policy": preset or self._policy_class.__name__,
            "backend": self.backend,
            "model": self.model.path or self.model.name,
            "hardware": str(self.config["hardware"]["name"]),
            "workload": Path(self.traffic.path).name
            if isinstance(self.traffic, Trace)
            else choices.get("workload", "synthetic"),
        }

    def notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)

    @cached_property
    def checkpoint(self) -> "Checkpoint":
        from engines.models.checkpoint import Checkpoint

        model, random = self.model, self.model.weights == "random"
        if model.path is None and (random or not self.on_engine):
            return Checkpoint(model.hub, model.config, random)
        return Checkpoint.open(model.path or model.hub, random_weights=random)

    @cached_property
    def shape(self) -> ModelShape:
        return ModelShape.from_config(
            self.model.config
            if self.model.path is None and not self.on_engine
            else self.checkpoint.config
        )

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        from engines.models.text import Tokenizer

        model = self.model
        try:
            return Tokenizer(model.tokenizer or model.path or model.hub)
        except InputError:
            if model.tokenizer or self.backend != "simulator":
                raise
        # Many tokenizers are behind a login, and the simulator needs only the lengths.
        tokenizer = Tokenizer(STAND_IN_TOKENIZER)
        self.notice(
            f"the tokenizer of {model.path or model.hub} is not available, so text was measured with that of "
            f"{STAND_IN_TOKENIZER} and lengths are approximate; set model.tokenizer"
        )
        return tokenizer

    def policy(self) -> Policy:
        """A fresh one."""
        return plugins.make(Policy, self.config["policy"], "policy")

    def fleet(self) -> Fleet:
        """Fresh policies for every replica."""
        cluster = self.cluster
        own = {key: value for key, value in cluster.prefill_policy.items() if value is not None}
        if own and not cluster.prefill_replicas:
            self.notice(
                "cluster.prefill_policy does not apply without cluster.prefill_replicas, and is ignored"
            )
        values = own if "_target_" in own else self.config["policy"] | own
        policies = [
            plugins.make(Policy, values, "cluster.prefill_policy")
            for _ in range(cluster.prefill_replicas)
        ]
        policies += [self.policy() for _ in range(cluster.replicas)]
        return Fleet(policies, cluster.prefill_replicas, self._router(), self.seed)

    def workload(self, **changes: Any) -> Workload:
        traffic = replace(self.traffic, **changes)
        if isinstance(traffic, Trace):
            from research.workloads.traces.reader import read_trace

            trace = read_trace(traffic, lambda: self.tokenizer, self.tiers)
            jobs, timed, source = trace.jobs, trace.timed, f"{traffic.path} ({trace.source})"
        else:
            jobs, timed, source = generate(traffic, self.seed), False, self.labels["workload"]
        if self.sampling.temperature or self.sampling.stop:
            for index, job in enumerate(jobs):
                stops = self.sampling.stop if job.stop_at_eos else GREEDY.stop
                seed = (self.seed + self.sampling.seed << 32) + index
                jobs[index] = job.replace(sampling=replace(self.sampling, seed=seed, stop=stops))
        tiers, context = list(self.tiers.values()), self.shape.context_limit[0]
        workload = shape_workload(
            jobs,
            traffic,
            seed=self.seed,
            tiers=tiers,
            context_tokens=context,
            timed=timed,
            source=source,
        )
        if self.labels["policy"] == "priority" and len({job.priority for job in jobs}) == 1:
            self.notice(
                "every request has the same priority, so this is fcfs; tiers=three gives them different ones"
            )
        return workload

    def _tier(self, name: str, values: Any) -> Tier:
        check(f"tiers.{name}", values, dict)
        return build(
            Tier,
            {"ttft_s": self.slo.ttft_s, "tpot_s": self.slo.tpot_s} | values | {"name": name},
            f"tiers.{name}",
        )

    def _router(self) -> Router:
        given = self.cluster.router
        values = {"_target_": given} if isinstance(given, str) else given
        if "_target_" not in values:
            raise InputError(
                "to give a router settings, choose it with cluster.router._target_=NAME"
            )
        if "." not in (name := str(values.get("_target_"))):
            if name not in ROUTERS:
                raise InputError(
                    f"cluster.router must be one of {', '.join(ROUTERS)} or module.Class, not {name!r}"
                )
            values = values | {"_target_": f"research.routers.{ROUTERS[name].__name__}"}
        return plugins.make(Router, values, "cluster.router")

    def _settle_policy(self) -> None:
        cls, settings, invocation = self._policy_class, self.config["policy"], self.invocation
        for key in ("plan_ahead", "order", "long_prefill_token_threshold"):
            if key in settings and settings[key] is None:
                settings[key] = getattr(cls, key, None)
                if settings[key] is None:
                    del settings[key]
        if invocation.sets(
            "policy._target_"
        ):  # the preset's values are only defaults, and the class's own come first
            for key in settings:
                own = any(key in vars(base) for base in cls.__mro__ if base is not Policy)
                if own and not invocation.sets(f"policy.{key}"):
                    settings[key] = getattr(cls, key)
        policy = self.policy()
        for key in cls.ignores:
            if getattr(policy, key) != getattr(cls, key):
                self.notice(
                    f"policy.{key} does not apply to {self.labels['policy']}, and is ignored"
                )
        if policy.padded and self.serving.speculation.draft_tokens:
            self.notice("speculation.draft_tokens does not apply to padded batches, and is ignored")


def compose_setup(overrides: list[str], folder: Path = Path()) -> Setup:
    """What `python -m experiments.run` with these overrides would set up."""
    with (
        nullcontext()
        if GlobalHydra.instance().is_initialized()
        else initialize_config_module("conf", version_base="1.3")
    ):
        config = compose("config", overrides, return_hydra_config=True)
    with open_dict(config):
        choices = dict(config.pop("hydra").runtime.choices)
    return Setup(config, Invocation(folder, overrides, choices))


def trace_section(path: Path) -> dict[str, Any]:
    """The `workload` keys that replay a file as it is."""
    section: dict[str, Any] = compose_setup(["workload=trace", "workload.path=x"]).config[
        "workload"
    ]
    return section | {"path": str(path.resolve())}


def _resolved(config: DictConfig | Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(config, DictConfig):
        return {
            str(key): dict(value) if isinstance(value, dict) else value
            for key, value in config.items()
        }
    try:
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)  # type: ignore[return-value]
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key} must be set") from error
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).partition(chr(10))[0]}") from error
