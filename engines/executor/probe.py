"""Warms a loaded model up, and takes quick measurements of it and its device.

These overwrite KV blocks and handles, so run them while there is no request.
"""

import math
import time
from collections.abc import Callable
from functools import partial

import torch

from engines.executor.memory import download
from engines.executor.paged_model import PagedModel
from engines.kernels.batch import Row
from research.core import Copy
from research.costs import Roofline
from research.results.work import Peak
from research.workloads.job import Sampling

# Sizes, by the type of device.
PREFILL_TOKENS = {"cuda": 1024, "cpu": 64}  # enough that arithmetic sets the step's time
PRODUCT_SIDE = {"cuda": 8192, "cpu": 1024}  # of the square matrices that are multiplied
STREAMED_TILES = {"cuda": 256, "cpu": 64}  # of the matrix that is read: more than any cache holds
TILE_SIDE = 1024
SWAPPED_BLOCKS = 16
WARM_UP_TOKENS = 40


def timed(work: Callable[[], object], device: torch.device, repeats: int = 3) -> float:
    """Returns the seconds that the fastest of a few runs took, until the device had finished."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def warm_up(model: PagedModel) -> None:
    """Compiles the kernels and captures any graphs, so that no step's time includes that."""
    tokens = min(WARM_UP_TOKENS, model.shape.context_tokens)
    for count in (tokens, 1):
        row = _lone_row(model, count, Sampling(temperature=1.0, top_k=2))
        download(model.sample([row]))()
    if model.cache.host_blocks:
        for to_host in (True, False):
            model.cache.copy(Copy(to_host, device_blocks=[0], host_blocks=[0]))


def probe_costs(model: PagedModel) -> Roofline:
    """Estimates what steps cost, by timing a decode, a prefill and a swap."""
    kernels = model.kernels
    longest_request, _ = model.shape.context_limit
    prefill_tokens = min(PREFILL_TOKENS[kernels.device.type], longest_request)

    floor_s = _step_s(model, tokens=1)
    swap_block_s = _swap_block_s(model)
    prefill_s = _step_s(model, tokens=prefill_tokens)

    # A decode reads its context at about the speed at which it reads the weights.
    kv_bytes_per_token = model.shape.kv_values_per_token * kernels.dtype.itemsize
    all_weights_bytes = model.shape.weights * model.weight_bytes
    return Roofline(
        floor_s=floor_s,
        token_s=prefill_s / prefill_tokens,
        context_token_s=floor_s * (kv_bytes_per_token / all_weights_bytes),
        swap_token_s=swap_block_s / kernels.block_size,
    )


def probe_peak(model: PagedModel) -> Peak:
    """Measures the best that torch or our kernels reach on a large product and on a large read."""
    kernels = model.kernels
    device = kernels.device

    def fastest_s(*ways: Callable[[], object]) -> float:
        return min(timed(way, device, repeats=5) for way in ways)

    side = PRODUCT_SIDE[device.type]
    square = torch.rand(side, side, dtype=kernels.dtype, device=device)
    product_s = fastest_s(
        partial(torch.mm, square, square),
        partial(kernels.linear, square, kernels.matrix(square)),
    )

    tall = square[:TILE_SIDE, :TILE_SIDE].repeat(STREAMED_TILES[device.type], 1)
    read_s = fastest_s(tall.sum, partial(kernels.linear, tall[:1], kernels.matrix(tall)))

    return Peak(
        flops_per_s=2 * side**3 / product_s,
        bytes_per_s=tall.nbytes / read_s,
        weight_bytes=model.weight_bytes,
        kv_bytes=kernels.dtype.itemsize,
    )


def _step_s(model: PagedModel, tokens: int) -> float:
    row = _lone_row(model, tokens, Sampling())
    return timed(partial(model.sample, [row]), model.kernels.device)


def _lone_row(model: PagedModel, tokens: int, sampling: Sampling) -> Row:
    """Sets up a request with no context. All of its KV goes to block 0."""
    table = [0] * math.ceil(tokens / model.kernels.block_size)
    (handle,) = model.requests.hold([table], sampling)
    return Row([0] * tokens, start=0, handle=handle, logits=range(1))


def _swap_block_s(model: PagedModel) -> float:
    """Times the copy of one block to the host. With no blocks there it is 0."""
    count = min(model.cache.blocks, model.cache.host_blocks, SWAPPED_BLOCKS)
    if count == 0:
        return 0.0
    blocks = list(range(count))
    copy = Copy(to_host=True, device_blocks=blocks, host_blocks=blocks)
    return timed(partial(model.cache.copy, copy), model.kernels.device) / count
