"""GPT-2: learned positions, layer norms with a bias, and a GELU MLP."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor

from engines.kernels.reference import Inputs, Kernels
from engines.models.weights import Weights, embedding_and_head


class GPT2Layer:
    """The weights of one decoder layer, whose tensors' names begin with `prefix`."""

    def __init__(self, weights: Weights, prefix: str, kernels: Kernels, eps: float) -> None:
        def linear(name: str, inputs: int, outputs: int) -> Callable[[Tensor], Tensor]:
            transposed = weights.get(f"{prefix}.{name}.weight", inputs, outputs)
            weight = kernels.matrix(transposed.T)
            bias = kernels.vector(weights.get(f"{prefix}.{name}.bias", outputs))
            return partial(kernels.linear, weight=weight, bias=bias)

        shape = kernels.shape
        self.attention_norm = _layer_norm(weights, f"{prefix}.ln_1", kernels, eps)
        self.qkv = linear("attn.c_attn", shape.hidden, 3 * shape.hidden)
        self.out = linear("attn.c_proj", shape.hidden, shape.hidden)
        self.mlp_norm = _layer_norm(weights, f"{prefix}.ln_2", kernels, eps)
        self.up = linear("mlp.c_fc", shape.hidden, shape.mlp)
        self.down = linear("mlp.c_proj", shape.mlp, shape.hidden)


class GPT2:
    # A config that has one of these keys must give it one of these values.
    SUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    }

    def __init__(self, config: Mapping[str, Any], weights: Weights, kernels: Kernels) -> None:
        self._kernels = kernels
        shape = kernels.shape
        eps = config.get("layer_norm_epsilon", 1e-5)

        self._embedding, self._head = embedding_and_head(weights, "wte.weight", kernels)
        positions = weights.get("wpe.weight", shape.context_tokens, shape.hidden)
        self._positions = kernels.table(positions)
        self._layers = [
            GPT2Layer(weights, f"h.{index}", kernels, eps) for index in range(shape.layers)
        ]
        self._norm = _layer_norm(weights, "ln_f", kernels, eps)

    def hidden(self, inputs: Inputs, caches: list[Tensor]) -> Tensor:
        kernels = self._kernels
        tokens = self._embedding.index_select(0, inputs.token_ids).to(kernels.dtype)
        x = tokens + self._positions.index_select(0, inputs.positions)
        for layer, cache in zip(self._layers, caches, strict=True):
            qkv = layer.qkv(layer.attention_norm(x))
            kernels.rotate_and_store(qkv, cache, inputs, rope=None, norms=None)
            x += layer.out(kernels.attention(qkv, cache, inputs))

            up = layer.up(layer.mlp_norm(x))
            x += layer.down(F.gelu(up, approximate="tanh"))
        return self._norm(x)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._kernels.linear(hidden, self._head)


def _layer_norm(
    weights: Weights, name: str, kernels: Kernels, eps: float
) -> Callable[[Tensor], Tensor]:
    size = kernels.shape.hidden
    weight = kernels.vector(weights.get(f"{name}.weight", size))
    bias = kernels.vector(weights.get(f"{name}.bias", size))
    return partial(F.layer_norm, normalized_shape=(size,), weight=weight, bias=bias, eps=eps)
