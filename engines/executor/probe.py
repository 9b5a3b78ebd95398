"""Quick measurements of a loaded model and its device."""

import time
from collections.abc import Callable
from functools import partial

import torch

from engines.executor.batch import Row
from engines.executor.paged_model import PagedModel
from research.core.step import Copy
from research.costs import Roofline
from research.results.metrics import Peak


def timed(work: Callable[[], object], device: torch.device, repeats: int = 3) -> float:
    """The fastest of a few runs, in seconds."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def probe_costs(model: PagedModel) -> Roofline:
    """Takes three kinds of step and a swap. It overwrites block 0, so run it before any request."""
    kernels, shape = model.kernels, model.shape
    device, longest = kernels.device, shape.context_limit[0]

    def step_s(tokens: int, context: int) -> float:
        table = [0] * -(-(context + tokens) // kernels.block_size)
        return timed(partial(model.logits, [Row([0] * tokens, context, table, range(1))]), device)

    tokens = min(1024 if device.type == "cuda" else 64, longest)
    floor_s, swap_s = step_s(1, 0), 0.0
    if blocks := list(range(min(len(model.cache.host), model.cache.device.shape[2], 16))):
        swap_s = timed(partial(model.cache.copy, Copy(True, blocks, blocks)), device) / len(blocks)
    # A decode reads its context at about the speed at which it reads the weights.
    context_share = (
        shape.kv_values_per_token * kernels.dtype.itemsize / (shape.weights * model.weight_bytes)
    )
    return Roofline(
        floor_s, step_s(tokens, 0) / tokens, floor_s * context_share, swap_s / kernels.block_size
    )


def probe_peak(model: PagedModel) -> Peak:
    """The best that torch or our kernels reach on a large product, and on reading more than any cache holds."""
    kernels = model.kernels
    device, dtype = kernels.device, kernels.dtype
    side, streamed_rows = (8192, 1 << 18) if device.type == "cuda" else (1024, 1 << 16)
    x = torch.rand(side, side, dtype=dtype, device=device)
    products = partial(torch.mm, x, x), partial(kernels.linear, x, kernels.matrix(x))
    flops_per_s = 2 * side**3 / min(timed(product, device, 5) for product in products)

    weight = x[:1024, :1024].repeat(streamed_rows // 1024, 1)
    reads = weight.sum, partial(kernels.linear, weight[:1], kernels.matrix(weight))
    bytes_per_s = weight.nbytes / min(timed(read, device, 5) for read in reads)
    return Peak(flops_per_s, bytes_per_s, model.weight_bytes, dtype.itemsize)
