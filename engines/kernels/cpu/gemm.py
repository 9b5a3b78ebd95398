"""The linear layers' product, x @ weight.T.

It serves both whole prompts and the few rows of a decode step, where the time goes on streaming the
weights from memory.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import njit, prange
from numpy.typing import NDArray
from torch import Tensor

from engines.kernels.cpu.elementwise import Float32s
from engines.kernels.cpu.pages import HugePages
from engines.kernels.cpu.sharing import NO_ITEM, Shares, divide, take
from engines.kernels.cpu.simd import HAS_FLOAT16, LANES, PANEL, ROWS, weight_product

CACHED_VALUES = 1 << 17  # of x, that stay in the L2 cache while the weights go by
CHECKED_ROWS = 256  # of a weight at a time, which bounds the memory of the check


@dataclass(frozen=True)
class Packed:
    """A weight cut into panels of PANEL outputs, each laid out in the order it is read.

    `panels` is (panels, inputs, PANEL) of float32, or of float16 viewed as uint16. For bfloat16 it
    is (panels, inputs, LANES) of uint32, with two values in each.
    """

    panels: NDArray[Any]
    outputs: int

    @property
    def value_bytes(self) -> int:
        _, bytes_per_input, _ = self.panels.strides
        return int(bytes_per_input) // PANEL


def pack(weight: Tensor, narrow: bool, memory: HugePages) -> Packed:
    """Packs a weight of (outputs, inputs). With `narrow`, in 16 bits if that changes no value."""
    outputs = len(weight)
    missing_outputs = -outputs % PANEL
    padded = F.pad(weight, (0, 0, 0, missing_outputs))
    panels = padded.unflatten(0, (-1, PANEL)).transpose(1, 2)
    if narrow and _is_exact_in(weight, torch.bfloat16):
        pairs = panels.bfloat16().unflatten(2, (2, LANES)).transpose(2, 3).contiguous()
        stored = pairs.view(torch.uint32).squeeze(3)
    elif narrow and HAS_FLOAT16 and _is_exact_in(weight, torch.float16):
        stored = panels.half().contiguous().view(torch.uint16)
    else:
        stored = panels.float().contiguous()
    return Packed(memory.copy(stored.numpy()), outputs)


def _is_exact_in(weight: Tensor, dtype: torch.dtype) -> bool:
    if weight.dtype == dtype:
        return True
    parts = weight.split(CHECKED_ROWS)
    return all(torch.equal(part.to(dtype).to(weight.dtype), part) for part in parts)


@njit(parallel=True, nogil=True, cache=True)
def gemm(x: Float32s, panels: NDArray[Any], out: Float32s, threads: int) -> None:
    """Sets `out` to x @ weight.T, for the weight that `panels` holds.

    Each output is summed in one fixed order, so a row's result does not depend on its batch.
    """
    rows, depth = x.shape
    tallest = max(1, CACHED_VALUES // depth // ROWS) * ROWS
    bands = (rows + tallest - 1) // tallest  # of x's rows, with a pass over the weights for each
    for band in range(bands):
        top = band * rows // bands
        bottom = (band + 1) * rows // bands
        shares = divide(len(panels), threads)
        for thread in prange(threads):
            _multiply_share(x[top:bottom], panels, out[top:bottom], shares, np.int64(thread))


@njit(cache=True)
def _multiply_share(
    x: Float32s, panels: NDArray[Any], out: Float32s, shares: Shares, thread: int
) -> None:
    """Multiplies all of x by each panel that this thread can take."""
    rows, depth = x.shape
    _, outputs = out.shape
    _, _, width = panels.shape
    panel_bytes = depth * width * panels.itemsize
    tiles = (rows + ROWS - 1) // ROWS
    # Each tile fetches its part of the next panel, so that memory stays busy during the arithmetic.
    bytes_per_step = (panel_bytes // depth + tiles - 1) // tiles
    while True:
        panel = take(shares, thread)
        if panel == NO_ITEM:
            return
        next_panel = np.int64(panels.ctypes.data) + (panel + 1) * panel_bytes
        for tile in range(tiles):
            start = tile * rows // tiles
            stop = (tile + 1) * rows // tiles
            a = (x, start * depth, depth)
            b = (panels, panel * depth * width, width)
            c = (out, start * outputs + panel * PANEL, outputs)
            size = (stop - start, depth, outputs - panel * PANEL)
            add = False
            ahead = (next_panel + tile * panel_bytes // tiles, bytes_per_step)
            weight_product(a, b, c, size, add, ahead)
