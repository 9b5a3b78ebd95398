"""Checks settings against their type annotations, so that each is declared once, where it is used."""

import dataclasses
import difflib
import math
from collections.abc import Collection, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from research.errors import InputError

T = TypeVar("T")

# Each carries what to call it in a message, and its test.
Count = Annotated[int, "a whole number, 1 or more", lambda value: value >= 1]
Natural = Annotated[int, "a whole number, 0 or more", lambda value: value >= 0]
Positive = Annotated[float, "a number above 0", lambda value: value > 0]
NonNegative = Annotated[float, "a number, 0 or more", lambda value: value >= 0]
Share = Annotated[float, "a number from 0 to 1", lambda value: 0 <= value <= 1]
Duration = Annotated[
    float, "a time in seconds, from 1e-9 to 1e9", lambda value: 1e-9 <= value <= 1e9
]

_PLAIN = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a mapping",
    list: "a list",
    tuple: "a tuple",
    NoneType: "null",
}


class Configurable:
    """Its settings are its public class attributes, and its constructor's keywords change them."""

    _section: str  # of the config, for messages
    _not_settings: tuple[str, ...] = ()

    def __init__(self, **settings: Any) -> None:
        cls = type(self)
        declared = {
            name
            for base in cls.__mro__
            for name in (*vars(base), *vars(base).get("__annotations__", ()))
        }
        known = [name for name in declared - set(self._not_settings) if not name.startswith("_")]
        refuse_unknown(
            settings,
            [name for name in known if not callable(getattr(cls, name, None))],
            self._section,
        )
        vars(self).update(settings)


def build(cls: type[T], values: Any, section: str) -> T:
    """Makes the dataclass `cls` from a config section, naming any key that is unknown, missing or wrong."""
    check(section, values, dict)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    refuse_unknown(values, [field.name for field in fields], section)
    for field in fields:
        if (
            field.name not in values
            and field.default is field.default_factory is dataclasses.MISSING
        ):
            raise InputError(f"{section}.{field.name} must be set")
    instance = cls(**values)
    check_attributes(instance, section)
    return instance


def refuse_unknown(values: Mapping[str, Any], known: Collection[str], section: str) -> None:
    prefix = f"{section}." if section else ""
    for key in values:
        if key not in known:
            close = difflib.get_close_matches(str(key), known, n=1)
            listed = ", ".join(sorted(known)) or "none"
            hint = f"did you mean {prefix}{close[0]}?" if close else f"the settings are {listed}"
            raise InputError(f"{prefix}{key} is not a setting; {hint}")


def check_attributes(instance: object, section: str) -> None:
    for name, annotation in _annotations(type(instance)).items():  # type: ignore[arg-type]
        if hasattr(instance, name):
            check(f"{section}.{name}", getattr(instance, name), annotation)


def check(key: str, value: Any, annotation: Any) -> None:
    if not _matches(value, annotation):
        raise InputError(f"{key} must be {_describe(annotation)}, not {value!r}")


@cache
def _annotations(cls: type) -> dict[str, Any]:
    try:
        return get_type_hints(cls, include_extras=True)
    except NameError:  # a user's class may name types that only a type checker imports
        return _annotations(cls.__mro__[1])


def _matches(value: Any, annotation: Any) -> bool:
    origin, args = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return any(_matches(value, arg) for arg in args)
    if origin is Annotated:
        return _matches(value, args[0]) and all(test(value) for test in args[1:] if callable(test))
    if origin is Literal:
        return value in args
    if annotation is float:
        return (
            isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
        )
    if annotation is int:
        return isinstance(value, int) and not isinstance(value, bool)
    kind = origin or annotation
    return kind not in _PLAIN or isinstance(value, list | tuple if kind in (list, tuple) else kind)


def _describe(annotation: Any) -> str:
    origin, args = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return ", or ".join(map(_describe, args))
    if origin is Annotated:
        return str(args[1])
    if origin is Literal:
        return "one of " + ", ".join(map(str, args))
    return _PLAIN.get(origin or annotation, str(annotation))
