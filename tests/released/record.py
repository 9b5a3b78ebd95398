"""Writes `expected/` from the code that is imported, which must be the release's.

Copy this package into a checkout of the release, and there run
`PYTHONPATH=$PWD python -m tests.released.record`.
"""

import inspect
import json
import tempfile
from importlib import import_module
from pathlib import Path

import conf
from research import Policy
from tests.released import test_config, test_names, test_schedules, test_stored
from tests.released.support import HERE, flatten

MODULES = ["research", "research.policies", "engines"]
MADE_BY_THE_CORE = ["Request", "Replica", "Destination", "Costs"]
COMMANDS = ["run", "capacity", "dashboard", "bench", "calibrate", "plan", "serve", "validate"]
GROUPS = ["policy", "model", "hardware", "workload", "tiers", "backend", "experiment"]
REQUIRED = {
    "workload=trace": ["workload.path=log.csv"],
    "backend=remote": ["backend.url=http://127.0.0.1:8000"],
    "hardware=datasheet": [
        "hardware.memory_gb=80",
        "hardware.memory_gb_per_s=2000",
        "hardware.tflops=300",
    ],
}


def public_names():
    names = [f"{module}.{name}" for module in MODULES for name in import_module(module).__all__]
    return {name: test_names.find(name) for name in names}


def describe(thing):
    if inspect.isfunction(thing):
        return {"arguments": test_names.arguments(thing)}
    known = public_names() | {"builtins.Exception": Exception, "builtins.ValueError": ValueError}
    known["builtins.tuple"] = tuple
    bases = {name: base for name, base in known.items() if base in thing.__mro__[1:]}
    inherited = {member for base in bases.values() for member in test_names.members(base)}
    entry = {"bases": list(bases), "attributes": [], "methods": {}}
    if thing.__name__ not in MADE_BY_THE_CORE and not issubclass(thing, Exception):
        entry["arguments"] = test_names.arguments(thing)
    for member in sorted(test_names.members(thing) - inherited):
        if member.startswith("_") and member not in ("__aenter__", "__aexit__"):
            continue
        value = getattr(thing, member, None)
        if inspect.isroutine(value):
            entry["methods"][member] = test_names.arguments(value)
        else:
            entry["attributes"].append(member)
    return {key: value for key, value in entry.items() if value}


def settings(cls):
    names = test_names.members(cls) - {"ignores", "replica"}
    values = {name: getattr(cls, name) for name in sorted(names) if not name.startswith("_")}
    return {name: value for name, value in values.items() if not callable(value)}


def presets(group):
    files = (Path(conf.__file__).parent / group).glob("[!_]*.yaml")
    return sorted(file.stem for file in files)


def keys(command, chosen, sections):
    """Returns a value that the command line can give for each key of these sections."""
    required = [override for choice in chosen for override in REQUIRED.get(choice, [])]
    config = test_config.compose(command, chosen + required)
    leaves = flatten({name: value for name, value in config.items() if sections(name)})
    for key, value in leaves.items():
        if isinstance(value, list | dict) and "{" in json.dumps(value):
            leaves[key] = type(value)()  # Hydra's grammar for dicts is not JSON
    return {key: value for key, value in leaves.items() if key not in GROUPS}


def all_keys():
    """Each line picks one preset of several groups, since composing is slow."""
    shared = set(test_config.compose("run", []))
    found = {"run": keys("run", [], lambda name: name not in GROUPS)}
    for command in COMMANDS[1:]:
        found[command] = keys(command, [], lambda name: name == "kv" or name not in shared)
    for index in range(len(presets("policy"))):
        groups = [group for group in GROUPS[:-1] if index < len(presets(group))]
        chosen = [f"{group}={presets(group)[index]}" for group in groups]
        found[" ".join(["run", *chosen])] = keys("run", chosen, groups.__contains__)
    for preset in presets("experiment"):
        chosen = [f"experiment={preset}"]
        found[f"run {chosen[0]}"] = keys("run", chosen, ["experiment", "tiers"].__contains__)
    return found


def in_a_new_folder(function, name):
    with tempfile.TemporaryDirectory() as folder:
        return function(name, Path(folder))


def write(name, value):
    text = json.dumps(value, indent=1)
    (HERE / "expected" / f"{name}.json").write_text(text + "\n", encoding="utf-8")


def main():
    names = public_names()
    write("names", {name: describe(thing) for name, thing in names.items()})
    policies = [name for name in names if Policy in getattr(names[name], "__mro__", ())]
    write("settings", {name: settings(names[name]) for name in policies})
    write("keys", all_keys())
    values = {p: keys("run", [f"policy={p}"], "policy".__eq__) for p in presets("policy")}
    write("policy_presets", values)
    sweeps = test_schedules.SWEEPS
    write("schedules", {name: in_a_new_folder(test_schedules.schedules, name) for name in sweeps})
    simulate = test_stored.latencies_under
    write("profiles", {name: in_a_new_folder(simulate, name) for name in test_stored.PROFILES})


if __name__ == "__main__":
    main()
