"""A dense decoder's dimensions, read from a Hugging Face `config.json`. Both backends size themselves from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from research.errors import InputError
from research.settings import Count, check

_GATED_MLP = {
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "phi3",
    "gemma",
    "gemma2",
    "gemma3_text",
    "olmo",
    "olmo2",
}
_GATED_MLP |= {"granite", "cohere", "stablelm", "smollm3", "internlm2", "exaone", "glm"}
_PLAIN_MLP = {"gpt2", "gptj", "gpt_neox", "opt", "phi", "starcoder2"}
_TIED_BY_DEFAULT = {
    "gpt2",
    "opt",
    "gemma",
    "gemma2",
    "gemma3_text",
    "cohere",
    "starcoder2",
    "smollm3",
}


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    family: str
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    context_tokens: int
    sliding_window: int | None = None
    tied_head: bool = False

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "ModelShape":
        family = str(config.get("model_type"))
        if family not in _GATED_MLP | _PLAIN_MLP:
            known = ", ".join(sorted(_GATED_MLP | _PLAIN_MLP))
            raise InputError(
                f"model_type {family!r} is not an architecture that Headway can model; it knows {known}"
            )
        for feature in ("quantization_config", "num_local_experts", "num_experts", "kv_lora_rank"):
            if config.get(feature):
                raise InputError(
                    f"this {family} model sets {feature}: only dense, unquantised models are supported"
                )

        def read(*names: str, default: int | None = None) -> int:
            value: Any = next(
                (config[name] for name in names if config.get(name) is not None), default
            )
            check(f"the model config's {names[0]}", value, Count)
            return int(value)

        hidden, heads = read("hidden_size", "n_embd"), read("num_attention_heads", "n_head")
        kv_heads = read("num_key_value_heads", default=heads)
        if heads % kv_heads:
            raise InputError(
                f"the model config's {heads} heads are not a multiple of its {kv_heads} KV heads"
            )
        windowed = config.get("use_sliding_window", family not in ("qwen2", "qwen3", "smollm3"))
        return cls(
            family=family,
            layers=read("num_hidden_layers", "n_layer"),
            hidden=hidden,
            mlp=read(
                "intermediate_size",
                "n_inner",
                "ffn_dim",
                default=4 * hidden if family in _PLAIN_MLP else None,
            ),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=read("head_dim", default=hidden // heads),
            vocab=read("vocab_size"),
            context_tokens=read("max_position_embeddings", "n_positions"),
            sliding_window=config.get("sliding_window") if windowed else None,
            tied_head=bool(config.get("tie_word_embeddings", family in _TIED_BY_DEFAULT)),
        )

    @property
    def gated_mlp(self) -> bool:
        return self.family in _GATED_MLP

    @property
    def qk_norm(self) -> bool:
        return self.family in ("qwen3", "olmo2", "gemma3_text")

    @property
    def context_limit(self) -> tuple[int, str]:
        """The longest request, and what sets it. Within a sliding window, attention is the ordinary kind."""
        if self.sliding_window and self.sliding_window < self.context_tokens:
            return self.sliding_window, "the model's sliding window"
        return self.context_tokens, "the model's context"

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """Each layer's weight matrices, as (outputs, inputs)."""
        return {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_dim, self.hidden),
            "out": (self.hidden, self.heads * self.head_dim),
            "up": ((1 + self.gated_mlp) * self.mlp, self.hidden),
            "down": (self.hidden, self.mlp),
        }

    @property
    def layer_weights(self) -> int:
        """In all layers together, leaving out norms and biases."""
        return self.layers * sum(outputs * inputs for outputs, inputs in self.matrices.values())

    @property
    def weights(self) -> int:
        positions = self.context_tokens if self.family in ("gpt2", "opt") else 0
        return (
            self.layer_weights
            + ((1 if self.tied_head else 2) * self.vocab + positions) * self.hidden
        )

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim
