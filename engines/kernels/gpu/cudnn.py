"""Attention for long prompts through cuDNN, on a GPU where that is faster than our kernel.

cuDNN takes contiguous keys and a square causal mask, and builds a plan for each length. So it gets
a request's positions up to a round number, and our kernel gets the rest.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from engines.kernels.batch import COUNT, FIRST, START, Ints

BACKEND = SDPBackend.CUDNN_ATTENTION
SIZES = range(1024, 8193, 1024)
MAX_DIFFERENCE = 0.02  # from our kernel, by norm: a few roundings to 16 bits


class Square(NamedTuple):
    """A request's first `size` positions. Those from `start` on are in the batch, from `first`."""

    first: int
    start: int
    size: int
    table: int

    @property
    def tokens(self) -> slice:
        return slice(self.first, self.first + self.size - self.start)


def take_squares(rows: Ints, time_ratios: Mapping[int, float]) -> tuple[list[Square], Ints]:
    """Returns the squares that cuDNN would do sooner, and what they leave of the rows.

    `time_ratios` has cuDNN's time for a whole square of each size, over ours.
    """
    squares = []
    rows = rows.copy()
    (long_rows,) = (rows[:, COUNT] > 1).nonzero()
    for index in long_rows:
        first, count, start, table = rows[index].tolist()
        size = max((size for size in time_ratios if size <= start + count), default=0)
        # cuDNN also computes the positions before `start`, which our kernel would skip.
        if size and time_ratios[size] < 1 - (start / size) ** 2:
            squares.append(Square(first, start, size, table))
            rows[index, FIRST] += size - start
            rows[index, COUNT] -= size - start
            rows[index, START] = size
    return squares, rows[rows[:, COUNT] > 0]


def attend(queries: Tensor, context: Tensor) -> Tensor:
    """`queries` are (tokens, heads, head size), for the last positions of `context`."""
    keys, values = context[:, None]
    skipped = keys.shape[2] - len(queries)
    padded = torch.cat([queries.new_zeros(skipped, *queries.shape[1:]), queries])
    by_head = padded[None].transpose(1, 2)
    with sdpa_kernel(BACKEND):
        out = F.scaled_dot_product_attention(by_head, keys, values, is_causal=True, enable_gqa=True)
    return out[0, :, skipped:].transpose(0, 1)


def agrees(theirs: Callable[[], Tensor], ours: Callable[[], Tensor]) -> bool:
    """Whether cuDNN runs for this GPU, dtype and shape, and gives the result that we do."""
    try:
        with warnings.catch_warnings(action="ignore"):  # torch lists why each backend declined
            got = theirs().float()
    except RuntimeError:
        return False
    want = ours().float()
    return bool((got - want).norm() <= MAX_DIFFERENCE * want.norm())
