"""Fits a profile to the real engine, on steps of random shapes."""

import math
import random
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial

import numpy as np

from engines.clients.local import play
from engines.executor.deployment import Deployment
from engines.executor.probe import timed
from engines.kernels.batch import Decodes, Row
from experiments.backends.summary import Advance
from research.costs import Shape
from research.models.shape import ModelShape
from research.policies import FCFS
from research.workloads.client import Workload
from research.workloads.job import Job
from simulator.cost.profile import ZERO, Device, Overheads, Profile, constant
from simulator.cost.step import CostModel
from simulator.fitting.curves import Curves, fit, knots

MIN_STEPS = 150
GEMM_KNOTS = (1, 4, 8, 12, 16, 24, 32, 64, 128, 256, 512, 1024, 4096)  # in tokens
CHUNK_SHARE = 0.25  # of the timed steps, which have a chunk of a prompt
MIXED_SHARE = 0.7  # of those, which have decodes too


@dataclass(frozen=True)
class StepRange:
    """The largest steps that are timed."""

    tokens: int  # in a chunk
    decodes: int
    context: int


CPU_RANGE = StepRange(tokens=1024, decodes=48, context=2048)
GPU_RANGE = StepRange(tokens=8192, decodes=256, context=8192)


def profile_engine(deployment: Deployment, model: str, seconds: float, advance: Advance) -> Profile:
    """Times steps for about so many seconds, and fits curves to them. `advance` counts seconds."""
    shape = deployment.model.shape
    on_gpu = deployment.model.kernels.device.type == "cuda"
    most = _within_memory(GPU_RANGE if on_gpu else CPU_RANGE, deployment)
    steps, durations_s = deployment.call(_time_steps, deployment, most, seconds, advance)

    about = deployment.about
    device = Device(
        name=about["device"],
        model=model,
        model_weights=shape.weights,
        pool_bytes=deployment.limits.blocks * deployment.model.block_bytes,
        **asdict(deployment.peak),
    )
    source = "the engine: {device}, {kernels} kernels, {dtype}, {weight_bits}-bit weights"
    blank = Profile(
        name=f"{model} on {device.name}",
        source=source.format(**about),
        curves={},
        tile_tokens=64 if on_gpu else 4,
        device=device,
    )

    def predict(curves: Curves) -> Iterator[float]:
        costs = CostModel(replace(blank, curves=curves), device.as_gpu(), shape)
        return map(costs.kernels_s, steps)

    # Means are wanted. Weighing each step by its own noisy time would discount the slow outliers,
    # so the second fit weighs it by what the first one predicts.
    unfitted = _unfitted_curves(shape, most)
    first, _ = fit(unfitted, predict, durations_s)
    curves, error = fit(unfitted, predict, durations_s, expected_s=list(predict(first)))
    for name in ("gemm_weight", "decode_value"):
        # A tiny model's kernels can be lost in the noise, but a profile must have these curves.
        curves.setdefault(name, ZERO)
    swap_value_s = deployment.roofline.swap_token_s / shape.kv_values_per_token
    curves["swap_value"] = constant(swap_value_s)
    return replace(
        blank,
        curves=curves,
        overheads=_host_overheads(deployment),
        fitted_range=asdict(most),
        held_out_error={"step": error},
    )


def _within_memory(most: StepRange, deployment: Deployment) -> StepRange:
    """Cuts the range so that a chunk and its context fit the model and the pool together."""
    context_tokens, _ = deployment.model.shape.context_limit
    half = min(context_tokens, deployment.limits.kv_tokens) // 2
    return replace(most, tokens=min(most.tokens, half), context=min(most.context, half))


def _unfitted_curves(shape: ModelShape, most: StepRange) -> Curves:
    kv_heads = shape.attention[0].kernel_heads.kv
    sizes = [size for size in GEMM_KNOTS if size < most.tokens]
    return {
        "gemm_weight": knots([*sizes, most.tokens], scales=True),
        f"gemm_{shape.vocab}x{shape.hidden}": knots([1, 8, most.decodes], scales=True),
        "decode_value": knots([kv_heads, 16 * kv_heads]),
        "decode_longest": knots(),
        "chunk_work": knots(),
        "chunk_longest": knots(),
    }


