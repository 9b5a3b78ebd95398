"""Policies and routers, built-in or a user's own, as a section of the config names them."""

import hashlib
import inspect
import json
import math
import sys
from collections.abc import Mapping, Set
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Generic, TypeVar

import numpy as np

from research.errors import InputError
from research.loading import construct, dotted_name, load_class
from research.policy import Policy
from research.settings import Configurable, check_attributes, setting_names

T = TypeVar("T", bound=Configurable)

MAX_RECORDED_CHARS = 200  # of a setting; a longer one is recorded as a digest


@dataclass(frozen=True)
class Plugin(Generic[T]):
    """A class with its settings. Instances hold state, so each replica and run makes its own."""

    cls: type[T]
    values: dict[str, Any]
    section: str  # of the config, for messages
    source_hash: str | None  # None for a built-in class
    instance: T | None = None  # the user's own, from Python, which is copied and not constructed

    @cached_property
    def example(self) -> T:
        """An instance to read settings from, and never to run."""
        return self.make_sole()

    def make_sole(self) -> T:
        """Returns the instance of a run that needs only one: the user's own, if there is one."""
        return self.make() if self.instance is None or self.values else self.instance

    def make(self) -> T:
        """Returns a fresh instance."""
        return construct(self.cls, self.values, self.section, self.instance)


def load_plugin(base: type[T], values: Mapping[str, Any], section: str) -> Plugin[T]:
    """Loads the subclass of `base` that `_target_` names, and checks that it takes the values."""
    target = values.get("_target_")
    cls = load_class(base, target, section)
    if issubclass(cls, Policy) and _is_frozen(cls):
        raise InputError(
            f"{section}: {cls.__name__} is a frozen dataclass, but a run must set its `replica`; "
            "remove frozen=True"
        )
    settings = {key: value for key, value in values.items() if key != "_target_"}
    instance = target if isinstance(target, base) else None
    if instance is not None:
        _unwrap_numpy_settings(instance)
    plugin = Plugin(cls, settings, section, _source_hash(cls), instance)  # type: ignore[arg-type]
    check_attributes(plugin.example, section)
    return plugin


def _is_frozen(cls: type) -> bool:
    return getattr(vars(cls).get("__dataclass_params__"), "frozen", False)


def has_setting(cls: type[Configurable], name: str) -> bool:
    return name in setting_names(cls) or name in _named_parameters(cls)


def class_values(instance: Configurable) -> dict[str, Any]:
    """Returns the values that a file can hold of the settings that its class declares.

    It leaves out those that its constructor names, which may hold them in another form.
    """
    cls = type(instance)
    values = _held(instance, set(setting_names(cls)) - _named_parameters(cls))
    return {name: value for name, value in values.items() if _is_storable(value)}


def own_values(instance: Configurable) -> dict[str, Any]:
    """Returns the settings that were set on the instance, each in a form that a file can hold."""
    cls = type(instance)
    names = {*setting_names(cls), *_named_parameters(cls)}
    values = _held(instance, names & vars(instance).keys())
    return {name: _recorded(value) for name, value in values.items()}


def _held(instance: Configurable, names: set[str]) -> dict[str, Any]:
    # A property is not run, since it may need a replica.
    return {name: inspect.getattr_static(instance, name, ...) for name in sorted(names)}


def _recorded(value: Any) -> Any:
    """Returns a copy in strict JSON's types, or else text that tells the value from others."""
    if _is_storable(value):
        return value
    try:
        text = json.dumps(value, default=_described)
    except (TypeError, ValueError):  # it has keys that JSON cannot, or holds itself
        text = json.dumps(repr(value))
    if len(text) > MAX_RECORDED_CHARS:
        return f"{type(value).__name__}#{hashlib.sha256(text.encode()).hexdigest()[:12]}"
    return json.loads(text, parse_constant=str)


def _described(value: Any) -> Any:
    if hasattr(value, "tolist"):  # an array or a tensor, whose `repr` leaves numbers out
        return value.tolist()
    if isinstance(value, Set):
        return sorted(value, key=repr)
    text = repr(value)
    return dotted_name(value) if " at 0x" in text else text  # an address differs in every run


def _is_storable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_storable, value))
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int | str | None)


def _unwrap_numpy_settings(instance: Configurable) -> None:
    """A sweep over `np.arange` gives a whole number that is no `int`."""
    for name, value in vars(instance).items():
        if isinstance(value, np.generic) and has_setting(type(instance), name):
            vars(instance)[name] = value.item()


def _named_parameters(cls: type) -> set[str]:
    parameters = inspect.signature(cls).parameters.values()
    gathering = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return {parameter.name for parameter in parameters if parameter.kind not in gathering}


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("research.")


@lru_cache(maxsize=256)  # the file may be edited while a sweep runs the code that was imported
def _source_hash(cls: type) -> str | None:
    """Identifies a user's class by its name, and by the files that define it and its own bases.

    Whole files count, since a class also depends on the functions and constants beside it.
    Returns None for a built-in class, and for one whose source is in no file.
    """
    if is_built_in(cls):
        return None
    digest = hashlib.sha256(cls.__qualname__.encode())
    for base in cls.__mro__:
        package, _, _ = base.__module__.partition(".")
        if is_built_in(base) or package in sys.stdlib_module_names:
            continue
        try:
            digest.update(inspect.getsource(sys.modules[base.__module__]).encode())
        except (OSError, TypeError, KeyError):
            return None
    return digest.hexdigest()[:12]
