"""What a model keeps for a request, by how it grows."""

import math
from typing import NamedTuple, Self

from research.clock import NEVER
from research.models.shape import ModelShape


class KVLayout(NamedTuple):
    """Bytes on one GPU. Only their ratios matter, so the default serves for any dense model."""

    full_bytes: int = 1  # for each token, in the layers that attend to all
    windowed_bytes: int = 0  # for each token, in those that attend only to the last `window`
    window: int = NEVER
    state_bytes: int = 0  # for each request, in the recurrent layers

    @classmethod
    def of(cls, model: ModelShape) -> Self:
        windowed_bytes = model.windowed_kv_bytes_per_token
        windows = [group.window for group in model.attention if group.window]
        return cls(
            full_bytes=model.kv_bytes_per_token - windowed_bytes,
            windowed_bytes=windowed_bytes,
            window=max(windows, default=NEVER),
            state_bytes=model.state_bytes,
        )

    def in_lowest_terms(self) -> Self:
        """The same ratios in small numbers, which Python is quicker to count with."""
        unit = math.gcd(self.full_bytes, self.windowed_bytes, self.state_bytes)
        return self._replace(
            full_bytes=self.full_bytes // unit,
            windowed_bytes=self.windowed_bytes // unit,
            state_bytes=self.state_bytes // unit,
        )

    @property
    def slot_bytes(self) -> int:
        """One token in every layer, which is the unit of the pool."""
        return self.full_bytes + self.windowed_bytes


DENSE = KVLayout()
