"""A profile: one device's fitted parameters, where they came from, and how far they hold."""

import json
from bisect import bisect_right
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from research.errors import InputError
from research.models.shape import ModelShape
from research.results.work import Peak
from research.settings import Count, NonNegative, Positive, build, check
from simulator.cost.hardware import BYTES_PER_VALUE, GB, GPU

FORMAT_VERSION = 1
SHIPPED = Path(__file__).parent.parent / "profiles"

MANY_ROWS = 2048  # a matrix product of so many is bound by compute, on any GPU


@dataclass(frozen=True)
class Curve:
    """Straight lines between knots. Past the last it is level, or in proportion if it `scales`."""

    x: list[float]
    y: Any  # seconds at each knot; while fitting, rows of an identity matrix
    scales: bool = False

    def __call__(self, at: float = 0) -> Any:
        x = self.x
        y = self.y
        right = bisect_right(x, at)
        if right == len(x):
            return y[-1] * (at / x[-1]) if self.scales else y[-1]
        if right == 0:
            return y[0]
        left = right - 1
        share = (at - x[left]) / (x[right] - x[left])
        return y[left] + (y[right] - y[left]) * share


def constant(seconds: float) -> Curve:
    return Curve([0], [seconds])


def elementwise_curve(launch_s: float, value_s: float) -> Curve:
    """For a device whose element-wise kernels were not timed: a launch, plus the values moved."""
    return Curve([0, 1e9], [launch_s, launch_s + 1e9 * value_s], scales=True)


ZERO = constant(0.0)


@dataclass(frozen=True, kw_only=True)
class Overheads:
    """What operator timings leave out. These are fitted to whole runs."""

    kernel_scale: Positive = 1.0  # kernels in a running server, over the same timed alone
    full_load_scale: Positive = 1.0  # and again, in a step that keeps the GPU at full load
    # The host's work, which a policy that plans ahead hides behind the GPU's. See `host.py`.
    host_s: NonNegative = 0.0  # in every step
    host_row_s: NonNegative = 0.0  # for each request in it
    launch_s: NonNegative = 0.0  # for each layer, in a step with a prompt that no CUDA graph holds
    graph_launch_s: NonNegative = 0.0  # the same, where graphs hold all but its attention
    # Time that nothing hides.
    step_s: NonNegative = 0.0  # in every step
    row_s: NonNegative = 0.0  # for each request in it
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
    weight_bytes: Count  # of one value
    kv_bytes: Count

    def kv_tokens(self, model: ModelShape) -> int:
        return self.pool_bytes // (model.kv_values_per_token * self.kv_bytes)

    def peak(self) -> Peak:
        return Peak(self.flops_per_s, self.bytes_per_s, self.weight_bytes, self.kv_bytes)

    def as_gpu(self) -> GPU:
        """The datasheet that a `CostModel` needs."""
        gb_per_s = self.bytes_per_s / GB
        return GPU(
            name=self.name,
            memory_gb=self.pool_bytes / GB,
            memory_gb_per_s=gb_per_s,
            tflops=self.flops_per_s / 1e12,
            # These go unused: swap is measured, and there is only one device.
            host_gb_per_s=gb_per_s,
            link_gb_per_s=gb_per_s,
            link_latency_s=1.0,
        )


@dataclass(frozen=True, kw_only=True)
class Correction:
    """How `calibrate` fitted the overheads to a user's runs, and how it tested them."""

    fitted_to: list[str]
    left_out: list[str]
    left_out_was_seen: bool  # by an earlier fit, so that the errors flatter the profile
    changed_from: dict[str, float]  # the earlier value of each constant that moved
    error_before: dict[str, float]  # on what was left out: relative and absolute
    error_after: dict[str, float]  # likewise, and as `worst_*` in the worst of all the runs
    fitted_requests: list[str]  # marks of a sample, by which `validate` knows a part of a run


