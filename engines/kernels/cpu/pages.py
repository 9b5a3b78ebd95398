"""Memory for weights, on huge pages where the system has them.

A step reads every weight once, so on 4 KiB pages it keeps stopping to look up the next page.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from engines.kernels.cpu.simd import CACHE_LINE_BYTES

SLAB_BYTES = 64 << 20
LARGEST_IN_SLAB = SLAB_BYTES // 4


class HugePages:
    """Lays small arrays end to end in slabs, since numpy asks for huge pages only for large ones.

    A slab is freed with the last of its arrays. Its unused end is never touched, and costs nothing.
    """

    def __init__(self) -> None:
        self._free: NDArray[np.uint8] = np.empty(0, np.uint8)

    def copy(self, values: NDArray[Any]) -> NDArray[Any]:
        """Returns a contiguous copy that begins on a cache line."""
        space = self._allocate(values.nbytes + CACHE_LINE_BYTES)
        start = -space.ctypes.data % CACHE_LINE_BYTES
        copy = space[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
        np.copyto(copy, values)
        return copy

    def _allocate(self, size: int) -> NDArray[np.uint8]:
        if size > LARGEST_IN_SLAB:
            return np.empty(size, np.uint8)
        if size > len(self._free):
            self._free = np.empty(SLAB_BYTES, np.uint8)
        space = self._free[:size]
        self._free = self._free[size:]
        return space
