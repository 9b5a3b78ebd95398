"""Triton's interpreter, less the work that changes no result."""

from dataclasses import replace
from functools import cache

from triton.runtime import interpreter


def skip_wasted_work():
    # It repeats all integer arithmetic in 64 bits, for an assertion that it then ignores.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # A launch patches the whole language, and so does each call from one function to another.
    patch_once = cache(interpreter._patch_lang)

    def call(function, *args, **kwargs):
        patch_once(function.fn)
        return function.rewrite()(*args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call
