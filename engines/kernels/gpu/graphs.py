"""CUDA graphs: a small batch's hundreds of launches take longer than its kernels, so replay them.

A graph reads fixed addresses, so each batch is padded to one of a few sizes and written into one
static buffer. Without a GPU, the same padded buffers run eagerly.
"""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from engines.kernels.batch import ROW_FIELDS, Batch
from engines.kernels.gpu import TritonKernels
from engines.kernels.gpu.staging import Layout, Parts
from engines.kernels.reference import DeviceBatch

MAX_TOKENS = 512
BUCKETS = (1, 2, 4, 8, *range(16, 129, 16), *range(160, MAX_TOKENS + 1, 32))  # padded sizes


class Graphs:
    """A step replays two: the layers, and then the output head with the sampling.

    The first goes by the step's tokens, and by whether it has prompt chunks. The second goes by its
    logits, of which a chunk has one at most.
    """

    def __init__(
        self,
        kernels: TritonKernels,
        layers: Callable[[DeviceBatch], Tensor],
        head: Callable[[Tensor, DeviceBatch], Tensor],
    ) -> None:
        self._kernels = kernels
        device = kernels.device
        self._layout = Layout(self._sizes(MAX_TOKENS, with_prompts=True))
        # What graphs read and write lies outside their pool, so that they can run in any order.
        self._buffer = torch.zeros(self._layout.size, dtype=torch.int32, device=device)
        hidden_size = (MAX_TOKENS, kernels.shape.hidden)
        self._hidden = torch.zeros(hidden_size, dtype=kernels.dtype, device=device)
        self._tokens = torch.zeros(MAX_TOKENS, dtype=torch.int32, device=device)
        on_gpu = device.type == "cuda"
        self._pool = torch.cuda.graph_pool_handle() if on_gpu else None
        self._capture_stream = torch.cuda.Stream() if on_gpu else None

        self._layers: dict[tuple[int, bool], Callable[[], object]] = {}
        self._heads: dict[int, Callable[[], object]] = {}
        with _no_garbage_collection():
            for bucket in reversed(BUCKETS):  # largest first, so that the others reuse its memory
                for with_prompts in (True, False):
                    run_layers = partial(layers, self._view(bucket, with_prompts))
                    replay = self._capture(run_layers, self._hidden[:bucket])
                    self._layers[bucket, with_prompts] = replay
                run_head = partial(head, self._hidden, self._view(bucket, with_prompts=False))
                self._heads[bucket] = self._capture(run_head, self._tokens[:bucket])

    def hidden(self, batch: Batch) -> Tensor:
        """Returns the batch's hidden states, then any padding's. The next call overwrites them."""
        parts = self._kernels.parts(batch, batch.rows)
        self._buffer.copy_(self._layout.stage(parts, self._kernels.device), non_blocking=True)
        with_prompts = len(parts.wide_tiles) > 0
        self._layers[_bucket(len(batch.token_ids)), with_prompts]()
        return self._hidden

    def sample(self, batch: Batch) -> Tensor:
        """Returns a token for each of the batch's logits. The next call overwrites them."""
        self.hidden(batch)
        logits = len(batch.logit_tokens)
        if logits:
            self._heads[_bucket(logits)]()
        return self._tokens[:logits]

    def _view(self, bucket: int, with_prompts: bool) -> DeviceBatch:
        return self._layout.view(self._buffer, self._sizes(bucket, with_prompts), squares=[])

    def _sizes(self, bucket: int, with_prompts: bool) -> Parts[int]:
        wide_tiles = self._kernels.most_wide_tiles(bucket) if with_prompts else 0
        return Parts(
            token_ids=bucket,
            handles=bucket,
            positions=bucket,
            logit_tokens=bucket,
            logit_handles=bucket,
            logit_positions=bucket,
            narrow_tiles=bucket * ROW_FIELDS,
            wide_tiles=wide_tiles * ROW_FIELDS,
        )

    def _capture(self, compute: Callable[[], Tensor], out: Tensor) -> Callable[[], object]:
        """Returns a function that computes `out` from whatever the buffer then holds.

        For now it holds only padding, so a trial run changes nothing that a request can see.
        """

        def run() -> None:
            out.copy_(compute())

        stream = self._capture_stream
        if stream is None:
            return run
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        # Not `torch.cuda.graph`, which empties the allocator at every capture.
        with torch.cuda.stream(stream):
            run()  # compiles the kernels and sets up cuBLAS, which cannot happen during capture
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            run()
            graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        return graph.replay


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Freeing an earlier model's graph would break the capture that is under way."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _bucket(count: int) -> int:
    return BUCKETS[bisect_left(BUCKETS, count)]
