"""The tensors behind the core's block numbers, on the device and on the host."""

from collections.abc import Iterator

import torch

from engines.kernels.reference import Kernels
from research.core.step import Copy

BLOCKS_PER_COPY = 64  # bounds the staging memory


class KVCache:
    def __init__(self, kernels: Kernels, blocks: int, swap_blocks: int) -> None:
        shape = kernels.shape
        block = shape.kv_heads, kernels.block_size, shape.head_dim
        # Left unwritten: no kernel reads a slot before it is stored, and untouched pages cost no memory.
        self.device = torch.empty(
            shape.layers, 2, blocks, *block, dtype=kernels.dtype, device=kernels.device
        )
        self.layers = list(self.device)
        # Block first, so that neighbouring blocks cross the bus as one copy. Pinned, so that the host need not wait.
        self.host = torch.empty(
            swap_blocks,
            shape.layers,
            2,
            *block,
            dtype=kernels.dtype,
            pin_memory=self.device.is_cuda,
        )

    def copy(self, copy: Copy) -> None:
        """On a GPU this only queues the copy, in order with the kernels that read or overwrite the blocks."""
        by_block = self.device.movedim(2, 0)
        indices = upload(torch.tensor(copy.device_blocks), self.device.device)
        for first, last in _runs(copy.host_blocks):
            on_host, on_device = (
                self.host[copy.host_blocks[first] :][: last - first],
                indices[first:last],
            )
            if copy.to_host:
                on_host.copy_(by_block.index_select(0, on_device).contiguous(), non_blocking=True)
            else:
                by_block.index_copy_(
                    0, on_device, on_host.to(self.device.device, non_blocking=True)
                )


def upload(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies to the device without making the host wait."""
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values


def _runs(blocks: list[int]) -> Iterator[tuple[int, int]]:
    """Ranges of `blocks` whose numbers are consecutive."""
    first = 0
    for index in range(1, len(blocks) + 1):
        if (
            index == len(blocks)
            or blocks[index] != blocks[index - 1] + 1
            or index - first == BLOCKS_PER_COPY
        ):
            yield first, index
            first = index
