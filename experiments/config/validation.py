"""Checks a config, given as plain mappings. Every key is either used or refused."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from engines.settings import EngineSettings, RemoteSettings
from experiments.config.claims import Claim
from experiments.config.commands import (
    BenchSettings,
    BenchWorkload,
    CalibrateSettings,
    GPUName,
    PlanSettings,
    ServerSettings,
    ValidateSettings,
)
from experiments.config.generators import generated
from experiments.config.gpus import build_gpu, gpu_section, own_gpu_section
from experiments.config.plugins import Plugin, class_values, load_plugin, own_values
from experiments.config.presets import GROUPS
from experiments.config.settings import (
    SLO,
    BackendName,
    ConstantHardware,
    Hardware,
    LocalHardware,
    ModelSettings,
    SearchSettings,
    Settings,
    WandbSettings,
)
from experiments.config.sweep import SweepSettings
from research.cluster.router import Router
from research.cluster.settings import (
    KV,
    MAX_REPLICAS_TIMES_BLOCK_SIZE,
    Admission,
    ClusterSettings,
    ServingSettings,
    Speculation,
)
from research.errors import InputError
from research.loading import without_open_keys
from research.policy import Policy
from research.routers import PRESETS as ROUTERS
from research.settings import Natural, Positive, build, check, check_finite, refuse_unknown
from research.workloads.job import Sampling, Tier, read_tiers
from research.workloads.settings import Synthetic, Trace
from simulator.cost.frontend import FrontendSettings

T = TypeVar("T")

SCALARS = {"seed": Natural, "report": bool, "perfetto": bool}
SECTIONS = (
    "kv",
    "frontend",
    "admission",
    "speculation",
    "sampling",
    "cluster",
    "slo",
    "search",
    "sweep",
    "wandb",
)
COMMANDS = ("calibrate", "validate", "bench", "plan", "server")
TOP_LEVEL = (*SCALARS, *GROUPS, "experiment", *SECTIONS, *COMMANDS)

IN_EVERY_PRESET = ("max_batch_size", "token_budget", "chunk_prefill", "preemption")


def validate_config(config: Mapping[str, Any]) -> Settings:
    """Returns the settings of a whole config, which may be one that a run stored.

    Raises an `InputError` that names the first key that is unknown, missing or wrong.
    """
    _refuse_misplaced(config)
    refuse_unknown(config, TOP_LEVEL, "")
    for key, value in config.items():
        check(key, value, SCALARS.get(key, dict))

    model = build(ModelSettings, config["model"], "model")
    check_finite("model.config", model.config)
    slo = build(SLO, config["slo"], "slo")
    cluster = build(ClusterSettings, config["cluster"], "cluster")
    serving = _serving(config, model)
    if cluster.size * serving.kv.block_size > MAX_REPLICAS_TIMES_BLOCK_SIZE:
        raise InputError(
            f"cluster.replicas times kv.block_size must be at most "
            f"{MAX_REPLICAS_TIMES_BLOCK_SIZE:,}, not {cluster.size * serving.kv.block_size:,}"
        )
    traffic = _traffic(config["workload"])
    backend, engine, remote = _backend(config["backend"])
    policy_section = without_open_keys(config["policy"])
    policy = load_plugin(Policy, policy_section, "policy")

    stored = dict(config)
    stored["policy"] = _in_force(config["policy"], policy)
    if type(traffic) is Trace:  # so that a stored run finds its trace from anywhere
        path = os.path.abspath(os.path.expanduser(traffic.path))
        stored["workload"] = config["workload"] | {"path": path}

    return Settings(
        seed=config["seed"],
        model=model,
        hardware=_hardware(config["hardware"]),
        backend=backend,
        engine=engine,
        remote=remote,
        charge_hooks=config["backend"].get("charge_hooks", False),
        policy=policy,
        prefill_policy=_prefill_policy(cluster, policy_section),
        router=_router(cluster.router),
        cluster=cluster,
        serving=serving,
        frontend=build(FrontendSettings, config.get("frontend", {}), "frontend"),
        traffic=traffic,
        tiers=_tiers(config["tiers"], slo),
        sampling=build(Sampling, config["sampling"], "sampling"),
        slo=slo,
        search=build(SearchSettings, config.get("search", {}), "search"),
        report=config["report"],
        perfetto=config["perfetto"],
        wandb=build(WandbSettings, config["wandb"], "wandb"),
        sweep=build(SweepSettings, config["sweep"], "sweep"),
        claim=Claim.of(config),
        bench=_bench(config),
        calibrate=_optional(CalibrateSettings, config, "calibrate"),
        plan=_plan(config),
        server=_optional(ServerSettings, config, "server"),
        validate=_optional(ValidateSettings, config, "validate"),
        config=stored,
    )


def _refuse_misplaced(config: Mapping[str, Any]) -> None:
    """Raises an `InputError` for a section's key that was given outside it, such as `rate`."""
    sections = {name: keys for name, keys in config.items() if isinstance(keys, dict)}
    for key in config:
        places = [f"{name}.{key}" for name, keys in sections.items() if key in keys]
        if places and key not in TOP_LEVEL:
            raise InputError(f"{key} is not a setting; did you mean {' or '.join(places)}?")


def _hardware(section: dict[str, Any]) -> Hardware:
    if section.get("name") == "local":
        return build(LocalHardware, section, "hardware")
    if section.get("name") == "constant":
        return build(ConstantHardware, section, "hardware")
    return build_gpu(section)


