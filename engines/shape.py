"""The sizes of the only kind of model that the engine runs: dense, unquantised and uniform."""

from dataclasses import dataclass

from research.errors import InputError
from research.models.precision import BF16
from research.models.shape import ModelShape


@dataclass(frozen=True, kw_only=True)
class DenseShape:
    layers: int
    hidden: int
    mlp: int  # the width between its two projections
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    context_tokens: int
    qk_norm: bool = False
    tied_head: bool = False

    @classmethod
    def of(cls, model: ModelShape) -> "DenseShape":
        """Raises an `InputError` that names what the engine cannot run."""
        if model.kv_type != "bf16":
            raise InputError(f"the engine cannot keep {model.kv_type} KV; backend=simulator can")
        for group in model.groups:
            if group.precision != BF16:
                raise InputError(
                    f"the engine cannot run a quantization of {group.precision.name}; "
                    "backend=simulator can"
                )
        if not model.dense_layer or len({group.kernel_heads for group in model.attention}) != 1:
            raise InputError(
                f"the engine cannot run model_type {model.family!r}, which is not a dense "
                "transformer; backend=simulator can"
            )
        attention, mlp = model.dense_layer
        return cls(
            layers=mlp.count,
            hidden=model.hidden,
            mlp=mlp.width,
            heads=attention.heads,
            kv_heads=attention.kv_heads,
            head_dim=attention.head_dim,
            vocab=model.vocab,
            context_tokens=model.context_tokens,
            qk_norm=attention.qk_norm,
            tied_head=model.tied_head,
        )
