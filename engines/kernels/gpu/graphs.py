"""CUDA graphs: a small batch's hundreds of kernel launches take longer than the kernels, so replay them as one.

A graph reads fixed addresses, so each batch is padded to one of a few sizes and written into one static buffer.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from engines.executor.batch import Batch, Ints
from engines.kernels.gpu import TritonKernels
from engines.kernels.reference import Inputs

BUCKETS = (1, 2, 4, 8, *range(16, 129, 16), *range(160, 513, 32))  # tokens
TABLE_ENTRIES = 1 << 20


class Graphs:
    def __init__(self, kernels: TritonKernels, forward: Callable[[Inputs], Tensor]) -> None:
        self._kernels, self._forward = kernels, forward
        on_gpu = kernels.device.type == "cuda"  # without one, the same padded buffers run eagerly
        size = self._edges(BUCKETS[-1], with_prompts=True)[-1]
        self._buffer = torch.zeros(size, dtype=torch.int32, device=kernels.device)
        self._pool = torch.cuda.graph_pool_handle() if on_gpu else None
        self._capture_stream = torch.cuda.Stream() if on_gpu else None
        # Largest first, so that the smaller ones reuse its memory.
        self._replays = {
            (size, kind): self._capture(size, kind)
            for size in reversed(BUCKETS)
            for kind in (True, False)
        }

    def run(self, batch: Batch) -> Tensor:
        """The result is overwritten by the next call."""
        tokens = len(batch.token_ids)
        if tokens > BUCKETS[-1] or len(batch.tables) > TABLE_ENTRIES:
            return self._forward(self._kernels.load(batch))
        size, parts = BUCKETS[bisect_left(BUCKETS, tokens)], self._kernels.parts(batch)
        with_prompts = len(parts[4]) > 0
        self._upload(parts, self._edges(size, with_prompts))
        return self._replays[size, with_prompts]()

    def _edges(self, size: int, with_prompts: bool) -> list[int]:
        wide = self._kernels.most_wide_tiles(size) if with_prompts else 0
        return self._kernels.layout([size, size, size, 4 * size, 4 * wide, TABLE_ENTRIES])

    def _upload(self, parts: list[Ints], edges: list[int]) -> None:
        staged = self._kernels.stage(parts, edges)
        self._buffer[: len(staged)].copy_(staged, non_blocking=True)

    def _capture(self, size: int, with_prompts: bool) -> Callable[[], Tensor]:
        edges = self._edges(size, with_prompts)
        forward = partial(self._forward, self._kernels.view(self._buffer, edges, size))
        if (stream := self._capture_stream) is None:
            return forward
        self._upload([np.empty(0, np.int32)], edges)  # all padding
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        # Not `torch.cuda.graph`, which collects garbage and empties the allocator for every capture.
        with torch.cuda.stream(stream):
            forward()  # compiles the kernels and sets up cuBLAS, which cannot happen during capture
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            hidden = forward()
            graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)

        def replay() -> Tensor:
            graph.replay()
            return hidden

        return replay
