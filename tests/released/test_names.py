"""The public names, their members and their arguments. More may come, but none may go."""

import inspect
from importlib import import_module

import pytest

from tests.released.support import expected

NAMES = expected("names")
SETTINGS = expected("settings")


def find(name):
    module, _, attribute = name.rpartition(".")
    return getattr(import_module(module), attribute)


def members(cls):
    """Includes the fields that have no default, which `dir` leaves out."""
    names = set(dir(cls))
    for base in cls.__mro__:
        names |= set(inspect.get_annotations(base))
    return names


def arguments(function):
    """Returns the arguments as they are written, without annotations: ["a", "*", "b=1"]."""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    written = str(inspect.Signature(bare))[1:-1]
    return written.split(", ") if written else []


def assert_takes(function, released):
    """Every call that the released arguments allowed must still mean the same."""
    current = arguments(function)
    by_position = released[: released.index("*")] if "*" in released else released
    by_position = [argument for argument in by_position if not argument.startswith("**")]
    assert current[: len(by_position)] == by_position
    assert set(released) - {"*"} <= set(current)
    for added in set(current) - set(released):
        assert "=" in added or added.startswith("*"), f"the new argument {added} needs a default"


@pytest.mark.parametrize("name", NAMES)
def test_a_name_keeps_its_members_and_arguments(name):
    module, _, attribute = name.rpartition(".")
    assert attribute in import_module(module).__all__
    current = find(name)
    released = NAMES[name]
    if "arguments" in released:
        assert_takes(current, released["arguments"])
    for base in released.get("bases", []):
        assert issubclass(current, find(base))
    for member in released.get("attributes", []):
        assert member in members(current)
        assert not inspect.isfunction(getattr(current, member, None)), f"{member} became a method"
    for method, its_arguments in released.get("methods", {}).items():
        assert_takes(getattr(current, method), its_arguments)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_policy_keeps_its_settings_and_their_defaults(name):
    cls = find(name)
    defaults = {}
    for setting, default in SETTINGS[name].items():
        defaults[setting] = tuple(default) if isinstance(default, list) else default
    cls(**defaults)
    if name == "research.policies.MLFQ":  # free to follow its paper, which swaps and promotes
        del defaults["preemption"], defaults["starvation_s"]
    policy = cls()
    assert {setting: getattr(policy, setting) for setting in defaults} == defaults
