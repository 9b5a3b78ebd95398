"""Policies and routers, built-in or a user's own, as a section of the config names them."""

import hashlib
import inspect
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, Generic, TypeVar

from research.errors import InputError, PolicyError
from research.policy import Policy
from research.settings import Configurable, check_attributes

T = TypeVar("T", bound=Configurable)


@dataclass(frozen=True)
class Plugin(Generic[T]):
    """A class with its settings. Instances hold state, so each replica and run makes its own."""

    cls: type[T]
    values: dict[str, Any]
    section: str  # of the config, for messages
    source_hash: str | None  # None for a built-in class

    def make(self) -> T:
        """Returns a fresh instance. Values that its constructor does not take become attributes."""
        cls = self.cls
        arguments = _taken_by_constructor(cls, self.values)
        attributes = {key: value for key, value in self.values.items() if key not in arguments}
        try:
            instance = cls(**arguments)
            Configurable.__init__(instance, **attributes)
        except InputError as error:
            raise InputError(str(error).replace(f"{cls._section}.", f"{self.section}.")) from None
        except Exception as error:
            kind = "policy" if issubclass(cls, Policy) else "router"
            cause = f"{type(error).__name__}: {error}"
            raise PolicyError(f"{kind} {cls.__name__} could not be made: {cause}") from error
        check_attributes(instance, self.section)
        return instance


def load_plugin(base: type[T], values: Mapping[str, Any], section: str) -> Plugin[T]:
    """Loads the subclass of `base` that `_target_` names, and checks that it takes the values."""
    cls = load_class(base, values.get("_target_"), section)
    settings = {key: value for key, value in values.items() if key != "_target_"}
    plugin = Plugin(cls, settings, section, _source_hash(cls))  # type: ignore[arg-type]
    plugin.make()
    return plugin


def load_class(base: type[T], target: object, section: str) -> type[T]:
    """Imports `module.Class`, from the working directory too. It must extend `base`."""
    key = f"{section}._target_"
    module, _, name = str(target).rpartition(".")
    if not module:
        raise InputError(f"{key} must be module.Class, not {str(target)!r}")
    if os.getcwd() not in sys.path:  # a launcher's worker is not started as `python -m`
        sys.path.insert(0, os.getcwd())
    try:
        cls = getattr(import_module(module), name)
    except Exception as error:
        raise InputError(f"{key}: cannot load {target}: {type(error).__name__}: {error}") from error
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise InputError(f"{key}: {target} is not a subclass of research.{base.__name__}")
    return cls


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("research.")


@cache  # the file may be edited while a sweep runs the code that was imported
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
        except (OSError, TypeError):
            return None
    return digest.hexdigest()[:12]


def _taken_by_constructor(cls: type, values: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(cls).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return values
    return {key: value for key, value in values.items() if key in parameters}
