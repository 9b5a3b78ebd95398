"""Llama and its close relatives: Mistral, Qwen2 (biased projections) and Qwen3 (a norm on each query and key)."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from engines.kernels.reference import Inputs, Kernels, Norm
from engines.models.weights import Weights
from research.errors import InputError


class Layer:
    def __init__(self, weights: Weights, prefix: str, kernels: Kernels, eps: float) -> None:
        shape = kernels.shape
        hidden, queries, keys = (
            shape.hidden,
            shape.heads * shape.head_dim,
            shape.kv_heads * shape.head_dim,
        )

        def norm(name: str, size: int) -> Norm:
            return Norm(kernels.vector(weights.get(f"{prefix}.{name}.weight", size)), eps)

        def linear(part: str, inputs: int, **outputs: int) -> tuple[Any, Tensor | None]:
            """Projections of one input become one matrix."""
            names = {f"{prefix}.{part}.{name}_proj": size for name, size in outputs.items()}
            weight = kernels.matrix(
                torch.cat(
                    [weights.get(f"{name}.weight", size, inputs) for name, size in names.items()]
                )
            )
            if not any(f"{name}.bias" in weights for name in names):
                return weight, None
            return weight, kernels.vector(
                torch.cat([weights.get(f"{name}.bias", size) for name, size in names.items()])
            )

        self.attention_norm, self.mlp_norm = (
            norm("input_layernorm", hidden),
            norm("post_attention_layernorm", hidden),
        )
        self.qkv = linear("self_attn", hidden, q=queries, k=keys, v=keys)
        self.out = linear("self_attn", queries, o=hidden)
        self.gate_up = linear("mlp", hidden, gate=shape.mlp, up=shape.mlp)
        self.down = linear("mlp", shape.mlp, down=hidden)
        self.head_norms = (
            (norm("self_attn.q_norm", shape.head_dim), norm("self_attn.k_norm", shape.head_dim))
            if shape.qk_norm
            else None
        )


class Llama:
    SUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        "hidden_act": ("silu", "swish"),
        "partial_rotary_factor": (1, None),
    }

    def __init__(self, config: Mapping[str, Any], weights: Weights, kernels: Kernels) -> None:
        self._kernels, shape, eps = kernels, kernels.shape, float(config.get("rms_norm_eps", 1e-6))
        self._embedding = kernels.table(
            weights.get("embed_tokens.weight", shape.vocab, shape.hidden)
        )
        self._layers = [
            Layer(weights, f"layers.{index}", kernels, eps) for index in range(shape.layers)
        ]
        self._norm = Norm(kernels.vector(weights.get("norm.weight", shape.hidden)), eps)
        self._head = kernels.matrix(
            self._embedding
            if shape.tied_head
            else weights.get("lm_head.weight", shape.vocab, shape.hidden)
        )
        angles = torch.outer(
            torch.arange(shape.context_limit[0]).float(),
            _frequencies(self.rope_settings(config), shape.head_dim),
        )
        self._rope = torch.cat([angles.cos(), angles.sin()], dim=1).to(kernels.device)

    def hidden(self, inputs: Inputs, caches: list[Tensor]) -> Tensor:
        kernels = self._kernels
        x = self._embedding.index_select(0, inputs.token_ids).to(kernels.dtype)
        residual = torch.zeros_like(x)
        for layer, cache in zip(self._layers, caches, strict=True):
            qkv = kernels.linear(kernels.add_norm(x, residual, layer.attention_norm), *layer.qkv)
            kernels.rotate_and_store(qkv, cache, inputs, self._rope, layer.head_norms)
            x = kernels.linear(kernels.attention(qkv, cache, inputs), *layer.out)
            gate_up = kernels.linear(kernels.add_norm(x, residual, layer.mlp_norm), *layer.gate_up)
            x = kernels.linear(kernels.silu_gate(gate_up), *layer.down)
        return kernels.add_norm(x, residual, self._norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._kernels.linear(hidden, self._head)

    @staticmethod
    def rope_settings(config: Mapping[str, Any]) -> dict[str, Any]:
        """Older configs have `rope_theta` and `rope_scaling`, and newer ones `rope_parameters`."""
        rope = {
            "rope_theta": config.get("rope_theta", 10000.0),
            **(config.get("rope_scaling") or config.get("rope_parameters") or {}),
        }
        kind = rope.setdefault("rope_type", rope.get("type", "default"))
        if kind not in ("default", "linear", "llama3"):
            raise InputError(
                f"the engine cannot run RoPE scaling of type {kind!r}; it runs default, linear and llama3"
            )
        if rope.get("partial_rotary_factor", 1) != 1:
            raise InputError("the engine cannot run a model with a partial_rotary_factor")
        return rope


def _frequencies(rope: Mapping[str, Any], head_dim: int) -> Tensor:
    frequencies: Tensor = 1.0 / rope["rope_theta"] ** (
        torch.arange(0, head_dim, 2).float() / head_dim
    )
    if rope["rope_type"] == "default":
        return frequencies
    slowed: Tensor = frequencies / rope["factor"]
    if rope["rope_type"] == "linear":
        return slowed
    # Llama 3 slows the waves that turn only a few times in the original context, and leaves the fast ones.
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
    return torch.lerp(slowed, frequencies, kept.clamp(0, 1))
