"""Fits the cost model's curves to operator timings, whichever layout they were published in."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from research.costs import Shape
from research.models.shape import ModelShape
from simulator.cost.profile import Curve, Profile, elementwise_curve
from simulator.cost.step import REREAD_OCTAVES, Kernels
from simulator.fitting.curves import Curves, fit, knots

POWERS = [2**power for power in range(40)]


@dataclass
class Timings:
    """Seconds per call."""

    source: str
    packs_decodes: bool
    gemm: list[tuple[int, int, int, float]] = field(default_factory=list)  # rows, outputs, inputs
    attention: list[tuple[ModelShape, Shape, float]] = field(default_factory=list)
    # By the curve they belong to: (values moved, seconds).
    by_size: dict[str, list[tuple[int, float]]] = field(default_factory=lambda: defaultdict(list))
    of_real_models: bool = (
        False  # the matrices are particular models', so each is worth a curve of its own
    )


def fit_operators(name: str, timings: Timings) -> Profile:
    timings = _without_impossible_prefill(timings)
    curves: Curves = {}
    errors = {}
    for operator, (fitted, error) in {
        "gemm": _fit_gemm(timings),
        "attention": _fit_attention(timings),
        **{
            operator: _fit_by_size(operator, points) for operator, points in timings.by_size.items()
        },
    }.items():
        curves |= fitted
        errors[operator] = error
    if timings.of_real_models:
        own, errors["gemm_of_measured_models"] = _fit_each_matrix(timings)
        curves |= own
    if not any(shape.chunks for _, shape, _ in timings.attention):
        # attention's two products, at the 85% of GEMM speed that an H100's reach
        widest = curves["gemm_weight"]
        curves["chunk_work"] = Curve([0], [2 * widest.y[-1] / widest.x[-1] / 0.85])
    if "elementwise" not in curves:
        launch_s, value_s = curves["gemm_call"].y[0], curves["gemm_weight"].y[0]
        curves["elementwise"] = curves["sampler"] = elementwise_curve(launch_s, value_s)

    shapes = [shape for _, shape, _ in timings.attention]
    return Profile(
        name=name,
        source=timings.source,
        curves=curves,
        packs_decodes=timings.packs_decodes,
        held_out_error=errors,
        fitted_range={
            "tokens": max(rows for rows, *_ in timings.gemm),
            "decodes": max(shape.decodes for shape in shapes),
            "context": max(shape.longest_context for shape in shapes),
        },
    )


def _without_impossible_prefill(timings: Timings) -> Timings:
    """A table that has attention far outrunning the fastest GEMM did not time what it says. The H200's is one."""
    fastest = max(
        rows * outputs * inputs / seconds for rows, outputs, inputs, seconds in timings.gemm
    )
    if all(
        sum(tokens**2 for tokens, _ in shape.chunks) * part.heads * part.head_dim / seconds
        < 1.5 * fastest
        for part, shape, seconds in timings.attention
    ):
        return timings
    note = "; its prefill attention table implies more than the peak FLOP/s, so that is extended from the GEMMs"
    return replace(
        timings,
        source=timings.source + note,
        attention=[row for row in timings.attention if not row[1].chunks],
    )


def _kernels(curves: Curves, part: ModelShape, timings: Timings) -> Kernels:
    return Kernels(
        Profile(name="", source="", curves=curves, packs_decodes=timings.packs_decodes), part
    )


def _row_knots(measured: set[int]) -> list[int]:
    """GEMM time rises in stairs, one for each tile of rows. Keep the measured sizes on either side of a stair."""
    tops = [
        1,
        2,
        4,
        8,
        16,
        *range(32, 257, 32),
        *range(384, 2049, 128),
        *range(2560, 4097, 512),
        *POWERS[13:16],
    ]
    feet = [
        min((rows for rows in measured if rows > top), default=top) for top in tops if top >= 16
    ]
    return sorted(measured & {*tops, *feet, max(measured)})


def _fit_gemm(timings: Timings) -> tuple[Curves, float]:
    """Held out by matrix: the error is that of a model that was never measured."""
    rows = _row_knots({row[0] for row in timings.gemm})
    blank = {"gemm_call": knots(rows), "gemm_weight": knots(rows, scales=True)}
    if not timings.of_real_models:  # a handful of matrices cannot tell these from the rest
        blank |= {"gemm_output": knots(rows, scales=True), "gemm_input": knots(rows, scales=True)}

    def predict(curves: Curves) -> Any:
        kernels = _kernels(curves, timings.attention[0][0], timings)
        return (kernels.gemm(*row[:3]) for row in timings.gemm)

    return fit(
        blank,
        predict,
        [row[3] for row in timings.gemm],
        [row[1:3] for row in timings.gemm],
        floor_s=2e-5,
    )


def _fit_each_matrix(timings: Timings) -> tuple[Curves, float]:
    points: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for rows, outputs, inputs, seconds in timings.gemm:
        points[f"gemm_{outputs}x{inputs}"].append((rows, seconds))
    curves: Curves = {}
    errors = []
    for name, measured in points.items():
        sizes = _row_knots({rows for rows, _ in measured})
        curves |= _fit_by_size(name, measured, sizes)[0]
        # The knots sit on measured sizes, so score the sizes between them, from a fit to the knots alone.
        on_knots = sorted(dict(point for point in measured if point[0] in sizes).items())
        through = Curve([x for x, _ in on_knots], [y for _, y in on_knots])
        errors += [
            abs(through(rows) / seconds - 1) for rows, seconds in measured if rows not in sizes
        ]
    return curves, round(sum(errors) / max(len(errors), 1), 4)


def _fit_by_size(
    name: str, points: list[tuple[int, float]], sizes: list[int] | None = None
) -> tuple[Curves, float]:
    if sizes is None:
        low, high = min(points)[0], max(points)[0]
        # Half as many knots as there are doublings, unless there are measurements to spare.
        sizes = [
            low,
            *(size for size in POWERS[14 :: 1 if len(points) > 100 else 2] if low < size < high),
            high,
        ]
    blank = {name: knots(sizes, scales=True)}
    return fit(
        blank,
        lambda curves: (curves[name](size) for size, _ in points),
        [seconds for _, seconds in points],
    )


def _fit_attention(timings: Timings) -> tuple[Curves, float]:
    # Knots end where the device is full. Beyond, only short contexts were measured, and a slope would be a guess.
    blank = {
        "attention_call": knots(),
        "decode_rows": knots(POWERS[:15], scales=True),
        "decode_value": knots(POWERS[:9:2]),
        "chunk_work": knots(),
        "chunk_tile": knots(),
        "chunk_store": knots(),
        "chunk_longest": knots([0, *POWERS[4:11]]),
    }
    if any(
        shape.longest_context * shape.decodes > shape.decode_context
        for _, shape, _ in timings.attention
    ):
        blank["decode_longest"] = knots(POWERS[:11:2])
    if len({part.head_dim for part, _, _ in timings.attention}) > 1:
        blank["chunk_softmax"] = knots()
    if not timings.packs_decodes:
        blank["empty_tile"] = knots()
        for decodes in POWERS[
            :REREAD_OCTAVES
        ]:  # knots at mean contexts of 256 to 16,384, for a head of 128
            blank[f"reread_value_{decodes}"] = knots(decodes * size for size in POWERS[15:22])

    def predict(curves: Curves) -> Any:
        kernels = {
            part: _kernels(curves, part, timings) for part in {row[0] for row in timings.attention}
        }
        return (kernels[part].attention(shape) for part, shape, _ in timings.attention)

    return fit(blank, predict, [row[2] for row in timings.attention], floor_s=1e-4)
