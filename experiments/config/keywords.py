"""From the keywords of `simulate()` to a setup: what `compose.py` does for a command line."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
from omegaconf import OmegaConf

from experiments.config.build import Invocation, Setup
from experiments.config.layering import names_a_class, setup_of
from experiments.config.plugins import own_values
from experiments.config.presets import CONF, GROUPS, MISSING, compose_presets, flatten, merged
from experiments.config.resolvers import resolved
from research.cluster.router import Router
from research.errors import InputError
from research.loading import dotted_name
from research.policy import Policy

NO_VIEWS = {"report": False, "wandb": {"mode": "disabled"}}
_REFERENCE = re.compile(r"\$\{(?:oc\.select:)?([\w.]+)[,}]")  # from one key of a preset to another


def setup_from_keywords(policy: Any, keywords: Mapping[str, Any]) -> Setup:
    """Returns the setup that these ask for, or raises an `InputError`."""
    keys: dict[str, Any] = {}
    for name, value in keywords.items():
        keys = merged(keys, _nested(name, _plain(value)))
    if "experiment" in keys:
        raise InputError("an experiment is a sweep, which `python -m experiments.run` runs")
    if policy is not None:
        keys["policy"] = _with_choice(keys.get("policy", {}), _plain(policy))
    chosen = _take_presets(keys)

    config, presets = _compose(chosen, keys)
    names = {group: dotted_name(choice) for group, choice in chosen.items()}
    leaves = flatten(keys)
    given = (*chosen, *(key for key, value in leaves.items() if _asks_for_something(key, value)))
    router = leaves.get("cluster.router._target_")
    leaves = _settings_of(chosen.get("policy"), "policy") | leaves
    leaves = _settings_of(router, "cluster.router") | leaves
    overrides = [f"{key}={_as_typed(value)}" for key, value in (names | leaves).items()]
    invocation = Invocation(
        overrides=overrides, presets=presets | names, command="simulate", given=given
    )
    return setup_of(config, invocation, partial(_under_preset, chosen, keys))


def _settings_of(choice: Any, section: str) -> dict[str, Any]:
    """Returns an instance's own settings under their keys. A name or a class has none."""
    if not isinstance(choice, Policy | Router):
        return {}
    return {f"{section}.{name}": value for name, value in own_values(choice).items()}


def _asks_for_something(key: str, value: Any) -> bool:
    """Null turns a setting off, and so never does. Nor does turning off what is off already."""
    off = flatten(NO_VIEWS)
    return value is not None and (key not in off or value != off[key])


def _plain(value: Any) -> Any:
    """Returns a value as a config file would hold it, in containers of its own."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {_plain(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_plain(inner) for inner in value]
    return value


def _nested(dotted_key: str, value: Any) -> dict[str, Any]:
    name, dot, rest = dotted_key.partition(".")
    return {name: _nested(rest, value) if dot else value}


def _with_choice(section: Any, policy: Any) -> dict[str, Any]:
    """Returns the keyword `policy` together with the first argument."""
    choice = policy if isinstance(policy, dict) else {"preset": policy}
    if not isinstance(section, dict) or section.keys() & choice.keys():
        raise InputError("the policy is given twice: as the first argument, and by policy=")
    return section | choice


def _take_presets(keys: dict[str, Any]) -> dict[str, Any]:
    """Returns what is chosen in each group, and leaves only the keys to set on top of that."""
    chosen = {}
    for group in GROUPS:
        if not isinstance(keys.get(group, {}), dict):
            chosen[group] = keys.pop(group)
        elif "preset" in keys.get(group, {}):
            chosen[group] = keys[group].pop("preset")
    if "path" in keys.get("workload", {}):
        chosen.setdefault("workload", "trace")
    if isinstance(chosen.get("policy"), Policy) and keys.get("policy"):
        raise InputError("a policy instance has its own settings: give them to its constructor")
    cluster = keys.get("cluster")
    if isinstance(cluster, dict) and isinstance(cluster.get("router"), Router | type):
        cluster["router"] = {"_target_": cluster["router"]}
    return chosen


def _compose(chosen: dict[str, Any], keys: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the resolved config, and the preset of each group."""
    presets = dict(chosen)
    policy = chosen.get("policy", "")
    is_own_policy = not isinstance(policy, str) or names_a_class(policy)
    if is_own_policy:
        del presets["policy"]
    referenced = {key: value for key, value in flatten(keys).items() if key in _referenced_keys()}
    config, presets = deepcopy(_resolve(json.dumps([presets, referenced], default=repr)))
    if is_own_policy:
        config["policy"] = {"_target_": policy}
    config = merged(merged(config, keys), NO_VIEWS)
    for key, value in flatten(config).items():
        if isinstance(value, str) and value == MISSING:
            raise InputError(f"{key} must be set")
    return config, presets


def _under_preset(chosen: dict[str, Any], keys: dict[str, Any], name: str) -> dict[str, Any]:
    section = {key: value for key, value in keys["policy"].items() if key != "_target_"}
    config, _ = _compose(chosen | {"policy": name}, keys | {"policy": section})
    return config


@lru_cache(maxsize=256)
def _resolve(request: str) -> tuple[dict[str, Any], dict[str, str]]:
    """This is the slow part, so it is given only what its result depends on, as JSON."""
    chosen, referenced = json.loads(request)
    config, presets = compose_presets(chosen)
    for key, value in referenced.items():
        config = merged(config, _nested(key, value))
    return resolved(OmegaConf.create(config), complete=False), presets


@cache
def _referenced_keys() -> set[str]:
    """Returns the keys, such as `hardware.memory_gb`, that the defaults of others follow."""
    texts = (file.read_text(encoding="utf-8") for file in CONF.rglob("*.yaml"))
    return {key for text in texts for key in _REFERENCE.findall(text)}


def _as_typed(value: Any) -> str:
    """Writes a value as on a command line, by which reports tell saved runs apart."""
    if isinstance(value, bool | int | float | list | tuple | dict | None):
        return json.dumps(value, separators=(",", ":"), default=dotted_name)
    return dotted_name(value)
