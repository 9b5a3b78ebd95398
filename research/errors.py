"""Errors whose message is meant for the user. Commands print them without a traceback."""

import traceback


class HeadwayError(Exception):
    """Base class: the message names the cause."""


class InputError(HeadwayError, ValueError):
    """A setting, file or request is wrong."""


class PolicyError(HeadwayError):
    """A policy's or a router's hook raised or broke a rule."""

    @classmethod
    def raised(cls, who: str, hook: str, error: Exception) -> "PolicyError":
        """Points at the line of the hook, which is the frame below the one that caught the error."""
        frame = traceback.extract_tb(error.__traceback__)[:2][-1]
        return cls(
            f"{who}: {hook}() raised {type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"
        )
