"""A GPU's datasheet, and what fits on it."""

import math
from dataclasses import dataclass, replace

from research.errors import InputError
from research.models.shape import ModelShape
from research.settings import Count, Positive, Share

GB = 1e9
BYTES_PER_VALUE = 2  # weights and KV are 16-bit
# Activations, CUDA graphs and buffers. vLLM's reported pool on an RTX 4090 implies 4.9%.
WORKSPACE_SHARE = 0.05


class DoesNotFit(InputError):
    """The settings are valid, but this model cannot run on these GPUs."""


@dataclass(frozen=True, kw_only=True)
class GPU:
    """The `hardware.*` keys: one GPU's datasheet, and how many of them a replica has."""

    name: str
    memory_gb: Positive
    memory_gb_per_s: Positive
    tflops: Positive  # dense bf16
    host_gb_per_s: Positive  # one way, for swap
    link_gb_per_s: Positive  # one way, between GPUs
    link_latency_s: Positive  # of one hop
    memory_utilization: Share = 0.9
    tensor_parallel: Count = 1
    profile: str | None = None  # a shipped profile's name or a file; None runs uncalibrated

    def kv_tokens(self, model: ModelShape) -> int:
        """How many tokens' KV fits beside the weights. Raises `DoesNotFit` if those do not."""
        part = shard(model, self.tensor_parallel)
        usable_bytes = self.memory_gb * GB * (self.memory_utilization - WORKSPACE_SHARE)
        weight_bytes = part.weights * BYTES_PER_VALUE
        if weight_bytes >= usable_bytes:
            raise DoesNotFit(
                f"the model does not fit: its weights take {weight_bytes / GB:.1f} GB on each "
                f"{self.name}, which has {usable_bytes / GB:.1f} GB for weights and KV. "
                "Raise hardware.tensor_parallel or choose a larger GPU"
            )
        token_bytes = part.kv_values_per_token * BYTES_PER_VALUE
        return int((usable_bytes - weight_bytes) // token_bytes)


def shard(model: ModelShape, ways: int) -> ModelShape:
    """One GPU's part of a model under tensor parallelism. Raises `DoesNotFit` if it is uneven."""
    # KV heads are copied when there are too few to split.
    kv_heads_fit = model.kv_heads % ways == 0 or ways % model.kv_heads == 0
    if model.heads % ways != 0 or not kv_heads_fit:
        raise DoesNotFit(
            f"hardware.tensor_parallel={ways} cannot split the model's {model.heads} heads "
            f"and {model.kv_heads} KV heads evenly"
        )
    return replace(
        model,
        heads=model.heads // ways,
        kv_heads=max(1, model.kv_heads // ways),
        mlp=math.ceil(model.mlp / ways),
        vocab=math.ceil(model.vocab / ways),
    )
