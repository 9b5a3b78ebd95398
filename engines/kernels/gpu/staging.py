"""A batch travels to the GPU in one copy, as the parts of one buffer of int32."""

import math
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from engines.kernels.batch import Ints
from engines.kernels.gpu.cudnn import Square
from engines.kernels.reference import DeviceBatch

T = TypeVar("T")

ALIGNMENT = 4  # parts start on 16 bytes, or Triton would compile each kernel again


class Parts(NamedTuple, Generic[T]):
    """Something for each part of the buffer, in order: its values, its size or its start."""

    token_ids: T
    handles: T
    positions: T
    logit_tokens: T
    logit_handles: T
    logit_positions: T
    narrow_tiles: T
    wide_tiles: T


class Tiles(NamedTuple):
    """A batch's rows, cut up for attention."""

    narrow: Tensor
    wide: Tensor
    squares: list[Square]


class Layout:
    """Places in a buffer for parts of at most these sizes."""

    def __init__(self, sizes: Parts[int]) -> None:
        self._starts = []
        self.size = 0
        for size in sizes:
            self._starts.append(self.size)
            self.size += math.ceil(size / ALIGNMENT) * ALIGNMENT

    def stage(self, parts: Parts[Ints], device: torch.device) -> Tensor:
        """Returns a buffer on the host, which can be copied to `device` without waiting.

        The room that a part leaves is zeros: tokens of the padding's handle, and empty tiles.
        """
        staged = torch.empty(self.size, dtype=torch.int32, pin_memory=device.type == "cuda")
        values = staged.numpy()
        values[:] = 0
        for part, start in zip(parts, self._starts, strict=True):
            values[start : start + len(part)] = part
        return staged

    def view(self, buffer: Tensor, sizes: Parts[int], squares: list[Square]) -> DeviceBatch:
        """Returns a batch with parts of these sizes. It shares the buffer's memory."""
        views = Parts(
            *(buffer[start : start + size] for start, size in zip(self._starts, sizes, strict=True))
        )
        return DeviceBatch(
            token_ids=views.token_ids,
            handles=views.handles,
            positions=views.positions,
            logit_tokens=views.logit_tokens,
            logit_handles=views.logit_handles,
            logit_positions=views.logit_positions,
            rows=Tiles(views.narrow_tiles, views.wide_tiles, squares),
        )
