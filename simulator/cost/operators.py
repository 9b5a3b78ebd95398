"""How long one kernel takes: a sum of terms, each an amount of work times a fitted curve.

The sum is linear in the curves' values. So the fit gets its design matrix by running this same
code on curves of unit vectors, and the two cannot disagree. That is why a time here is `Any`: it
is a float in a simulation and an array in a fit, which must never be added to in place.
"""

from collections import defaultdict
from typing import Any

from research.models.layers import Experts, Matrix
from research.models.precision import BF16, Precision
from simulator.cost.profile import MANY_ROWS, ZERO, Profile


class OperatorCosts:
    """Seconds for one call of each kernel but attention, on one GPU."""

    def __init__(self, profile: Profile) -> None:
        self._curves = defaultdict(lambda: ZERO, profile.curves)

    def gemm(self, rows: int, matrix: Matrix, speedup: int = 1) -> Any:
        """A matrix that was itself measured has its own curve. Any other takes the general form.

        `speedup` is the GPU's for the matrix's precision.
        """
        curves = self._curves
        outputs, inputs, precision = matrix
        if precision != BF16:
            weight_s = max(self._reading_s(precision), rows * self._multiplying_s() / speedup)
        elif measured := curves.get(f"gemm_{outputs}x{inputs}"):
            return measured(rows)
        else:
            weight_s = curves["gemm_weight"](rows)
        edges = curves["gemm_output"](rows) * outputs + curves["gemm_input"](rows) * inputs
        return curves["gemm_call"](rows) + edges + weight_s * matrix.weights

    def routed_experts(self, tokens: int, group: Experts, speedup: int) -> Any:
        """The longer of reading each expert that some token chose, and multiplying."""
        touched = group.routed * (1 - group.untouched_share(tokens))
        reading_s = touched * self._reading_s(group.precision)
        multiplying_s = tokens * group.chosen * self._multiplying_s() / speedup
        calls_s = len(group.expert.matrices) * self._curves["gemm_call"](tokens)
        return calls_s + max(reading_s, multiplying_s) * group.expert.weights

    def elementwise(self, values: int) -> Any:
        return self._curves["elementwise"](values)

    def sampler(self, scores: int) -> Any:
        return self._curves["sampler"](scores)

    def _reading_s(self, precision: Precision) -> Any:
        """For one weight, at the speed that the 16-bit GEMMs reach."""
        return self._curves["gemm_weight"](1) * precision.bytes_per_weight / BF16.bytes_per_weight

    def _multiplying_s(self) -> Any:
        """For one weight and one row, likewise."""
        return self._curves["gemm_weight"](MANY_ROWS) / MANY_ROWS
