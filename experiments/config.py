"""From Hydra's config to checked objects. Every key is either used or refused."""

import inspect
import os
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, MissingMandatoryValue, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from research.client import Workload
from research.errors import InputError, PolicyError
from research.job import GREEDY, Sampling, Tier
from research.model import ModelShape
from research.policy import Policy
from research.serving import KV, Admission, Serving, Speculation
from research.settings import Duration, Natural, NonNegative, Share, build, check, check_attributes, refuse_unknown
from research.workloads.settings import Synthetic, Trace
from research.workloads.shaping import shape_workload
from research.workloads.synthetic import generate

if TYPE_CHECKING:
    from engines.checkpoint import Checkpoint
    from engines.text import Tokenizer

SCALARS = {"seed": Natural, "report": bool, "perfetto": bool}
GROUPS = ("model", "hardware", "backend", "policy", "workload", "tiers")
COMMANDS = ("calibrate", "validate", "bench")
KEYS = (*SCALARS, *GROUPS, "kv", "admission", "speculation", "sampling", "slo", "sweep", "wandb", *COMMANDS)
STAND_IN_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"

# ${pick:key,{a:1,b:2},default}: a default that depends on another setting.
OmegaConf.register_new_resolver("pick", lambda key, choices, default: choices.get(key, default), replace=True)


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
        self.serving = Serving(
            build(KV, config["kv"], "kv"),
            build(Admission, config["admission"], "admission"),
            build(Speculation, config["speculation"], "speculation"),
        )
        self.tiers = {
            str(name): self._tier(str(name), tier) for name, tier in (config["tiers"] or {"default": {}}).items()
        }
        workload = config["workload"]
        self.traffic = (
            build(Trace, workload, "workload") if "path" in workload else build(Synthetic, workload, "workload")
        )
        if isinstance(self.traffic, Trace):
            config["workload"]["path"] = os.path.abspath(
                os.path.expanduser(self.traffic.path)
            )  # so a stored run finds it
        self._policy_class = self._load_policy_class()
        self._settle_policy()

    @property
    def on_engine(self) -> bool:
        return bool(self.config["backend"].get("name") == "engine")

    @property
    def labels(self) -> dict[str, str]:
        """Short names for tables and W&B."""
        choices, builtin = self.invocation.choices, self._policy_class.__module__.startswith("research.")
        preset = choices.get("policy") if builtin and not self.invocation.sets("policy._target_") else None
        return {
            "policy": preset or self._policy_class.__name__,
            "backend": str(self.config["backend"]["name"]),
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
        from engines.checkpoint import Checkpoint

        model, random = self.model, self.model.weights == "random"
        if model.path is None and (random or not self.on_engine):
            return Checkpoint(model.hub, model.config, random)
        return Checkpoint.open(model.path or model.hub, random_weights=random)

    @cached_property
    def shape(self) -> ModelShape:
        return ModelShape.from_config(
            self.model.config if self.model.path is None and not self.on_engine else self.checkpoint.config
        )

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        from engines.text import Tokenizer

        model = self.model
        try:
            return Tokenizer(model.tokenizer or model.path or model.hub)
        except InputError:
            if model.tokenizer or self.on_engine:
                raise
        # Many tokenizers are behind a login, and the simulator needs only the lengths.
        tokenizer = Tokenizer(STAND_IN_TOKENIZER)
        self.notice(
            f"the tokenizer of {model.path or model.hub} is not available, so text was measured with that of "
            f"{STAND_IN_TOKENIZER} and lengths are approximate; set model.tokenizer"
        )
        return tokenizer

    def policy(self) -> Policy:
        """A fresh one. Settings that its constructor does not take become attributes."""
        settings = {key: value for key, value in self.config["policy"].items() if key != "_target_"}
        parameters = inspect.signature(self._policy_class).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        taken = {key: settings.pop(key) for key in list(settings) if takes_any or key in parameters}
        try:
            policy = self._policy_class(**taken)
        except InputError:
            raise
        except Exception as error:
            raise PolicyError(
                f"policy {self._policy_class.__name__} could not be made: {type(error).__name__}: {error}"
            ) from error
        Policy.__init__(policy, **settings)
        check_attributes(policy, "policy")
        return policy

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
                job.sampling = replace(self.sampling, seed=(self.seed + self.sampling.seed << 32) + index, stop=stops)
        tiers, context = list(self.tiers.values()), self.shape.context_limit[0]
        workload = shape_workload(
            jobs, traffic, seed=self.seed, tiers=tiers, context_tokens=context, timed=timed, source=source
        )
        if self.labels["policy"] == "priority" and len({job.priority for job in jobs}) == 1:
            self.notice("every request has the same priority, so this is fcfs; tiers=three gives them different ones")
        return workload

    def _tier(self, name: str, values: Any) -> Tier:
        check(f"tiers.{name}", values, dict)
        return build(
            Tier, {"ttft_s": self.slo.ttft_s, "tpot_s": self.slo.tpot_s} | values | {"name": name}, f"tiers.{name}"
        )

    def _load_policy_class(self) -> type[Policy]:
        target = str(self.config["policy"].get("_target_"))
        module, _, name = target.rpartition(".")
        if not module:
            raise InputError(f"policy._target_ must be module.Class, not {target!r}")
        if os.getcwd() not in sys.path:  # a launcher's worker is not started as `python -m`
            sys.path.insert(0, os.getcwd())
        try:
            cls = getattr(import_module(module), name)
        except Exception as error:
            raise InputError(f"policy._target_: cannot load {target}: {type(error).__name__}: {error}") from error
        if not (isinstance(cls, type) and issubclass(cls, Policy)):
            raise InputError(f"policy._target_: {target} is not a subclass of research.Policy")
        return cls

    def _settle_policy(self) -> None:
        cls, settings, invocation = self._policy_class, self.config["policy"], self.invocation
        if invocation.sets("policy._target_"):  # the preset's values are only defaults, and the class's own come first
            for key in settings:
                own = any(key in vars(base) for base in cls.__mro__ if base is not Policy)
                if own and not invocation.sets(f"policy.{key}"):
                    settings[key] = getattr(cls, key)
        policy = self.policy()
        for key in cls.ignores:
            if getattr(policy, key) != getattr(cls, key):
                self.notice(f"policy.{key} does not apply to {self.labels['policy']}, and is ignored")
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


def _resolved(config: DictConfig | Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(config, DictConfig):
        return {str(key): dict(value) if isinstance(value, dict) else value for key, value in config.items()}
    try:
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)  # type: ignore[return-value]
    except MissingMandatoryValue as error:
        raise InputError(f"{error.full_key} must be set") from error
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {str(error).partition(chr(10))[0]}") from error
