"""Doing a step for real: asyncio actors, models, paged KV tensors and kernels.

The names in `__all__` are the public API.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engines.engine import Engine
    from engines.runtime.output import Token

__all__ = ["Engine", "Token"]


def __getattr__(name: str) -> Any:
    # Imported on first use: a simulation reads this package's settings, and should not wait for
    # asyncio.
    if name in __all__:
        from engines import engine

        return getattr(engine, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
