"""A GPU's datasheet, and what fits on it."""

from dataclasses import dataclass, replace

from research.errors import InputError
from research.models.shape import ModelShape
from research.settings import Count, Positive, Share

BYTES_PER_VALUE = 2  # weights and KV are 16-bit
# Activations, CUDA graphs and buffers. vLLM's reported pool on an RTX 4090 implies 4.9%.
WORKSPACE_SHARE = 0.05


class DoesNotFit(InputError):
    """The settings are valid, but this model cannot run on these GPUs."""


@dataclass(frozen=True, kw_only=True)
class GPU:
    name: str
    memory_gb: Positive  # GB are 1e9 bytes throughout
    memory_gb_per_s: Positive
    tflops: Positive  # dense bf16
    host_gb_per_s: Positive  # one way, for swap
    link_gb_per_s: Positive  # one way, between GPUs
    link_latency_s: Positive  # of one hop
    memory_utilization: Share = 0.9
    tensor_parallel: Count = 1
    profile: str | None = None  # a shipped profile's name or a file; None runs uncalibrated

    def kv_tokens(self, model: ModelShape) -> int:
        part = shard(model, self.tensor_parallel)
        usable = self.memory_gb * 1e9 * (self.memory_utilization - WORKSPACE_SHARE)
        weights = part.weights * BYTES_PER_VALUE
        if weights >= usable:
            raise DoesNotFit(
                f"the model does not fit: its weights take {weights / 1e9:.1f} GB on each {self.name}, which has "
                f"{usable / 1e9:.1f} GB for weights and KV. Raise hardware.tensor_parallel or choose a larger GPU"
            )
        return int((usable - weights) // (part.kv_values_per_token * BYTES_PER_VALUE))


def shard(model: ModelShape, ways: int) -> ModelShape:
    """One GPU's part of a model under tensor parallelism. KV heads are copied when there are too few to split."""
    if model.heads % ways or (model.kv_heads % ways and ways % model.kv_heads):
        raise DoesNotFit(
            f"hardware.tensor_parallel={ways} cannot split the model's {model.heads} heads "
            f"and {model.kv_heads} KV heads evenly"
        )
    return replace(
        model,
        heads=model.heads // ways,
        kv_heads=max(1, model.kv_heads // ways),
        mlp=-(-model.mlp // ways),
        vocab=-(-model.vocab // ways),
    )
