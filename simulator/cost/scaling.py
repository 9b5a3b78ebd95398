"""Profiles for GPUs that were never measured, scaled from the nearest one that was."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from research.models.precision import PRECISIONS
from simulator.cost.hardware import GPU
from simulator.cost.profile import Curve, Profile

# The profiles to scale from. The RTX cards' have no experts or all-reduces.
SOURCES = ("a100", "b200", "h100", "h200", "l40s")

Bound = Literal["launch", "memory", "compute"]

# What bounds a curve when its kernel has little work, and when it has much.
# A curve falls under the last word of its name, so `fp8_decode_value` is a "value".
BOUNDS: dict[str, tuple[Bound, Bound]] = {
    **dict.fromkeys(("weight", "output", "input", "edge", "imbalance"), ("memory", "compute")),
    **dict.fromkeys(("value", "key", "store", "sort"), ("memory", "memory")),
    **dict.fromkeys(("work", "softmax", "tile", "longest"), ("compute", "compute")),
    **dict.fromkeys(("elementwise", "sampler", "rows", "update", "scan"), ("launch", "memory")),
    "call": ("launch", "launch"),
}
ALL_REDUCE = "all_reduce_"


def nearest(gpu: GPU, measured: Sequence[GPU]) -> GPU:
    """Returns the GPU whose bandwidth and FLOP/s are off by the smallest factors."""

    def distance(other: GPU) -> float:
        memory = math.log(other.memory_gb_per_s / gpu.memory_gb_per_s)
        compute = math.log(other.tflops / gpu.tflops)
        return math.hypot(memory, compute)

    return min(measured, key=distance)


def nearest_by_links(gpu: GPU, measured: Sequence[GPU]) -> GPU:
    """Returns the `nearest` of the GPUs whose links are most like this one's."""

    def distance(other: GPU) -> float:
        return abs(math.log(other.link_gb_per_s / gpu.link_gb_per_s))

    least = min(map(distance, measured))
    return nearest(gpu, [other for other in measured if distance(other) == least])


def scaled_profile(gpu: GPU, measured: Sequence[GPU]) -> Profile:
    """Returns an uncalibrated profile of `gpu`. Its overheads are those of the nearest GPU."""
    source = nearest(gpu, measured)
    profile = Profile.load(str(source.profile))
    all_reduces = _all_reduce_curves(gpu, nearest_by_links(gpu, measured))
    return replace(
        profile,
        name=f"{gpu.name}: uncalibrated, scaled from {profile.name}",
        source=f"profile {profile.name}",
        calibrated=False,
        fitted_range={},
        held_out_error={},
        fitted_runs=[],
        curves=_kernel_curves(gpu, source, profile) | all_reduces,
    )


def _kernel_curves(gpu: GPU, source: GPU, profile: Profile) -> dict[str, Curve]:
    """Leaves out any format that just one of the two GPUs multiplies: its kernels would differ."""
    slowdown: dict[Bound, float] = {
        "launch": 1.0,
        "memory": source.memory_gb_per_s / gpu.memory_gb_per_s,
        "compute": source.tflops / gpu.tflops,
    }
    unlike = [name for name in PRECISIONS if gpu.widens(name) != source.widens(name)]
    curves = {}
    for name, curve in profile.curves.items():
        if name.startswith((ALL_REDUCE, *unlike)):
            continue
        _, _, last_word = name.rpartition("_")
        little, much = BOUNDS[last_word]
        curves[name] = _stretched(curve, floor=slowdown[little], slope=slowdown[much])
    return curves


def _all_reduce_curves(gpu: GPU, source: GPU) -> dict[str, Curve]:
    latency = gpu.link_latency_s / source.link_latency_s
    sending = source.link_gb_per_s / gpu.link_gb_per_s
    return {
        name: _stretched(curve, floor=latency, slope=sending)
        for name, curve in Profile.load(str(source.profile)).curves.items()
        if name.startswith(ALL_REDUCE)
    }


def _stretched(curve: Curve, *, floor: float, slope: float) -> Curve:
    """Multiplies a curve's floor by one factor and its slopes by another, which moves its knee."""
    knots = [x * floor / slope for x in curve.x]
    return Curve(knots, [seconds * floor for seconds in curve.y], curve.scales)
