"""Hydra's part: from presets and overrides to the plain config that is then validated."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf, open_dict

from experiments.config.build import Invocation, Setup, override_key
from experiments.config.layering import setup_of
from experiments.config.lineup import Lineup
from experiments.config.logs import LOG_KEYS, measured_runs
from experiments.config.resolvers import as_input_errors, pick, resolved

HYDRA_VERSION = "1.3"

# The configs that the first release stored, and presets written for it, call it by this name.
OmegaConf.register_new_resolver("pick", pick, replace=True)


def compose_setup(overrides: list[str], folder: Path = Path(), command: str = "run") -> Setup:
    """Returns what `python -m experiments.COMMAND` would set up with these overrides."""
    config_name = "config" if command in ("run", "capacity", "dashboard") else command
    config, presets = _compose(config_name, Lineup.of(overrides).for_hydra(overrides))
    invocation = Invocation(folder, overrides, presets, command=command)
    return setup_from_hydra(config, invocation, config_name)


def path_override(key: str, path: Path | str) -> str:
    """Returns `key=path`, quoted so that Hydra takes any comma or apostrophe as a part of it."""
    return f"{key}={QuotedString(str(path), Quote.single).with_quotes()}"


def setup_from_hydra(composed: DictConfig, invocation: Invocation, config_name: str) -> Setup:
    """Resolves and validates what Hydra composed from `conf/CONFIG_NAME.yaml` and the overrides."""

    def under_preset(preset: str) -> dict[str, Any]:
        recomposed, _ = _compose(config_name, _under_preset(preset, invocation.overrides))
        return _job_config(recomposed)

    given = _given_keys(invocation.overrides)
    return setup_of(_job_config(composed), replace(invocation, given=given), under_preset)


def without_keys(
    composed: DictConfig, invocation: Invocation, keys: list[str]
) -> tuple[DictConfig, Invocation]:
    """Returns a job as it would be if these `policy.*` keys, which it lacks, had not been typed."""
    if not keys:
        return composed, invocation
    composed = deepcopy(composed)
    with open_dict(composed):
        for key in keys:
            composed.policy.pop(key.split(".")[1], None)
    overrides = [each for each in invocation.overrides if override_key(each) not in keys]
    return composed, replace(invocation, overrides=overrides)


def trace_section(path: Path) -> dict[str, Any]:
    """Returns the `workload.*` keys that replay a file as it is."""
    # The path goes in afterwards, since it may hold characters that an override cannot.
    section = _section("workload", ["workload=trace", "workload.path=placeholder"])
    return section | {"path": str(path.resolve())}


def log_section(path: Path, workload: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `workload.*` keys that replay a log, read as `workload` says."""
    return trace_section(path) | {key: workload[key] for key in LOG_KEYS if key in workload}


def _job_config(composed: DictConfig) -> dict[str, Any]:
    """Resolves a job's config. Measured runs are its workload, whichever preset was chosen."""
    with as_input_errors():
        runs = measured_runs(cast(Mapping[str, Any], composed))
        if runs:
            composed = deepcopy(composed)
            with open_dict(composed):
                composed.workload = log_section(Path(runs[0]), composed.workload)
    return resolved(composed)


def _given_keys(overrides: list[str]) -> tuple[str, ...]:
    """Returns the keys that the user set. Null turns a setting off, and so never counts."""
    swept_by_preset = HydraConfig.get().sweeper.get("params") if HydraConfig.initialized() else None
    keys = [override_key(override) for override in overrides if not override.endswith("=null")]
    return tuple(key for key in dict.fromkeys(keys) if key not in (swept_by_preset or {}))


def _section(name: str, overrides: list[str]) -> dict[str, Any]:
    config, _ = _compose("config", overrides)
    return resolved(config[name])


def _compose(config_name: str, overrides: list[str]) -> tuple[DictConfig, dict[str, Any]]:
    """Returns the config, and the preset that was chosen in each group."""
    context: AbstractContextManager[Any] = nullcontext()
    if not GlobalHydra.instance().is_initialized():
        context = hydra.initialize_config_module("conf", version_base=HYDRA_VERSION)
    with context:
        config = hydra.compose(config_name, overrides, return_hydra_config=True)
    with open_dict(config):
        presets = dict(config.pop("hydra").runtime.choices)
    return config, presets


def _under_preset(preset: str, overrides: list[str]) -> list[str]:
    """Returns the overrides with `policy=PRESET` in place of the chosen policy and class."""
    rewritten = [f"policy={preset}"]
    for override in overrides:
        key = override_key(override)
        if key in ("policy", "policy._target_"):
            continue
        if key.startswith("policy."):
            # Whether a key needs `+` depends on the preset, and `++` suits both.
            override = "++" + override.lstrip("+")
        rewritten.append(override)
    return rewritten
