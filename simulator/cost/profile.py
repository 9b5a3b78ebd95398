"""A profile: the fitted parameters of one device, with where they came from and how far they can be trusted."""

import json
from bisect import bisect_right
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from research.errors import InputError
from research.models.shape import ModelShape
from research.results.metrics import Peak
from research.settings import Count, NonNegative, Positive, build
from simulator.cost.hardware import BYTES_PER_VALUE, GPU

FORMAT_VERSION = 1
SHIPPED = Path(__file__).parent.parent / "profiles"


@dataclass(frozen=True)
class Curve:
    """Straight lines between knots. Past the last it stays level, or, if it `scales`, grows in proportion."""

    x: list[float]
    y: Any  # seconds at each knot; while fitting, rows of an identity matrix
    scales: bool = False

    def __call__(self, at: float = 0) -> Any:
        x, y = self.x, self.y
        right = bisect_right(x, at)
        if right == len(x):
            return y[-1] * (at / x[-1]) if self.scales else y[-1]
        if right == 0:
            return y[0]
        return y[right - 1] + (y[right] - y[right - 1]) * (
            (at - x[right - 1]) / (x[right] - x[right - 1])
        )


ZERO = Curve([0], [0.0])


@dataclass(frozen=True, kw_only=True)
class Overheads:
    """What operator timings leave out. Fitted to whole runs."""

    kernel_scale: Positive = (
        1.0  # kernels under sustained load, relative to the same kernels timed alone
    )
    step_s: NonNegative = 0.0  # host work and launch gaps in every step
    row_s: NonNegative = 0.0  # host work for each request in a step
    frontend_s: NonNegative = 0.0  # from a request's arrival to the scheduler
    frontend_token_s: NonNegative = 0.0  # and for each prompt token: tokenising and copying


@dataclass(frozen=True, kw_only=True)
class Device:
    """What the engine ran on, measured in place of a datasheet."""

    name: str
    model: str
    model_weights: Count
    pool_bytes: Count
    flops_per_s: Positive
    bytes_per_s: Positive
    weight_bytes: Count
    kv_bytes: Count

    def kv_tokens(self, model: ModelShape) -> int:
        return self.pool_bytes // (model.kv_values_per_token * self.kv_bytes)

    def peak(self) -> Peak:
        return Peak(self.flops_per_s, self.bytes_per_s, self.weight_bytes, self.kv_bytes)

    def as_gpu(self) -> GPU:
        rate = self.bytes_per_s / 1e9
        links: dict[str, Any] = {
            "host_gb_per_s": rate,
            "link_gb_per_s": rate,
            "link_latency_s": 1.0,
        }  # unused: swap is measured
        return GPU(
            name=self.name,
            memory_gb=self.pool_bytes / 1e9,
            memory_gb_per_s=rate,
            tflops=self.flops_per_s / 1e12,
            **links,
        )


@dataclass(frozen=True, kw_only=True)
class Profile:
    name: str
    source: str
    calibrated: bool = True
    curves: dict[str, Curve]  # `cost.py` says what each means; one that is absent is zero
    packs_decodes: bool = (
        True  # beside a prompt chunk, decodes still read each KV head once and not once per head
    )
    tile_tokens: Count = 64  # of a chunk, that attention works on at once; a partial tile costs as much as a full one
    overheads: Overheads = Overheads()
    fitted_range: dict[str, float] = field(
        default_factory=dict
    )  # the most tokens, decodes and context measured
    held_out_error: dict[str, float] = field(default_factory=dict)  # mean absolute, relative
    fitted_runs: list[str] = field(
        default_factory=list
    )  # fingerprints, so that `validate` can tell
    device: Device | None = None  # only in a profile of the engine

    def save(self, path: Path) -> None:
        fields: dict[str, Any] = {"format_version": FORMAT_VERSION} | asdict(self)
        curves = ",\n".join(
            f"  {json.dumps(name)}: {json.dumps(curve)}"
            for name, curve in fields.pop("curves").items()
        )
        head = json.dumps(fields, indent=1).removesuffix("\n}")
        path.write_text(f'{head},\n "curves": {{\n{curves}\n }}\n}}\n', encoding="utf-8")

    @classmethod
    def load(cls, name: str) -> "Profile":
        """`name` is a file, or a shipped profile."""
        path = Path(name) if Path(name).is_file() else SHIPPED / f"{name}.json"
        if not path.is_file():
            shipped = ", ".join(sorted(file.stem for file in SHIPPED.glob("*.json")))
            raise InputError(f"hardware.profile: {name} is neither a file nor one of {shipped}")
        try:
            fields = json.loads(path.read_text(encoding="utf-8"))
            if (version := fields.pop("format_version")) != FORMAT_VERSION:
                raise InputError(
                    f"it has format_version {version}, and this release reads {FORMAT_VERSION}"
                )
            fields["curves"] = {
                key: _checked(key, Curve(**curve)) for key, curve in fields["curves"].items()
            }
            fields["overheads"] = build(Overheads, fields["overheads"], "overheads")
            fields["device"] = fields.get("device") and build(Device, fields["device"], "device")
            return build(cls, fields, "profile")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InputError(f"hardware.profile: {path} is not a profile: {cause}") from error

    @classmethod
    def from_datasheet(cls, gpu: GPU) -> "Profile":
        """A roofline, at the efficiencies that the measured GPUs typically reach."""
        value_s = BYTES_PER_VALUE / (0.85 * gpu.memory_gb_per_s * 1e9)
        multiply_add_s = 2 / (0.75 * gpu.tflops * 1e12)
        launch_s = 3e-6
        curves = {
            "gemm_call": Curve([0], [launch_s]),
            "gemm_weight": Curve([value_s / multiply_add_s], [value_s], scales=True),
            "elementwise": elementwise_curve(launch_s, value_s),
            "attention_call": Curve([0], [3 * launch_s]),
            "decode_value": Curve([0], [value_s]),
            "chunk_work": Curve([0], [2 * multiply_add_s]),
        }
        return cls(
            name=f"{gpu.name} (uncalibrated)",
            source="the datasheet",
            calibrated=False,
            curves=curves,
        )


def elementwise_curve(launch_s: float, value_s: float) -> Curve:
    """For a device whose element-wise kernels were not timed: a launch, plus the values moved."""
    return Curve([0, 1e9], [launch_s, launch_s + 1e9 * value_s], scales=True)


def _checked(name: str, curve: Curve) -> Curve:
    if (
        not curve.x
        or len(curve.x) != len(curve.y)
        or curve.x != sorted(set(curve.x))
        or min(curve.y) < 0
    ):
        raise InputError(f"curve {name} needs rising knots, each with a value of 0 or more")
    return curve
