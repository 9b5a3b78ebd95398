"""Which settings a policy gets, by how it was chosen: a preset, a class, or a class on a preset."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from experiments.config.build import Invocation, Setup, override_key
from experiments.config.plugins import is_built_in
from experiments.config.presets import preset, preset_names
from experiments.config.validation import validate_config
from research.loading import LEFT_TO_THE_CLASS, load_class
from research.policy import Policy


def setup_of(
    config: dict[str, Any], invocation: Invocation, under_preset: Callable[[str], dict[str, Any]]
) -> Setup:
    """Validates a resolved config. `under_preset` composes it again with another policy preset."""
    cls = load_class(Policy, config["policy"].get("_target_"), "policy")
    chosen = invocation.presets.get("policy")
    if not invocation.sets("policy._target_"):
        label = chosen if is_built_in(cls) and not names_a_class(chosen) else None
    elif label := _preset_of(cls):
        # A built-in class gets its own preset, whichever one was chosen.
        config = under_preset(label)
    else:
        config = config | {"policy": _layered(cls, config["policy"], invocation)}
    config = config | {"workload": _workload(config["workload"], invocation)}
    return Setup(validate_config(config), replace(invocation, policy_label=label))


def names_a_class(policy: str | None) -> bool:
    """Whether a value of `policy=` is `module.Class`, and not a preset's name."""
    parts = str(policy).split(".")
    return len(parts) > 1 and all(map(str.isidentifier, parts)) and parts[-1] != "yaml"


@cache
def preset_classes() -> dict[str, type[Policy]]:
    targets = {name: preset("policy", name)["_target_"] for name in preset_names("policy")}
    return {name: load_class(Policy, target, "policy") for name, target in targets.items()}


def _workload(keys: dict[str, Any], invocation: Invocation) -> dict[str, Any]:
    """A user's generator stands on no shipped preset, whose rate and length would reshape it."""
    names_generator = invocation.sets("workload._target_") and keys.get("_target_") is not None
    if not names_generator or invocation.presets.get("workload") not in preset_names("workload"):
        return keys
    paths = (override_key(override).split(".") for override in invocation.overrides)
    typed = {path[1] for path in paths if path[0] == "workload" and len(path) > 1}
    return preset("workload", "generator") | {key: keys[key] for key in keys if key in typed}


def _preset_of(cls: type[Policy]) -> str | None:
    return next((name for name, each in preset_classes().items() if each is cls), None)


def _layered(cls: type[Policy], keys: dict[str, Any], invocation: Invocation) -> dict[str, Any]:
    """Returns the keys of a user's class: the command line's, else its own, else the preset's."""
    section = dict(keys)
    preset_class = preset_classes().get(invocation.presets["policy"], Policy)
    if preset_class.plan_ahead and section.get("plan_ahead") is None:
        section["plan_ahead"] = True
    own_classes = [base for base in cls.__mro__ if base is not Policy]
    for key, value in section.items():
        left_to_the_class = value is None and key in LEFT_TO_THE_CLASS
        if left_to_the_class or invocation.sets(f"policy.{key}"):
            continue
        if any(key in vars(base) for base in own_classes):
            section[key] = getattr(cls, key)
    return section
