"""Fits the cost model's curves to operator timings, whichever layout they were published in."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from research.costs import Shape
from research.models.layers import Experts, Heads, Matrix
from research.models.precision import BF16, Precision
from simulator.cost.attention import REREAD_OCTAVES, AttentionCosts
from simulator.cost.operators import OperatorCosts, expert_curves, gemm_curves
from simulator.cost.profile import Curve, Profile, constant, elementwise_curve
from simulator.fitting.curves import Curves, fit, knots

ATTENTION_SHARE = 0.85  # of the speed of its GEMMs, that an H100's prefill attention reaches

# GEMM time rises in stairs, one for each tile of rows. These are the last row of each.
SMALL_GEMM_ROWS = (1, 2, 4, 8)
STAIR_TOPS = (
    16,
    *range(32, 257, 32),
    *range(384, 2049, 128),
    *range(2560, 4097, 512),
    8192,
    16384,
    32768,
)
EXPERT_LOADS = (1 / 64, 1 / 16, 1 / 4, 1, 4, 16, 32, 64, 128, 256, 512)  # rows for each expert


class GemmTiming(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    seconds: float


class ExpertsTiming(NamedTuple):
    tokens: int
    part: Experts  # one GPU's
    seconds: float


class AttentionTiming(NamedTuple):
    heads: Heads
    shape: Shape
    seconds: float


class SizeTiming(NamedTuple):
    """A timing of an operator whose time depends on one number, such as the values it moves."""

    size: int
    seconds: float


@dataclass(kw_only=True)
class OperatorTimings:
    """One device's measurements, in seconds for each call."""

    source: str
    packs_decodes: bool
    # The matrices are particular models', so each is worth a curve of its own.
    of_real_models: bool = False
    gemm: list[GemmTiming] = field(default_factory=list)
    attention: list[AttentionTiming] = field(default_factory=list)
    quantised_gemm: dict[Precision, list[GemmTiming]] = field(default_factory=dict)
    experts: dict[Precision, list[ExpertsTiming]] = field(default_factory=dict)
    # The other operators, by the name of their curve.
    by_size: dict[str, list[SizeTiming]] = field(default_factory=lambda: defaultdict(list))


def fit_operators(name: str, timings: OperatorTimings) -> Profile:
    """A profile with every curve that the cost model needs, and no overheads."""
    timings = _without_impossible_prefill(timings)
    fits = {"gemm": _fit_gemm(timings, BF16, timings.gemm), "attention": _fit_attention(timings)}
    for precision, gemms in timings.quantised_gemm.items():
        if not _has_false_floor(gemms, timings.gemm):
            fits[gemm_curves(precision)] = _fit_gemm(timings, precision, gemms)
    for precision, layers in timings.experts.items():
        fits[expert_curves(precision)] = _fit_experts(timings, precision, layers)
    for operator, points in timings.by_size.items():
        fits[operator] = _fit_by_size(operator, points, _size_knots(points))
    if timings.of_real_models:
        fits["gemm_of_measured_models"] = _fit_each_matrix(timings)
    curves: Curves = {}
    errors = {}
    for operator, (fitted, error) in fits.items():
        curves |= fitted
        errors[operator] = error

    # What was not measured is estimated from the GEMMs.
    shapes = [timing.shape for timing in timings.attention]
    weight = curves["gemm_weight"]
    if not any(shape.chunks for shape in shapes):
        multiply_add_s = weight.y[-1] / weight.x[-1]
        curves["chunk_work"] = constant(2 * multiply_add_s / ATTENTION_SHARE)  # two products
    if "elementwise" not in curves:
        curves["elementwise"] = elementwise_curve(curves["gemm_call"].y[0], weight.y[0])
        curves["sampler"] = curves["elementwise"]

    return Profile(
        name=name,
        source=timings.source,
        curves=curves,
        packs_decodes=timings.packs_decodes,
        held_out_error=errors,
        fitted_range={
            "tokens": max(timing.rows for timing in timings.gemm),
            "decodes": max(shape.decodes for shape in shapes),
            "context": max(shape.longest_context for shape in shapes),
        },
    )


def _without_impossible_prefill(timings: OperatorTimings) -> OperatorTimings:
    """A table whose attention far outruns the fastest GEMM did not time what it says.

    The H200's is one. Only its decodes are kept.
    """

    def multiply_adds_per_s(timing: AttentionTiming) -> float:
        pairs = sum(tokens**2 for tokens, _ in timing.shape.chunks)
        return pairs * timing.heads.queries * timing.heads.dim / timing.seconds

    fastest = max(each.rows * each.outputs * each.inputs / each.seconds for each in timings.gemm)
    if all(multiply_adds_per_s(timing) < 1.5 * fastest for timing in timings.attention):
        return timings
    note = (
        "; its prefill attention table implies more than the peak FLOP/s, "
        "so that is extended from the GEMMs"
    )
    decodes = [timing for timing in timings.attention if not timing.shape.chunks]
    return replace(timings, source=timings.source + note, attention=decodes)


def _has_false_floor(gemms: list[GemmTiming], plain: list[GemmTiming]) -> bool:
    """Whether even the smallest were slow, as when timed without CUDA graphs.

    The L40S's `fp8_block` GEMMs were.
    """
    return min(each.seconds for each in gemms) > 10 * min(each.seconds for each in plain)


def _profile(curves: Curves, timings: OperatorTimings) -> Profile:
    return Profile(name="", source="", curves=curves, packs_decodes=timings.packs_decodes)


def _geometric(first: int, last: int, ratio: int = 2) -> list[int]:
    sizes = []
    while first <= last:
        sizes.append(first)
        first *= ratio
    return sizes


