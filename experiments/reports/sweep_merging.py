"""Puts the runs of several sweeps on one footing, so that what differs between them shows."""

from typing import Any

from experiments.config.layering import preset_classes
from experiments.config.plugins import has_setting
from experiments.config.presets import flatten
from experiments.reports.sweep_runs import ABSENT, SweepRun

SWEEP_KEY = "sweep"  # names a run's sweep, where no setting tells two runs apart
UNSET = "default"
VIEW_SECTIONS = ("report", "perfetto", "sweep", "wandb")  # they have no bearing on results
CODE = ("version", "policy_hash", "prefill_policy_hash", "router_hash")  # under a summary's `run`


def merge(sweeps: dict[str, list[SweepRun]]) -> None:
    """Gives each run a value for every setting that any has. `sweeps` has each one's name."""
    runs = [run for its_runs in sweeps.values() for run in its_runs]
    for run in runs:
        run.settings = {key: value for key, value in run.settings.items() if not _is_view(key)}
        _name_users_policy(run)
    keys = list(dict.fromkeys(key for run in runs for key in run.settings))
    keys += _differing_defaults(sweeps, keys)

    spellings: dict[tuple[str, str], str] = {}
    for run in runs:
        values = {key: run.settings.get(key) or _in_force(run, key) for key in keys}
        for key, value in values.items():
            run.settings[key] = spellings.setdefault((key, canonical(value)), value)
        run.settings = {key: run.settings[key] for key in keys}

    if _needs_sweep_key(sweeps):
        for name, its_runs in sweeps.items():
            for run in its_runs:
                run.settings[SWEEP_KEY] = name


def _is_view(key: str) -> bool:
    section, _, _ = key.partition(".")
    return section in VIEW_SECTIONS


def _name_users_policy(run: SweepRun) -> None:
    """Makes a class one more value of `policy`, so that it competes with another's presets."""
    target = run.settings.pop("policy._target_", None)
    if target is None:
        return
    preset = run.settings.get("policy")
    run.settings["policy"] = f"{target} on {preset}" if preset else target


def _differing_defaults(sweeps: dict[str, list[SweepRun]], keys: list[str]) -> list[str]:
    """Returns the config's keys that differ between the sweeps, though no override says so."""
    fixed = [_fixed_config(runs) for runs in sweeps.values()]
    differing = []
    for key in dict.fromkeys(key for config in fixed for key in config):
        values = {canonical(config[key]) for config in fixed if key in config}
        overridden = any(key == each or key.startswith(f"{each}.") for each in keys)
        if len(values) > 1 and not overridden and not key.startswith("experiment."):
            differing.append(key)
    return differing


def _fixed_config(runs: list[SweepRun]) -> dict[str, Any]:
    """Returns the keys that bear on results and have one value in all of these runs."""
    configs = [flatten(run.config) for run in runs if run.config]
    if not configs:
        return {}
    return {
        key: value
        for key, value in configs[0].items()
        if not _is_view(key) and all(config.get(key) == value for config in configs)
    }


def _in_force(run: SweepRun, key: str) -> str:
    """Returns the preset or the value that a run had for a key that it was not given."""
    values = flatten(run.config) | run.about.get("labels", {})
    if key == "cluster.router":
        key = "cluster.router._target_"
    if key not in values and _built_in_lacks(run, key):
        return ABSENT
    value = values.get(key, UNSET)
    return "null" if value is None else str(value)


def _built_in_lacks(run: SweepRun, key: str) -> bool:
    """Of a user's class it cannot be told, since a report imports none."""
    section, _, name = key.partition(".")
    policy = preset_classes().get(run.about.get("labels", {}).get("policy"))
    return section == "policy" and policy is not None and not has_setting(policy, name)


def canonical(value: Any) -> str:
    """Spells a setting's value in one way, whether it was typed or read: 8 and 8.0 are one rate."""
    text = str(value)
    if text.lower() in ("true", "false"):
        return text.lower()
    try:
        return repr(float(text))
    except ValueError:
        return text


def _needs_sweep_key(sweeps: dict[str, list[SweepRun]]) -> bool:
    """Sweeps with the same settings are pooled only if they are other seeds of the same code."""
    sweep_of: dict[tuple[Any, ...], str] = {}
    code_of: dict[tuple[Any, ...], list[Any]] = {}
    for name, runs in sweeps.items():
        for run in runs:
            if run.error:
                continue
            point = tuple(value for key, value in run.settings.items() if key != "seed")
            code = [run.about.get(key) for key in CODE]
            if sweep_of.setdefault((point, run.seed), name) != name:
                return True
            if not run.no_capacity and code_of.setdefault(point, code) != code:
                return True
    return False
