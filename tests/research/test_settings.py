"""Settings are checked against their annotations, whatever a user's class declares."""

import math
from typing import Annotated, Literal

import numpy as np
import pytest
from msgspec import Meta

from research import InputError
from research.settings import (
    Configurable,
    Count,
    Duration,
    Positive,
    Share,
    check,
    check_attributes,
)

Odd = Annotated[int, "an odd number", lambda value: value % 2 == 1]


@pytest.mark.parametrize(
    "value, annotation, expected",
    [
        (0, Count, "a whole number, 1 or more"),
        (1.0, Count, "a whole number, 1 or more"),
        ("1", Count, "a whole number, 1 or more"),
        (True, Count, "a whole number, 1 or more"),
        (True, float, "a number"),
        (1, bool, "true or false"),
        (math.nan, float, "a number"),
        (-math.inf, float, "a number"),
        (math.inf, Positive, "a number above 0"),
        (10**400, Positive, "a number above 0"),
        (1.5, Share, "a number from 0 to 1"),
        (0, Duration | None, "a time in seconds, from 1e-9 to 1e9, or null"),
        ("c", Literal["a", "b"], "one of a, b"),
        ({1}, list[int], "a list"),
        (2, Odd, "an odd number"),
        ("3", Odd | None, "an odd number, or null"),
        (0, Annotated[int, Meta(ge=1)], "a whole number within msgspec.Meta(ge=1)"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_refusal_names_the_key_the_rule_and_the_value(value, annotation, expected):
    with pytest.raises(InputError) as caught:
        check("section.key", value, annotation)
    assert str(caught.value) == f"section.key must be {expected}, not {value!r}"


class Model:
    pass


class Users(Configurable):
    _section = "policy"

    size: Count = 2**70
    alpha: Share = np.float64(0.5)
    odd: Odd = 3
    weights: np.ndarray = np.zeros(2)
    model: Model | None = Model()
    sizes: list[int] | tuple[int, ...] | set[int] = (1, 2.5)


def test_a_users_class_may_declare_any_type():
    check_attributes(Users(), "policy")
    with pytest.raises(InputError, match=r"policy\.odd must be an odd number, not 4"):
        check_attributes(Users(odd=4), "policy")


def test_a_name_that_cannot_be_resolved_leaves_the_inherited_checks():
    cls = type("Lazy", (Users,), {"__annotations__": {"net": "torch.nn.Module"}})
    check_attributes(cls(net=object()), "policy")
    with pytest.raises(InputError, match=r"policy\.size must be"):
        check_attributes(cls(size=0), "policy")


def test_a_misspelt_key_gets_a_suggestion():
    with pytest.raises(InputError, match=r"alpah is not a setting; did you mean policy\.alpha\?"):
        Users(alpah=1)
