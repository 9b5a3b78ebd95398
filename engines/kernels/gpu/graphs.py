"""CUDA graphs: a small batch's hundreds of launches take longer than its kernels, so replay them.

A graph reads fixed addresses, so each batch is padded to one of a few sizes and written into one
static buffer. Without a GPU, the same padded buffers run eagerly.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from engines.kernels.batch import Batch, Ints
from engines.kernels.gpu import TritonKernels
from engines.kernels.gpu.staging import Parts, lay_out, stage, view
from engines.kernels.reference import ROW_FIELDS, Inputs

MAX_TOKENS = 512
BUCKETS = (1, 2, 4, 8, *range(16, 129, 16), *range(160, MAX_TOKENS + 1, 32))  # padded sizes
MAX_TABLE_ENTRIES = 1 << 20


class Graphs:
    """Two graphs of `forward` for each bucket: one with prompt chunks, and one without."""

    def __init__(self, kernels: TritonKernels, forward: Callable[[Inputs], Tensor]) -> None:
        self._kernels = kernels
        self._forward = forward
        largest = self._layout(MAX_TOKENS, with_prompts=True)
        self._buffer = torch.zeros(largest.tables.stop, dtype=torch.int32, device=kernels.device)
        on_gpu = kernels.device.type == "cuda"
        self._pool = torch.cuda.graph_pool_handle() if on_gpu else None
        self._capture_stream = torch.cuda.Stream() if on_gpu else None

        self._replays: dict[tuple[int, bool], Callable[[], Tensor]] = {}
        for bucket in reversed(BUCKETS):  # largest first, so that the others reuse its memory
            for with_prompts in (True, False):
                self._replays[bucket, with_prompts] = self._capture(bucket, with_prompts)

    def run(self, batch: Batch) -> Tensor:
        """Returns the batch's hidden states, then any padding's. The next call overwrites them."""
        tokens = len(batch.token_ids)
        if tokens > MAX_TOKENS or len(batch.tables) > MAX_TABLE_ENTRIES:
            return self._forward(self._kernels.load(batch))
        bucket = BUCKETS[bisect_left(BUCKETS, tokens)]
        parts = self._kernels.parts(batch)
        with_prompts = len(parts.wide_tiles) > 0
        self._upload(parts, self._layout(bucket, with_prompts))
        return self._replays[bucket, with_prompts]()

    def _layout(self, bucket: int, with_prompts: bool) -> Parts[slice]:
        wide_tiles = self._kernels.most_wide_tiles(bucket) if with_prompts else 0
        sizes = Parts(
            token_ids=bucket,
            positions=bucket,
            slots=bucket,
            narrow_tiles=bucket * ROW_FIELDS,
            wide_tiles=wide_tiles * ROW_FIELDS,
            tables=MAX_TABLE_ENTRIES,
        )
        return lay_out(sizes)

    def _upload(self, parts: Parts[Ints], layout: Parts[slice]) -> None:
        staged = stage(parts, layout, self._kernels.device)
        self._buffer[: len(staged)].copy_(staged, non_blocking=True)

    def _capture(self, bucket: int, with_prompts: bool) -> Callable[[], Tensor]:
        """Returns a function that runs the forward pass on whatever the buffer then holds."""
        layout = self._layout(bucket, with_prompts)
        forward = partial(self._forward, view(self._buffer, layout, bucket))
        all_padding = Parts(*(np.empty(0, np.int32) for _ in layout))
        self._upload(all_padding, layout)
        stream = self._capture_stream
        if stream is None:
            return forward

        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        # Not `torch.cuda.graph`, which collects garbage and empties the allocator at every capture.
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
