"""Makes policies and routers, built-in or a user's own, from their sections of the config."""

import inspect
import os
import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any, TypeVar

from research.errors import InputError, PolicyError
from research.settings import Configurable, check_attributes

T = TypeVar("T", bound=Configurable)


def load_class(base: type[T], target: object, section: str) -> type[T]:
    module, _, name = str(target).rpartition(".")
    if not module:
        raise InputError(f"{section}._target_ must be module.Class, not {str(target)!r}")
    if os.getcwd() not in sys.path:  # a launcher's worker is not started as `python -m`
        sys.path.insert(0, os.getcwd())
    try:
        cls = getattr(import_module(module), name)
    except Exception as error:
        raise InputError(
            f"{section}._target_: cannot load {target}: {type(error).__name__}: {error}"
        ) from error
    if not (isinstance(cls, type) and issubclass(cls, base)):
        raise InputError(
            f"{section}._target_: {target} is not a subclass of research.{base.__name__}"
        )
    return cls


def make(base: type[T], values: Mapping[str, Any], section: str) -> T:
    """Settings that the constructor does not take become attributes."""
    cls = load_class(base, values.get("_target_"), section)
    settings = {key: value for key, value in values.items() if key != "_target_"}
    parameters = inspect.signature(cls).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    taken = {key: settings.pop(key) for key in list(settings) if takes_any or key in parameters}
    try:
        made = cls(**taken)
        Configurable.__init__(made, **settings)
    except InputError as error:
        raise InputError(str(error).replace(f"{base._section}.", f"{section}.")) from None
    except Exception as error:
        kind = base.__name__.lower()
        raise PolicyError(
            f"{kind} {cls.__name__} could not be made: {type(error).__name__}: {error}"
        ) from error
    check_attributes(made, section)
    return made