@dataclass(frozen=True, kw_only=True)
class Profile:
    name: str
    source: str
    calibrated: bool = True
    # Beside a prompt chunk, decodes still read each KV head once, and not once for each head.
    packs_decodes: bool = True
    # vLLM tokenises in a pool of threads, so a short prompt overtakes a long one. In the first
    # release none did, and its profiles keep that.
    frontend_keeps_order: bool = False
    # Attention works on this much of a chunk at once. A partial tile costs as much as a full one.
    tile_tokens: Count = 64
    overheads: Overheads = Overheads()
    # The most tokens, decodes and context that were measured.
    fitted_range: dict[str, float] = field(default_factory=dict)
    held_out_error: dict[str, float] = field(default_factory=dict)  # mean absolute, relative
    # Fingerprints of the runs behind `overheads`, so that `validate` can tell them from new ones.
    fitted_runs: list[str] = field(default_factory=list)
    longest_fitted_prompt: Count | None = None  # of those runs; the front end is a guess beyond it
    device: Device | None = None  # only in a profile of the engine
    correction: Correction | None = None
    # `operators.py` and `step.py` say what each means. One that is absent is zero.
    curves: dict[str, Curve]

    def speeds(self) -> dict[str, float]:
        """What its matrix products reach, under the names of a datasheet's keys."""
        weight_s = self.curves["gemm_weight"]
        scale = self.overheads.kernel_scale
        if not weight_s(1) or not weight_s(MANY_ROWS):
            return {}
        return {
            "memory_gb_per_s": BYTES_PER_VALUE / weight_s(1) / scale / GB,
            "tflops": 2 * MANY_ROWS / weight_s(MANY_ROWS) / scale / 1e12,
        }

    def to_json(self) -> str:
        fields = {"format_version": FORMAT_VERSION, **asdict(self)}
        if not self.correction:
            del fields["correction"]
        return json.dumps(fields, indent=1) + "\n"

    def save(self, path: Path) -> None:
        path.write_text(self.to_json(), encoding="utf-8")

    @classmethod
    def load(cls, name: str, key: str = "hardware.profile") -> "Profile":
        """Reads the file or the shipped profile of this name, or raises an `InputError`."""
        path = Path(name) if Path(name).is_file() else SHIPPED / f"{name}.json"
        if not path.is_file():
            shipped = ", ".join(shipped_profiles())
            raise InputError(f"{key}: {name} is neither a file nor one of {shipped}")
        try:
            return cls._from_json(path.read_bytes())
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InputError(f"{key}: {path} is not a profile: {cause}") from error

    @classmethod
    @lru_cache(maxsize=16)  # checking a profile takes longer than a small simulation
    def _from_json(cls, content: bytes) -> "Profile":
        fields = json.loads(content)
        version = fields.pop("format_version")
        if version != FORMAT_VERSION:
            raise InputError(
                f"it has format_version {version!r}, and this release reads {FORMAT_VERSION}"
            )
        fields["curves"] = {name: _curve(name, knots) for name, knots in fields["curves"].items()}
        fields["overheads"] = build(Overheads, fields["overheads"], "overheads")
        fields.setdefault("frontend_keeps_order", True)
        if fields.get("device"):
            fields["device"] = build(Device, fields["device"], "device")
        if fields.get("correction"):
            fields["correction"] = build(Correction, fields["correction"], "correction")
        profile = build(cls, fields, "profile")
        _check_complete(profile)
        return profile


def shipped_profiles() -> list[str]:
    return sorted(file.stem for file in SHIPPED.glob("*.json"))


def _curve(name: str, fields: dict[str, Any]) -> Curve:
    curve = Curve(**fields)
    for number in (*curve.x, *curve.y):
        check(f"each number of curve {name}", number, float)
    rising = curve.x == sorted(set(curve.x))
    if not curve.x or len(curve.x) != len(curve.y) or not rising or min(curve.y) < 0:
        raise InputError(f"curve {name} needs rising knots, each with a value of 0 or more")
    if curve.scales and curve.x[-1] <= 0:
        raise InputError(f"curve {name} scales, so its last knot must be above 0")
    return curve


def _check_complete(profile: Profile) -> None:
    """Raises an `InputError` unless it has what a run reads. An absent curve counts as zero."""
    if "gemm_weight" not in profile.curves:
        raise InputError("it has no curve gemm_weight, so matrix products would take no time")
    if not any(name.startswith(("decode_", "chunk_")) for name in profile.curves):
        raise InputError("it has no decode_ or chunk_ curve, so attention would take no time")
    if profile.fitted_range:
        for name in ("tokens", "decodes", "context"):
            check(f"fitted_range.{name}", profile.fitted_range.get(name), NonNegative)
    for name, error in profile.held_out_error.items():
        check(f"held_out_error.{name}", error, float)
