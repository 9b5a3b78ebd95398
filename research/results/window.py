"""A stretch of a run's time."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Window:
    """Seconds from the first arrival, with both ends included."""

    start_s: float = 0.0
    end_s: float = math.inf

    def holds(self, times_s: NDArray[Any]) -> NDArray[np.bool_]:
        """Which of the times are in the window. NaN is not."""
        return (times_s >= self.start_s) & (times_s <= self.end_s)

    def clip(self, times_s: NDArray[Any]) -> NDArray[np.float64]:
        return np.asarray(np.clip(times_s, self.start_s, self.end_s))

    def length_s(self, until_s: float) -> float:
        """How much of the window has passed by that time."""
        return max(min(self.end_s, until_s) - self.start_s, 0.0)


WHOLE_RUN = Window()


def time_since(
    moments_s: NDArray[Any], edges_s: NDArray[Any], weights: NDArray[Any]
) -> NDArray[np.float64]:
    """For each edge, the weighted sum of the times since the moments before it."""
    next_edge = np.searchsorted(edges_s, moments_s)

    def sum_before_edges(values: NDArray[Any]) -> NDArray[Any]:
        return np.bincount(next_edge, values, len(edges_s) + 1).cumsum()[:-1]

    return np.asarray(sum_before_edges(weights) * edges_s - sum_before_edges(weights * moments_s))
