"""Errors whose message is meant for the user. Commands print them without a traceback."""


class HeadwayError(Exception):
    """Base class: the message names the cause."""


class InputError(HeadwayError, ValueError):
    """A setting, file or request is wrong."""


class PolicyError(HeadwayError):
    """A policy's hook raised or broke a rule."""
