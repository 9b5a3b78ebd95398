"""What a user must be told when a model is not of the kind that profiles were fitted on."""

from collections.abc import Iterator

from research.models.layers import Experts, LatentAttention, Recurrent
from research.models.precision import BF16, Precision
from research.models.shape import ModelShape
from simulator.cost.hardware import GPU

_KINDS = {Experts: "experts", LatentAttention: "latent attention", Recurrent: "recurrent layers"}
_FLOAT_FORMATS = ("fp8", "fp8_block", "nvfp4")  # whose products a GPU may do natively


def estimated_parts(model: ModelShape) -> list[str]:
    """Names the parts whose times are scaled from those of dense 16-bit layers."""
    parts = [_KINDS[type(group)] for group in model.groups if type(group) in _KINDS]
    if any(group.window for group in model.attention):
        parts.append("sliding windows")
    parts += [f"{precision.name} weights" for precision in _precisions(model)]
    if model.kv_type != "bf16":
        parts.append(f"{model.kv_type} KV")
    return parts


def caveats(model: ModelShape, gpu: GPU) -> Iterator[str]:
    """Yields a notice for each way in which the simulation may be off for this model."""
    if parts := estimated_parts(model):
        yield (
            f"this model is uncalibrated: the times of its {', '.join(parts)} "
            "are scaled from those of dense 16-bit layers"
        )
    for precision in _precisions(model):
        if precision.name in _FLOAT_FORMATS and gpu.speedup(precision) == 1:
            yield (
                f"{gpu.name} cannot multiply {precision.name} (hardware.narrowest_float), "
                "so those weights are priced as widened to 16 bits as they are read"
            )
    if model.windowed_kv_bytes_per_token:
        yield "windowed layers are simulated as keeping all their KV, so more tokens really fit"
    if model.state_bytes:
        yield "recurrent state is not counted against the KV pool, so fewer requests really fit"


def _precisions(model: ModelShape) -> list[Precision]:
    quantised = (group.precision for group in model.groups if group.precision != BF16)
    return list(dict.fromkeys(quantised))