def _row_knots(measured: set[int]) -> list[int]:
    """The measured numbers of rows that lie on either side of a stair."""
    wanted = {*SMALL_GEMM_ROWS, *STAIR_TOPS, max(measured)}
    for top in STAIR_TOPS:
        wanted.add(min((rows for rows in measured if rows > top), default=top))
    return sorted(measured & wanted)


def _size_knots(points: list[SizeTiming]) -> list[int]:
    low = min(point.size for point in points)
    high = max(point.size for point in points)
    # Half as many knots as there are doublings, unless there are measurements to spare.
    ratio = 2 if len(points) > 100 else 4
    between = [size for size in _geometric(2**14, high, ratio) if low < size < high]
    return [low, *between, high]


def _fit_gemm(
    timings: OperatorTimings, precision: Precision, gemms: list[GemmTiming]
) -> tuple[Curves, float]:
    """Whole matrices are held out, so the error is that of a model that was never measured."""
    name = gemm_curves(precision)
    rows = _row_knots({timing.rows for timing in gemms})
    blank = {f"{name}_call": knots(rows), f"{name}_weight": knots(rows, scales=True)}
    if not timings.of_real_models:  # a handful of matrices cannot tell these from the rest
        blank[f"{name}_output"] = knots(rows, scales=True)
        blank[f"{name}_input"] = knots(rows, scales=True)

    def predict(curves: Curves) -> Iterator[Any]:
        costs = OperatorCosts(_profile(curves, timings))
        for each in gemms:
            yield costs.gemm(each.rows, Matrix(each.outputs, each.inputs, precision))

    seconds = [timing.seconds for timing in gemms]
    matrices = [(timing.outputs, timing.inputs) for timing in gemms]
    return fit(blank, predict, seconds, matrices, floor_s=2e-5)


def _fit_experts(
    timings: OperatorTimings, precision: Precision, layers: list[ExpertsTiming]
) -> tuple[Curves, float]:
    """Whole models are held out, or where there are too few, whole ways to shard them."""
    name = expert_curves(precision)
    blank = {
        f"{name}_call": knots(_geometric(1, 4096, ratio=4)),
        f"{name}_weight": knots(EXPERT_LOADS, scales=True),
        f"{name}_imbalance": knots(EXPERT_LOADS, scales=True),
        f"{name}_edge": knots(EXPERT_LOADS, scales=True),
        f"{name}_sort": knots(),
    }

    def predict(curves: Curves) -> Iterator[Any]:
        costs = OperatorCosts(_profile(curves, timings))
        return (costs.routed_experts(each.tokens, each.part) for each in layers)

    models = [(each.part.hidden, each.part.routed, each.part.chosen) for each in layers]
    groups = models if len(set(models)) > 2 else [each.part for each in layers]
    return fit(blank, predict, [each.seconds for each in layers], groups, floor_s=2e-5)


def _fit_each_matrix(timings: OperatorTimings) -> tuple[Curves, float]:
    by_matrix = defaultdict(list)
    for rows, outputs, inputs, seconds in timings.gemm:
        by_matrix[f"gemm_{outputs}x{inputs}"].append(SizeTiming(rows, seconds))
    curves: Curves = {}
    errors = []
    for name, points in by_matrix.items():
        sizes = _row_knots({point.size for point in points})
        fitted, _ = _fit_by_size(name, points, sizes)
        curves |= fitted
        # The knots sit on measured sizes, so score the sizes between them, against a curve
        # through the knots alone.
        seconds_at = dict(points)
        through = Curve(list(sizes), [seconds_at[size] for size in sizes])
        between = [point for point in points if point.size not in sizes]
        errors += [abs(through(point.size) / point.seconds - 1) for point in between]
    return curves, round(sum(errors) / max(len(errors), 1), 4)


def _fit_by_size(name: str, points: list[SizeTiming], sizes: list[int]) -> tuple[Curves, float]:
    def predict(curves: Curves) -> Iterator[Any]:
        return (curves[name](point.size) for point in points)

    return fit({name: knots(sizes, scales=True)}, predict, [point.seconds for point in points])


def _fit_attention(timings: OperatorTimings) -> tuple[Curves, float]:
    # Knots end where the device is full. Beyond that only short contexts were measured, and a
    # slope would be a guess.
    blank = {
        "attention_call": knots(),
        "decode_rows": knots(_geometric(1, 16384), scales=True),
        "decode_value": knots(_geometric(1, 256, ratio=4)),
        "chunk_work": knots(),
        "chunk_tile": knots(),
        "chunk_store": knots(),
        "chunk_longest": knots([0, *_geometric(16, 1024)]),
    }
    # The other curves are fitted only where the measurements can tell them apart.
    all_heads = {timing.heads for timing in timings.attention}
    shapes = [timing.shape for timing in timings.attention]
    if any(shape.longest_context * shape.decodes > shape.decode_context for shape in shapes):
        blank["decode_longest"] = knots(_geometric(1, 1024, ratio=4))
    if len({heads.dim for heads in all_heads}) > 1:
        blank["chunk_softmax"] = knots()
    if not timings.packs_decodes:
        blank["empty_tile"] = knots()
        head_values = [128 * context for context in _geometric(256, 16384)]  # for a head of 128
        for octave in range(REREAD_OCTAVES):
            decodes = 2**octave
            blank[f"reread_value_{decodes}"] = knots(decodes * values for values in head_values)

    def predict(curves: Curves) -> Iterator[Any]:
        profile = _profile(curves, timings)
        costs = {heads: AttentionCosts(profile, heads) for heads in all_heads}
        return (costs[timing.heads].seconds(timing.shape) for timing in timings.attention)

    return fit(blank, predict, [timing.seconds for timing in timings.attention], floor_s=1e-4)
