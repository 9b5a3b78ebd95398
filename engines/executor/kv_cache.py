"""The tensors behind the core's block numbers, on the device and on the host."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from engines.executor.memory import host_pool, upload
from engines.kernels.reference import Kernels
from research.core import Blocks, Copy

BLOCKS_PER_COPY = 64  # bounds the staging memory
BLOCK_DIM = 2  # the dimension of `KVCache.on_device` that block numbers index


class PoolSizes(NamedTuple):
    """In blocks. Each is named after its `kv.*` key."""

    blocks: int
    swap_blocks: int = 0
    host_cache_blocks: int = 0


class KVCache:
    """One model's keys and values.

    `on_device` is (layers, 2, blocks, KV heads, block size, head size), and `layers` has a view of
    it for each layer. `on_host` has the blocks as its first dimension: those of the swap space,
    and then those of the prefix cache's host tier.
    """

    def __init__(self, kernels: Kernels, sizes: PoolSizes) -> None:
        self.blocks = sizes.blocks
        self.swap_blocks = sizes.swap_blocks
        self.host_blocks = sizes.swap_blocks + sizes.host_cache_blocks
        self._device = kernels.device
        shape = kernels.shape
        block = (shape.kv_heads, kernels.block_size, shape.head_dim)

        # Left unwritten: no kernel reads a slot before it is stored, and untouched pages cost no
        # memory.
        self.on_device = torch.empty(
            (shape.layers, 2, self.blocks, *block), dtype=kernels.dtype, device=kernels.device
        )
        self.layers = list(self.on_device)

        # Block first, so that neighbouring blocks cross the bus as one copy. Pinned, so that the
        # host need not wait.
        keys = f"kv.swap_blocks={sizes.swap_blocks}"
        if sizes.host_cache_blocks:
            keys += f" with kv.host_cache_blocks={sizes.host_cache_blocks}"
        host_shape = (self.host_blocks, shape.layers, 2, *block)
        self.on_host = host_pool(keys, host_shape, kernels.dtype, pinned=self.on_device.is_cuda)

    def copy(self, copy: Copy) -> None:
        """Copies blocks out to the host, or back in.

        On a GPU this only queues the copy, in order with the kernels that read or overwrite the
        blocks.
        """
        by_block = self.on_device.movedim(BLOCK_DIM, 0)
        device_blocks = self._index(copy.device_blocks)
        offset = self.swap_blocks if copy.of_cache else 0
        for start, stop in _consecutive_runs(copy.host_blocks):
            first_host_block = offset + copy.host_blocks[start]
            host_run = self.on_host[first_host_block : first_host_block + stop - start]
            run_blocks = device_blocks[start:stop]
            if copy.to_host:
                staged = by_block.index_select(0, run_blocks).contiguous()
                host_run.copy_(staged, non_blocking=True)
            else:
                staged = host_run.to(self._device, non_blocking=True)
                by_block.index_copy_(0, run_blocks, staged)

    def read(self, blocks: Blocks) -> Tensor:
        """Returns a copy of these device blocks, laid out as `on_device` is."""
        return self.on_device.index_select(BLOCK_DIM, self._index(blocks))

    def write(self, blocks: Blocks, contents: Tensor) -> None:
        """Overwrites these device blocks with what `read` returned, here or in another cache."""
        self.on_device.index_copy_(BLOCK_DIM, self._index(blocks), contents)

    def new_buffer(self, blocks: int) -> Tensor:
        """Returns an unwritten tensor of the shape that `read` gives for this many blocks."""
        size = list(self.on_device.shape)
        size[BLOCK_DIM] = blocks
        return self.on_device.new_empty(size)

    def _index(self, blocks: Blocks) -> Tensor:
        return upload(torch.tensor(blocks), self._device)


def _consecutive_runs(blocks: Blocks) -> Iterator[tuple[int, int]]:
    """Cuts `blocks` into runs of consecutive numbers, and yields each run's start and stop."""
    start = 0
    for index in range(1, len(blocks)):
        follows = blocks[index] == blocks[index - 1] + 1
        if not follows or index - start == BLOCKS_PER_COPY:
            yield start, index
            start = index
    if blocks:
        yield start, len(blocks)