def _time_steps(
    deployment: Deployment, most: StepRange, seconds: float, advance: Advance
) -> tuple[list[Shape], list[float]]:
    """Returns the shape and the time of each step.

    Contexts are made up and not computed, since the time does not depend on what the cache holds.
    """
    model = deployment.model
    for layer in model.cache.layers:
        layer.normal_(0, 0.1)

    def run(rows: list[Row], decodes: Decodes) -> None:
        model.sample(rows, decodes).tolist()

    steps = _RandomSteps(deployment, most)
    shapes: list[Shape] = []
    durations_s = []
    began = time.perf_counter()
    reported_s = 0
    while (spent_s := time.perf_counter() - began) < seconds or len(shapes) < MIN_STEPS:
        advance(int(spent_s) - reported_s)
        reported_s = int(spent_s)
        shape, rows, decodes = steps.draw()
        if model.kernels.name == "triton":
            run(rows, decodes)  # a shape's first use may compile a kernel
        shapes.append(shape)
        durations_s.append(timed(partial(run, rows, decodes), model.kernels.device, repeats=1))
    return shapes, durations_s


class _RandomSteps:
    """Draws steps within a range, the same ones every time."""

    def __init__(self, deployment: Deployment, most: StepRange) -> None:
        self._limits = deployment.limits
        self._requests = deployment.model.requests
        self._vocab = deployment.model.shape.vocab
        self._most = most
        self._random = random.Random(0)

    def draw(self) -> tuple[Shape, list[Row], Decodes]:
        most = self._most
        longest = self._log_uniform(16, most.context)
        has_chunk = self._random.random() < CHUNK_SHARE
        decodes = self._log_uniform(1, most.decodes)
        if has_chunk and self._random.random() >= MIXED_SHARE:
            decodes = 0
        contexts = [self._random.randint(longest // 4, longest) for _ in range(decodes)]
        chunks = []
        if has_chunk:
            tokens = self._log_uniform(4, most.tokens)
            context = self._random.choice([0, self._log_uniform(16, most.context)])
            chunks.append((tokens, context))

        shape = Shape(
            chunks=chunks,
            decodes=decodes,
            decode_context=sum(contexts),
            longest_context=max(contexts, default=0),
            logits=decodes + len(chunks),
        )
        return shape, *self._set_up(contexts, chunks)

    def _log_uniform(self, low: int, high: int) -> int:
        return round(low * math.pow(max(high, low) / low, self._random.random()))

    def _set_up(
        self, contexts: list[int], chunks: list[tuple[int, int]]
    ) -> tuple[list[Row], Decodes]:
        lengths = [context + 1 for context in contexts] + list(map(sum, chunks))
        handles = self._requests.hold(list(map(self._table, lengths)))
        decoding = handles[: len(contexts)]
        rows = []
        for (tokens, context), handle in zip(chunks, handles[len(contexts) :], strict=True):
            token_ids = [self._random.randrange(self._vocab) for _ in range(tokens)]
            rows.append(Row(token_ids, context, handle, logits=range(tokens - 1, tokens)))
        return rows, Decodes(np.array(decoding, np.int32), np.array(contexts, np.int32))

    def _table(self, tokens: int) -> list[int]:
        pool = self._limits.blocks
        first = self._random.randrange(pool)
        return [(first + index) % pool for index in range(self._limits.blocks_for(tokens))]


def _host_overheads(deployment: Deployment) -> Overheads:
    """Serves two batch sizes for real, and draws a line through their host times."""
    batch = max(2, min(32, deployment.limits.kv_tokens // 64))
    alone_s = _host_step_s(deployment, 1)
    batched_s = _host_step_s(deployment, batch)
    row_s = max(0.0, (batched_s - alone_s) / (batch - 1))
    return Overheads(step_s=max(0.0, alone_s - row_s), row_s=row_s)


def _host_step_s(deployment: Deployment, batch: int) -> float:
    """Returns what a decode step of this size costs beyond the model and the sampler."""
    jobs = [Job(str(index), prompt_tokens=1, output_tokens=32) for index in range(batch)]
    before_s = deployment.runner.model_s
    record, _ = play(deployment, Workload(jobs), FCFS())
    if not record.steps:
        return 0.0
    model_s = deployment.runner.model_s - before_s
    return (record.end_ns[-1] / 1e9 - model_s) / record.steps
