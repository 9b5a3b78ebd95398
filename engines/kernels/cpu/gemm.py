"""x @ weight.T for the few rows of a decode step, where time goes on streaming the weights, and for whole prompts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import njit, prange
from numpy.typing import NDArray
from torch import Tensor

from engines.kernels.cpu.simd import HAS_FLOAT16, LANES, PANEL, ROWS, weight_product

CACHED_VALUES = 1 << 17  # of x, that stay in the L2 cache while the weights go by


@dataclass(frozen=True)
class Packed:
    """A weight cut into panels of PANEL outputs, each laid out in the order it is read."""

    panels: NDArray[
        Any
    ]  # (panels, inputs, PANEL) of float32 or float16, or (panels, inputs, LANES) of bfloat16 pairs
    outputs: int

    @property
    def value_bytes(self) -> int:
        return int(self.panels.strides[1]) // PANEL


def pack(weight: Tensor, narrow: bool) -> Packed:
    panels = (
        F.pad(weight, (0, 0, 0, -len(weight) % PANEL)).unflatten(0, (-1, PANEL)).transpose(1, 2)
    )
    if narrow and _is_exact_in(weight, torch.bfloat16):
        pairs = panels.bfloat16().unflatten(2, (2, LANES)).transpose(2, 3).contiguous()
        return Packed(pairs.view(torch.uint32).squeeze(3).numpy(), len(weight))
    if narrow and HAS_FLOAT16 and _is_exact_in(weight, torch.float16):
        return Packed(panels.half().contiguous().view(torch.uint16).numpy(), len(weight))
    return Packed(panels.float().contiguous().numpy(), len(weight))


def _is_exact_in(weight: Tensor, dtype: torch.dtype) -> bool:
    return weight.dtype == dtype or all(
        torch.equal(part.to(dtype).to(weight.dtype), part) for part in weight.split(256)
    )


@njit(parallel=True, nogil=True, cache=True)
def gemm(x: NDArray[np.float32], panels: NDArray[Any], out: NDArray[np.float32]) -> None:
    """Each output is summed in one fixed order, so a row's result does not depend on what it is batched with."""
    (rows, depth), outputs, width = x.shape, out.shape[1], panels.shape[2]
    panel_bytes = depth * width * panels.itemsize
    band = max(1, CACHED_VALUES // depth // ROWS) * ROWS
    for top in range(0, rows, band):
        height = min(band, rows - top)
        tiles = (height + ROWS - 1) // ROWS
        for index in prange(len(panels)):
            panel = np.int64(index)
            following = np.int64(panels.ctypes.data) + (panel + 1) * panel_bytes
            for tile in range(tiles):
                first, last = top + tile * height // tiles, top + (tile + 1) * height // tiles
                # Each tile fetches its share of the next panel, so memory stays busy during the arithmetic.
                ahead = (
                    following + tile * panel_bytes // tiles,
                    (panel_bytes // depth + tiles - 1) // tiles,
                )
                a, b = (x, first * depth, depth), (panels, panel * depth * width, width)
                c = out, first * outputs + panel * PANEL, outputs
                weight_product(
                    a, b, c, (last - first, depth, outputs - panel * PANEL), False, ahead
                )