def _backend(section: dict[str, Any]) -> tuple[BackendName, EngineSettings, RemoteSettings | None]:
    check("backend.name", section.get("name"), BackendName)
    name = section["name"]
    keys = {key: value for key, value in section.items() if key != "name"}
    if name == "engine":
        return name, build(EngineSettings, keys, "backend"), None
    if name == "remote":
        return name, EngineSettings(), build(RemoteSettings, keys, "backend")
    refuse_unknown(section, ["name", "charge_hooks"], "backend")
    check("backend.charge_hooks", section.get("charge_hooks", False), bool)
    return name, EngineSettings(), None


def _in_force(section: dict[str, Any], plugin: Plugin[Policy]) -> dict[str, Any]:
    """Returns a policy's section with the policy's own values for the keys that were left to it."""
    policy = plugin.example
    filled = without_open_keys(section)
    if any(key not in section for key in IN_EVERY_PRESET):  # so it stands on none
        for key, value in class_values(policy).items():
            filled.setdefault(key, value)
    if plugin.instance is not None:
        filled |= own_values(policy)
    for key in section:
        # A user's class need not have the key, and may have a method of that name.
        declared = getattr(type(policy), key, None)
        if key not in filled and declared is not None and not callable(declared):
            filled[key] = getattr(policy, key)
    return filled


def _prefill_policy(
    cluster: ClusterSettings, policy_section: dict[str, Any]
) -> Plugin[Policy] | None:
    """The prefill pool changes some keys of `policy`, unless it names a class of its own."""
    if not cluster.prefill_replicas:
        check_finite("cluster.prefill_policy", cluster.prefill_policy)
        return None
    section = _not_null(cluster.prefill_policy)
    if "_target_" not in section:
        section = policy_section | section
    return load_plugin(Policy, section, "cluster.prefill_policy")


def _router(given: str | dict[str, Any]) -> Plugin[Router]:
    section = {"_target_": given} if isinstance(given, str) else dict(given)
    if "_target_" not in section:
        raise InputError("to give a router settings, choose it with cluster.router._target_=NAME")
    name = section["_target_"]
    if isinstance(name, Router | type):
        return load_plugin(Router, section, "cluster.router")
    name = str(name)
    if name in ROUTERS:
        section["_target_"] = f"research.routers.{ROUTERS[name].__name__}"
    elif "." not in name:
        raise InputError(
            f"cluster.router must be one of {', '.join(ROUTERS)} or module.Class, not {name!r}"
        )
    return load_plugin(Router, section, "cluster.router")


def _serving(config: Mapping[str, Any], model: ModelSettings) -> ServingSettings:
    return ServingSettings(
        kv=build(KV, config["kv"], "kv"),
        admission=build(Admission, config["admission"], "admission"),
        speculation=build(Speculation, config["speculation"], "speculation"),
        max_context_tokens=model.max_context_tokens,
    )


def _traffic(section: dict[str, Any]) -> Synthetic | Trace:
    keys = {key: value for key, value in section.items() if key != "_target_"}
    if section.get("_target_") is not None:
        return generated(section["_target_"], keys)
    if "path" in keys:
        return build(Trace, keys, "workload")
    if "hash_block_tokens" in keys:  # which only rows have
        raise InputError("workload._target_ must be set, to your generator's module.name")
    return build(Synthetic, keys, "workload")


def _tiers(section: dict[str, Any], slo: SLO) -> dict[str, Tier]:
    limits = {"ttft_s": slo.ttft_s, "tpot_s": slo.tpot_s, "e2e_s": slo.e2e_s}
    return read_tiers(section or {"default": {}}, limits)


def _bench(config: Mapping[str, Any]) -> BenchSettings | None:
    bench = _optional(BenchSettings, config, "bench")
    if bench is None:
        return None
    workloads = {}
    for name, values in bench.workloads.items():
        if not values:  # null turns a workload off
            continue
        key = f"bench.workloads.{name}"
        workload = build(BenchWorkload, values, key)
        if workload.lengths is not None:
            lengths = build(Synthetic, workload.lengths, f"{key}.lengths")
            workload = replace(workload, lengths=lengths)
        workloads[name] = workload
    vllm_workloads = {
        name: build(Synthetic, values, f"bench.vllm_workloads.{name}")
        for name, values in _not_null(bench.vllm_workloads).items()
    }
    return replace(bench, workloads=workloads, vllm_workloads=vllm_workloads)


def _plan(config: Mapping[str, Any]) -> PlanSettings | None:
    plan = _optional(PlanSettings, config, "plan")
    if plan is None:
        return None
    prices = _not_null(plan.prices)
    for gpu, price in prices.items():
        check(f"plan.prices.{gpu}", price, Positive)
    gpus = {}
    for name, given in _not_null(plan.gpus).items():
        gpus[name] = _own_datasheet(name, given)
        prices.setdefault(name, given.get("price"))
        check(f"plan.gpus.{name}.price", prices[name], Positive)
    return replace(plan, prices=prices, gpus=gpus)


def _own_datasheet(name: str, given: Any) -> dict[str, Any]:
    """Checks one of `plan.gpus`, and returns its keys without the price."""
    where = f"plan.gpus.{name}"
    check("each name in plan.gpus", name, GPUName)
    check(where, given, dict)
    datasheet = {key: value for key, value in given.items() if key != "price"}
    refuse_unknown(datasheet, gpu_section("datasheet").keys() - {"name", "tensor_parallel"}, where)
    build_gpu(own_gpu_section(name, datasheet), where)
    return datasheet


def _optional(cls: type[T], config: Mapping[str, Any], section: str) -> T | None:
    return build(cls, config[section], section) if section in config else None


def _not_null(section: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if value is not None}
