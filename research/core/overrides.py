"""Which hooks a policy overrides, and which it seems to have meant to."""

import difflib
import dis
import inspect
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType

from research.policy import Policy

HOOKS = [name for name, value in vars(Policy).items() if inspect.isfunction(value)]
HOOKS.remove("log")  # which the policy calls
# The first release did not have these, so a policy may use their names for something else.
NEWER_HOOKS = ("chunk", "shed", "retain", "rank_lane")
# Names that are too far from the hook's own for their spelling to give them away.
OTHER_NAMES = {
    "on_finish": "on_end",
    "on_finished": "on_end",
    "on_complete": "on_end",
    "on_done": "on_end",
    "on_start": "start",
    "on_request": "on_arrival",
    "on_token": "on_step",
    "preempt": "victim",
    "evict": "victim",
    "priority": "rank",
}
LEAST_LIKENESS = 0.8


def own_hooks(policy: Policy) -> set[str]:
    """The names of the hooks that a policy overrides."""
    return {name for name in HOOKS if _redefines(policy, name) and _is_hook(policy, name)}


def mentions(policy: Policy, name: str) -> bool:
    """Whether any method of a policy's class has an attribute of this name in its code."""
    return any(name in code.co_names for _, code in _own_code(type(policy)))


def likely_slips(policy: Policy) -> Iterator[str]:
    """Words a notice for each attribute that looks like a hook or a setting, and has no effect."""
    cls = type(policy)
    own = own_hooks(policy)
    used = {name for _, code in _own_code(cls) for name in code.co_names}
    for name in NEWER_HOOKS:
        is_method = _redefines(policy, name) and callable(getattr(policy, name))
        if is_method and name not in own:
            why = f"does not take ({', '.join(_parameters(name))})"
            if _takes_its_arguments(policy, name):
                why = "is called by the class itself"
            yield f"{cls.__name__}.{name}() {why}, so it is not used as the hook of that name"

    known = [name for name in dir(Policy) if not name.startswith("_") and name not in own]
    for name in dir(cls):
        if name.startswith("_") or hasattr(Policy, name) or name in used:
            continue
        meant = difflib.get_close_matches(name, known, n=1, cutoff=LEAST_LIKENESS)
        if OTHER_NAMES.get(name) in known and callable(getattr(cls, name)):
            meant = [OTHER_NAMES[name]]
        if meant:
            kind = "hook" if meant[0] in HOOKS else "setting"
            yield f"nothing uses {cls.__name__}.{name}; did you mean the {kind} {meant[0]}?"


def _redefines(policy: Policy, name: str) -> bool:
    return getattr(getattr(policy, name), "__func__", None) is not getattr(Policy, name)


def _is_hook(policy: Policy, name: str) -> bool:
    if name not in NEWER_HOOKS:
        return True
    return _takes_its_arguments(policy, name) and not _is_helper(type(policy), name)


def _is_helper(cls: type, name: str) -> bool:
    """Whether the class's own method of this name is read as `self.name` by another of them."""
    definer = next(base for base in cls.__mro__ if name in vars(base))
    if definer.__module__.startswith("research."):
        return False
    for method, code in _own_code(cls):
        if method == name or name not in code.co_names:
            continue
        for before, instruction in pairwise(dis.get_instructions(code)):
            if instruction.argval == name and before.argrepr.endswith("self"):
                return True
    return False


def _takes_its_arguments(policy: Policy, name: str) -> bool:
    """It must also call one of them besides `request` as `Policy` does."""
    try:
        signature = inspect.signature(getattr(policy, name))
        arguments = signature.bind(*_parameters(name)).arguments
    except (TypeError, ValueError):
        return False
    for parameter, meant in arguments.items():
        takes_the_rest = signature.parameters[parameter].kind is inspect.Parameter.VAR_POSITIONAL
        if takes_the_rest or (meant != "request" and parameter.lstrip("_") == meant):
            return True
    return False


def _parameters(hook: str) -> list[str]:
    _self, *parameters = inspect.signature(getattr(Policy, hook)).parameters
    return parameters


def _own_code(cls: type) -> Iterator[tuple[str, CodeType]]:
    """The code of a class's methods and properties, and of the functions within those, by name."""
    pending = []
    for base in cls.__mro__:
        for name, member in vars(base).items():
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function):
                pending.append((name, function.__code__))
    while pending:
        name, code = pending.pop()
        yield name, code
        pending += [(name, inner) for inner in code.co_consts if isinstance(inner, CodeType)]
