"""Errors whose message is meant for the user. Commands print them without a traceback."""

import traceback
from typing import Any


class HeadwayError(Exception):
    """Base class: the message names the cause."""


class InputError(HeadwayError, ValueError):
    """A setting, file or request is wrong."""


class PolicyError(HeadwayError):
    """A policy's or a router's hook raised or broke a rule."""

    @classmethod
    def raised(cls, who: str, hook: str, error: Exception) -> "PolicyError":
        """For a hook that raised. It names the line in the hook itself, however deep the cause."""
        caller, *inside = traceback.extract_tb(error.__traceback__)
        frame = inside[0] if inside else caller  # a wrong signature fails before the hook starts
        place = f"{frame.filename}, line {frame.lineno}"
        return cls(f"{who}: {hook}() raised {type(error).__name__}: {error} ({place})")


class Stranded(PolicyError):
    """A policy left requests that nothing would ever start. The replica's books are still sound."""

    record: Any = None  # of the run, if a backend has failed those requests and played on
