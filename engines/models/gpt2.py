"""GPT-2: learned positions, layer norms with a bias, and a GELU MLP."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor

from engines.kernels.reference import Inputs, Kernels
from engines.models.weights import Weights


class GPT2:
    SUPPORTED: ClassVar[dict[str, tuple[Any, ...]]] = {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    }

    def __init__(self, config: Mapping[str, Any], weights: Weights, kernels: Kernels) -> None:
        self._kernels, shape, hidden = kernels, kernels.shape, kernels.shape.hidden

        def norm(name: str) -> Callable[[Tensor], Tensor]:
            weight, bias = (
                kernels.vector(weights.get(f"{name}.{part}", hidden)) for part in ("weight", "bias")
            )
            return partial(
                F.layer_norm,
                normalized_shape=(hidden,),
                weight=weight,
                bias=bias,
                eps=config.get("layer_norm_epsilon", 1e-5),
            )

        def linear(name: str, inputs: int, outputs: int) -> Callable[[Tensor], Tensor]:
            weight = kernels.matrix(
                weights.get(f"{name}.weight", inputs, outputs).T
            )  # GPT-2 stores them transposed
            return partial(
                kernels.linear,
                weight=weight,
                bias=kernels.vector(weights.get(f"{name}.bias", outputs)),
            )

        self._embedding = kernels.table(weights.get("wte.weight", shape.vocab, hidden))
        self._positions = kernels.table(weights.get("wpe.weight", shape.context_tokens, hidden))
        self._layers = [
            (
                norm(f"h.{index}.ln_1"),
                linear(f"h.{index}.attn.c_attn", hidden, 3 * hidden),
                linear(f"h.{index}.attn.c_proj", hidden, hidden),
                norm(f"h.{index}.ln_2"),
                linear(f"h.{index}.mlp.c_fc", hidden, shape.mlp),
                linear(f"h.{index}.mlp.c_proj", shape.mlp, hidden),
            )
            for index in range(shape.layers)
        ]
        self._norm = norm("ln_f")
        self._head = kernels.matrix(
            self._embedding
            if shape.tied_head
            else weights.get("lm_head.weight", shape.vocab, hidden)
        )

    def hidden(self, inputs: Inputs, caches: list[Tensor]) -> Tensor:
        kernels = self._kernels
        x = self._embedding.index_select(0, inputs.token_ids).to(
            kernels.dtype
        ) + self._positions.index_select(0, inputs.positions)
        for (attention_norm, to_qkv, out, mlp_norm, up, down), cache in zip(
            self._layers, caches, strict=True
        ):
            qkv = to_qkv(attention_norm(x))
            kernels.rotate_and_store(qkv, cache, inputs, None, None)
            x += out(kernels.attention(qkv, cache, inputs))
            x += down(F.gelu(up(mlp_norm(x)), approximate="tanh"))
        return self._norm(x)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._kernels.linear(hidden, self._head)
