"""Means over seeds, with intervals."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Bounds(NamedTuple):
    """The least and the most that a quantity can be."""

    least: float
    most: float


NOT_NEGATIVE = Bounds(0.0, math.inf)
SHARE = Bounds(0.0, 1.0)
UNBOUNDED = Bounds(-math.inf, math.inf)


@dataclass(frozen=True)
class Estimate:
    """A mean, and Student's 95% interval around it, cut to what is possible."""

    mean: float
    half_width: float | None = None  # before the cut; None from a single value
    bounds: Bounds = UNBOUNDED

    @classmethod
    def of(cls, values: Iterable[float], bounds: Bounds = UNBOUNDED) -> "Estimate | None":
        """Estimates from independent values. Returns None if there are none."""
        values = list(values)
        if not values:
            return None
        if len(values) == 1:
            return cls(values[0], None, bounds)
        from scipy.special import stdtrit

        standard_error = np.std(values, ddof=1) / math.sqrt(len(values))
        half_width = stdtrit(len(values) - 1, 0.975) * standard_error
        return cls(float(np.mean(values)), float(half_width), bounds)

    @property
    def low(self) -> float:
        return max(self.mean - (self.half_width or 0.0), self.bounds.least)

    @property
    def high(self) -> float:
        return min(self.mean + (self.half_width or 0.0), self.bounds.most)

    @property
    def is_cut(self) -> bool:
        """Whether the mean plus or minus the half-width would claim the impossible."""
        half_width = self.half_width or 0.0
        return self.low > self.mean - half_width or self.high < self.mean + half_width

    @property
    def excludes_zero(self) -> bool:
        """False from a single value, which has no interval."""
        return self.half_width is not None and abs(self.mean) > self.half_width
