"""Fits a profile to the real engine, on steps of random shapes."""

import math
import random
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from engines.clients.local import play
from engines.executor.batch import Row
from engines.executor.deployment import Deployment
from engines.executor.probe import timed
from engines.executor.sampler import sample
from research.costs import Shape
from research.policies import FCFS
from research.workloads.client import Workload
from research.workloads.job import GREEDY, Job
from simulator.cost.profile import Curve, Device, Overheads, Profile
from simulator.cost.step import CostModel
from simulator.fitting.curves import Curves, fit, knots

MIN_STEPS = 150


def profile_engine(
    deployment: Deployment, model: str, seconds: float, advance: Callable[[int], None]
) -> Profile:
    """`advance` is told of each second spent."""
    paged, peak, about = deployment.model, deployment.peak, deployment.about
    on_gpu, shape = paged.kernels.device.type == "cuda", paged.shape
    pool_bytes = deployment.limits.blocks * paged.block_bytes
    device = Device(
        name=about["device"],
        model=model,
        model_weights=shape.weights,
        pool_bytes=pool_bytes,
        **vars(peak),
    )
    longest = min(shape.context_limit[0], deployment.limits.kv_tokens)
    most = {
        "tokens": min(8192 if on_gpu else 1024, longest // 2),
        "decodes": 256 if on_gpu else 48,
        "context": min(8192 if on_gpu else 2048, longest // 2),
    }
    shapes, durations = deployment.call(_time_steps, deployment, most, seconds, advance)

    source = "the engine: {device}, {kernels} kernels, {dtype}, {weight_bits}-bit weights".format(
        **about
    )
    blank = Profile(
        name=f"{model} on {device.name}",
        source=source,
        curves={},
        tile_tokens=64 if on_gpu else 4,
        device=device,
    )
    sizes = [
        size
        for size in (1, 4, 8, 12, 16, 24, 32, 64, 128, 256, 512, 1024, 4096)
        if size < most["tokens"]
    ]
    curves = {
        "gemm_weight": knots([*sizes, most["tokens"]], scales=True),
        f"gemm_{shape.vocab}x{shape.hidden}": knots([1, 8, most["decodes"]], scales=True),
        "decode_value": knots([shape.kv_heads, 16 * shape.kv_heads]),
        "decode_longest": knots(),
        "chunk_work": knots(),
        "chunk_longest": knots(),
    }

    def predict(units: Curves) -> Any:
        return map(CostModel(replace(blank, curves=units), device.as_gpu(), shape).step_s, shapes)

    # Weighing by a first fit, not by each noisy time, keeps slow outliers from being discounted: means are wanted.
    curves_once, _ = fit(curves, predict, durations)
    fitted, error = fit(curves, predict, durations, expected_s=list(predict(curves_once)))
    fitted["swap_value"] = Curve(
        [0], [deployment.roofline.swap_token_s / shape.kv_values_per_token]
    )
    return replace(
        blank,
        curves=fitted,
        overheads=_host_overheads(deployment),
        fitted_range=dict(most),
        held_out_error={"step": error},
    )


def _time_steps(
    deployment: Deployment, most: dict[str, int], seconds: float, advance: Callable[[int], None]
) -> tuple[list[Shape], list[float]]:
    """Contexts are made up, not computed: the time does not depend on what the cache holds."""
    model, size, blocks = deployment.model, deployment.limits.block_size, deployment.limits.blocks
    for layer in model.cache.layers:
        layer.normal_(0, 0.1)
    rng, shapes, durations = random.Random(0), list[Shape](), list[float]()

    def up_to(high: int, low: int = 1) -> int:
        return round(low * math.pow(max(high, low) / low, rng.random()))

    def row(tokens: int, context: int) -> Row:
        first = rng.randrange(blocks)
        table = [(first + index) % blocks for index in range(-(-(context + tokens) // size))]
        return Row(
            [rng.randrange(model.shape.vocab) for _ in range(tokens)],
            context,
            table,
            range(tokens - 1, tokens),
        )

    def step(rows: list[Row]) -> None:
        sample(model.logits(rows), [(GREEDY, 0)] * len(rows))

    began, told = time.perf_counter(), 0
    while (spent := time.perf_counter() - began) < seconds or len(shapes) < MIN_STEPS:
        advance(int(spent) - told)
        told, typical, mixed = int(spent), up_to(most["context"], 16), rng.random() < 0.25
        contexts = [
            rng.randint(typical // 4, typical)
            for _ in range(up_to(most["decodes"]) * (not mixed or rng.random() < 0.7))
        ]
        chunks = [
            (max(2, up_to(most["tokens"], 4)), rng.choice([0, up_to(most["context"], 16)]))
            for _ in range(mixed)
        ]
        rows = [row(1, context) for context in contexts] + [row(*chunk) for chunk in chunks]
        if model.kernels.name == "triton":
            step(rows)  # a shape's first use may compile a kernel
        durations.append(timed(partial(step, rows), model.kernels.device, repeats=1))
        shapes.append(
            Shape(chunks, len(contexts), sum(contexts), max(contexts, default=0), len(rows))
        )
    return shapes, durations


def _host_overheads(deployment: Deployment) -> Overheads:
    """Serves two batch sizes for real, and takes what a step costs beyond the model and the sampler."""
    runner, extra_s, batches = (
        deployment.runner,
        [],
        (1, max(2, min(32, deployment.limits.kv_tokens // 64))),
    )
    for batch in batches:
        before_s = runner.model_s
        record, _ = play(
            deployment, Workload([Job(str(index), 1, 32) for index in range(batch)]), FCFS()
        )
        extra_s.append(
            (record.end_ns[-1] / 1e9 - (runner.model_s - before_s)) / record.steps
            if record.steps
            else 0.0
        )
    row_s = max(0.0, float(np.diff(extra_s)[0] / np.diff(batches)[0]))
    return Overheads(step_s=max(0.0, extra_s[0] - row_s), row_s=row_s)
