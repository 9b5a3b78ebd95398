"""Makes a policy or a router from the class and the values that a config names."""

import inspect
from importlib import import_module
from typing import Any, TypeVar

from research.copies import duplicate
from research.errors import InputError, PolicyError
from research.policy import Policy
from research.settings import Configurable, check_attributes

T = TypeVar("T", bound=Configurable)

# For these policy keys, null leaves the value to the class. The presets have them as null because
# Hydra then accepts both `policy.KEY=` and `+policy.KEY=`, and scripts use both.
LEFT_TO_THE_CLASS = ("plan_ahead", "order", "long_prefill_token_threshold")


def load_class(base: type[T], target: object, section: str) -> type[T]:
    """Imports `module.Class`, which must extend `base`. Python can give a class or an instance."""
    key = f"{section}._target_"
    if isinstance(target, base):
        return type(target)
    cls = target if isinstance(target, type) else _imported(target, key)
    if not (isinstance(cls, type) and issubclass(cls, base)):
        name = dotted_name(target)
        raise InputError(f"{key}: {name} is not a subclass of research.{base.__name__}")
    return cls


def _imported(target: object, key: str) -> object:
    module, _, name = str(target).rpartition(".")
    if not module or not isinstance(target, str):
        raise InputError(f"{key} must be module.Class, not {str(target)!r}")
    try:
        return getattr(import_module(module), name)
    except Exception as error:
        raise InputError(f"{key}: cannot load {target}: {type(error).__name__}: {error}") from error


def dotted_name(target: Any) -> str:
    """Names a class, a function or an instance's class as `_target_` would. Text stays as it is."""
    if isinstance(target, str):
        return target
    has_name = hasattr(target, "__qualname__") and hasattr(target, "__module__")
    named = target if has_name else type(target)
    return f"{named.__module__}.{named.__name__}"


def without_open_keys(section: dict[str, Any]) -> dict[str, Any]:
    """Returns a policy's section without the keys that it leaves to the class."""
    return {
        key: value
        for key, value in section.items()
        if value is not None or key not in LEFT_TO_THE_CLASS
    }


def construct(cls: type[T], values: dict[str, Any], section: str, original: T | None = None) -> T:
    """Returns a new instance, or a copy of `original`, with these settings.

    Values that the constructor does not take become attributes.
    """
    arguments = _taken_by_constructor(cls, values) if original is None else {}
    attributes = {key: value for key, value in values.items() if key not in arguments}
    try:
        instance = cls(**arguments) if original is None else duplicate(original)
        Configurable.__init__(instance, **attributes)
    except InputError as error:
        raise InputError(str(error).replace(f"{cls._section}.", f"{section}.")) from None
    except Exception as error:
        kind = "policy" if issubclass(cls, Policy) else "router"
        cause = f"{type(error).__name__}: {error}"
        raise PolicyError(f"{kind} {cls.__name__} could not be made: {cause}") from error
    check_attributes(instance, section)
    return instance


def _taken_by_constructor(cls: type, values: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(cls).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return values
    return {key: value for key, value in values.items() if key in parameters}
