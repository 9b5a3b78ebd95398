"""A dense decoder's dimensions, from which both backends size themselves."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from research.errors import InputError
from research.settings import Count, check, count_up_to

# Families, by the `model_type` of their config.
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
    "granite",
    "cohere",
    "stablelm",
    "smollm3",
    "internlm2",
    "exaone",
    "glm",
}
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
_WINDOW_OFF_BY_DEFAULT = {"qwen2", "qwen3", "smollm3"}
_QK_NORM = {"qwen3", "olmo2", "gemma3_text"}
_LEARNED_POSITIONS = {"gpt2", "opt"}

_UNSUPPORTED_KEYS = ("quantization_config", "num_local_experts", "num_experts", "kv_lora_rank")

MAX_DIMENSION = 10**12

Dimension = Annotated[Count, count_up_to(MAX_DIMENSION)]
Flag = Annotated[Any, "true or false", lambda value: value in (True, False, None)]


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    family: str
    layers: int
    hidden: int
    mlp: int  # the width between its two projections
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    context_tokens: int
    sliding_window: int | None = None
    tied_head: bool = False  # the output head shares the embedding's weights

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "ModelShape":
        """Reads a Hugging Face `config.json`. Raises an `InputError` if it cannot be modelled."""
        family = _supported_family(config)

        def read(*names: str, default: int | None = None) -> int:
            """The value under the first of these names that the config has."""
            given = [config[name] for name in names if config.get(name) is not None]
            value: Any = given[0] if given else default
            check(f"the model config's {names[0]}", value, Dimension)
            return int(value)

        def flag(name: str, default: bool) -> bool:
            value = config.get(name, default)
            check(f"the model config's {name}", value, Flag)
            return bool(value)

        hidden = read("hidden_size", "n_embd")
        heads = read("num_attention_heads", "n_head")
        kv_heads = read("num_key_value_heads", default=heads)
        if heads % kv_heads:
            raise InputError(
                f"the model config's {heads} heads are not a multiple of its {kv_heads} KV heads"
            )
        usual_mlp = 4 * hidden if family in _PLAIN_MLP else None
        windowed = flag("use_sliding_window", family not in _WINDOW_OFF_BY_DEFAULT)
        has_window = windowed and bool(config.get("sliding_window"))
        return cls(
            family=family,
            layers=read("num_hidden_layers", "n_layer"),
            hidden=hidden,
            mlp=read("intermediate_size", "n_inner", "ffn_dim", default=usual_mlp),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=read("head_dim", default=hidden // heads),
            vocab=read("vocab_size"),
            context_tokens=read("max_position_embeddings", "n_positions"),
            sliding_window=read("sliding_window") if has_window else None,
            tied_head=flag("tie_word_embeddings", family in _TIED_BY_DEFAULT),
        )

    @property
    def gated_mlp(self) -> bool:
        return self.family in _GATED_MLP

    @property
    def mlp_up(self) -> int:
        """The outputs of the MLP's first projection, which include the gate's if it has one."""
        return 2 * self.mlp if self.gated_mlp else self.mlp

    @property
    def qk_norm(self) -> bool:
        return self.family in _QK_NORM

    @property
    def context_limit(self) -> tuple[int, str]:
        """The tokens of the longest request, and what sets that limit, in words."""
        # Only ordinary attention is modelled, and within its window that is what a model does.
        if self.sliding_window and self.sliding_window < self.context_tokens:
            return self.sliding_window, "the model's sliding window"
        return self.context_tokens, "the model's context"

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """Each layer's weight matrices, as (outputs, inputs)."""
        return {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_dim, self.hidden),
            "out": (self.hidden, self.heads * self.head_dim),
            "up": (self.mlp_up, self.hidden),
            "down": (self.hidden, self.mlp),
        }

    @property
    def layer_weights(self) -> int:
        """The weights of all layers together, leaving out norms and biases."""
        return self.layers * sum(outputs * inputs for outputs, inputs in self.matrices.values())

    @property
    def weights(self) -> int:
        """The weights of the layers, the embeddings and the output head."""
        embedding_rows = self.vocab
        if not self.tied_head:
            embedding_rows += self.vocab
        if self.family in _LEARNED_POSITIONS:
            embedding_rows += self.context_tokens
        return self.layer_weights + embedding_rows * self.hidden

    @property
    def kv_values_per_token(self) -> int:
        """The keys and the values of all layers, counted in numbers and not in bytes."""
        return 2 * self.layers * self.kv_heads * self.head_dim


def _supported_family(config: Mapping[str, Any]) -> str:
    family = str(config.get("model_type"))
    known = _GATED_MLP | _PLAIN_MLP
    if family not in known:
        raise InputError(
            f"model_type {family!r} is not an architecture that Headway can model; "
            f"it knows {', '.join(sorted(known))}"
        )
    for key in _UNSUPPORTED_KEYS:
        if config.get(key):
            raise InputError(
                f"this {family} model sets {key}: only dense, unquantised models are supported"
            )
    return family
