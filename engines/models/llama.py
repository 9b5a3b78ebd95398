"""Llama and its close relatives.

Those are Mistral, Qwen2 (biased projections) and Qwen3 (a norm on each query and key).
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from engines.kernels.reference import HeadNorms, Inputs, Kernels, Norm
from engines.models.rope import rope_table
from engines.models.weights import Weights, embedding_and_head


class LlamaLayer:
    """The weights of one decoder layer, whose tensors' names begin with `prefix`."""

    def __init__(self, weights: Weights, prefix: str, kernels: Kernels, eps: float) -> None:
        def norm(name: str, size: int) -> Norm:
            return Norm(kernels.vector(weights.get(f"{prefix}.{name}.weight", size)), eps)

        def linear(module: str, inputs: int, **outputs: int) -> Callable[[Tensor], Tensor]:
            """Fuses a module's projections of one input, given by name and size, into one."""
            sizes = {f"{prefix}.{module}.{name}_proj": size for name, size in outputs.items()}
            matrices = [weights.get(f"{name}.weight", size, inputs) for name, size in sizes.items()]
            bias = None
            if any(f"{name}.bias" in weights for name in sizes):
                biases = [weights.get(f"{name}.bias", size) for name, size in sizes.items()]
                bias = kernels.vector(torch.cat(biases))
            return partial(kernels.linear, weight=kernels.matrix(torch.cat(matrices)), bias=bias)

        shape = kernels.shape
        query_size = shape.heads * shape.head_dim
        kv_size = shape.kv_heads * shape.head_dim
        self.attention_norm = norm("input_layernorm", shape.hidden)
        self.mlp_norm = norm("post_attention_layernorm", shape.hidden)
        self.qkv = linear("self_attn", shape.hidden, q=query_size, k=kv_size, v=kv_size)
        self.out = linear("self_attn", query_size, o=shape.hidden)
        self.gate_up = linear("mlp", shape.hidden, gate=shape.mlp, up=shape.mlp)
        self.down = linear("mlp", shape.mlp, down=shape.hidden)
        self.head_norms: HeadNorms | None = None
        if shape.qk_norm:
            self.head_norms = HeadNorms(
                query=norm("self_attn.q_norm", shape.head_dim),
                key=norm("self_attn.k_norm", shape.head_dim),
            )


class Llama:
    # A config that has one of these keys must give it one of these values.
    SUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        "hidden_act": ("silu", "swish"),
        "partial_rotary_factor": (1, None),
    }

    def __init__(self, config: Mapping[str, Any], weights: Weights, kernels: Kernels) -> None:
        self._kernels = kernels
        shape = kernels.shape
        eps = float(config.get("rms_norm_eps", 1e-6))

        self._embedding, self._head = embedding_and_head(weights, "embed_tokens.weight", kernels)
        self._layers = [
            LlamaLayer(weights, f"layers.{index}", kernels, eps) for index in range(shape.layers)
        ]
        self._norm = Norm(kernels.vector(weights.get("norm.weight", shape.hidden)), eps)
        self._rope = rope_table(config, shape.context_tokens, shape.head_dim).to(kernels.device)

    def hidden(self, inputs: Inputs, caches: list[Tensor]) -> Tensor:
        kernels = self._kernels
        x = self._embedding.index_select(0, inputs.token_ids).to(kernels.dtype)
        residual = torch.zeros_like(x)
        for layer, cache in zip(self._layers, caches, strict=True):
            x = kernels.add_norm(x, residual, layer.attention_norm)
            qkv = layer.qkv(x)
            kernels.rotate_and_store(qkv, cache, inputs, self._rope, layer.head_norms)
            x = layer.out(kernels.attention(qkv, cache, inputs))

            x = kernels.add_norm(x, residual, layer.mlp_norm)
            x = layer.down(kernels.silu_gate(layer.gate_up(x)))
        return kernels.add_norm(x, residual, self._norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._kernels.linear(hidden, self._head)
