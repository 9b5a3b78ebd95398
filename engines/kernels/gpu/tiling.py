"""The sizes of the tiles that attention works in."""

from dataclasses import dataclass

import torch
from triton import next_power_of_2

MIN_DOT_SIZE = 16  # of each dimension of a `tl.dot`
ROOMY_SHARED_BYTES = 160 * 1024  # for one program, as on an A100 or an H100


@dataclass(frozen=True)
class Tiling:
    """How one launch of attention cuts up its work."""

    rows: int  # of queries in a tile: its tokens, times the heads that share a KV head
    keys: int  # that a program takes at a time
    warps: int
    stages: int


def choose_tilings(
    group: int, padded_dim: int, dtype: torch.dtype, shared_bytes: int
) -> tuple[Tiling, Tiling]:
    """Returns the narrow tiling and the wide one, where `group` query heads share a KV head."""
    least_rows = max(MIN_DOT_SIZE, next_power_of_2(group))
    if dtype == torch.float32:
        # Exact products do not use the tensor cores, and need many more registers.
        small = Tiling(rows=least_rows, keys=16, warps=8, stages=2)
        return small, small
    # Tiles shrink as heads grow, to stay within the 99 KB of shared memory of the smallest recent
    # GPUs.
    if padded_dim * dtype.itemsize <= 256:
        keys = 64
        wide_rows = 128
    else:
        keys = 32
        wide_rows = 64
    narrow = Tiling(rows=least_rows, keys=keys, warps=4, stages=3)
    # Looking blocks up takes half of the stages, so with three, a wide tile waits for each load of
    # keys. A narrow one hides that behind the others on its processor.
    wide_stages = 5 if shared_bytes >= ROOMY_SHARED_BYTES else 3
    wide = Tiling(rows=max(least_rows, wide_rows), keys=keys, warps=8, stages=wide_stages)
    return narrow, wide
