"""Doing a step for real: asyncio actors, models, paged KV tensors and kernels. These names are the public API."""

from engines.engine import Engine
from engines.output import Token

__all__ = ["Engine", "Token"]
