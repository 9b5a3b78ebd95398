"""A batch travels to the GPU in one copy, as the parts of one buffer of int32."""

import math
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from engines.kernels.batch import Ints
from engines.kernels.reference import Inputs

T = TypeVar("T")

ALIGNMENT = 4  # parts start on 16 bytes, or Triton would compile each kernel again
NO_SLOT = -1  # the slot of a padding token, whose KV is not stored


class Parts(NamedTuple, Generic[T]):
    """Something for each part of the buffer, in order: its values, its size or its place."""

    token_ids: T
    positions: T
    slots: T
    narrow_tiles: T
    wide_tiles: T
    tables: T  # last, so that only as much of it as is used need be copied


def lay_out(sizes: Parts[int]) -> Parts[slice]:
    """Returns places in a buffer for parts of at most these sizes."""
    places = []
    start = 0
    for size in sizes:
        stop = start + math.ceil(size / ALIGNMENT) * ALIGNMENT
        places.append(slice(start, stop))
        start = stop
    return Parts(*places)


def stage(parts: Parts[Ints], layout: Parts[slice], device: torch.device) -> Tensor:
    """Returns a buffer on the host, which can be copied to `device` without waiting.

    The room that a part leaves is padding: token 0, stored nowhere, in empty tiles.
    """
    size = layout.tables.start + len(parts.tables)
    staged = torch.empty(size, dtype=torch.int32, pin_memory=device.type == "cuda")
    values = staged.numpy()
    values[: layout.tables.start] = 0
    values[layout.slots] = NO_SLOT
    for part, place in zip(parts, layout, strict=True):
        values[place.start : place.start + len(part)] = part
    return staged


def view(buffer: Tensor, layout: Parts[slice], tokens: int) -> Inputs:
    """Returns the inputs of a pass over this many tokens. They share the buffer's memory."""
    return Inputs(
        token_ids=buffer[layout.token_ids][:tokens],
        positions=buffer[layout.positions][:tokens],
        slots=buffer[layout.slots][:tokens],
        tables=buffer[layout.tables],
        rows=(buffer[layout.narrow_tiles], buffer[layout.wide_tiles]),
    )
