"""From a `config.json` to a model's groups of layers."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from research.errors import InputError
from research.models.config import EXPERT_COUNTS, MAX_DIMENSION, LayerCount, ModelConfig
from research.models.layers import MLP, AnyGroup, Attention, Experts, LatentAttention, Recurrent
from research.models.precision import PRECISIONS, KVType, Precision, Quantization, Scheme
from research.models.shape import ModelShape
from research.settings import Positive, check

# Nemotron-H writes each layer as one letter.
_LETTERS = {"*": "full_attention", "M": "mamba", "-": "mlp", "E": "experts"}


def read_model(
    given: Mapping[str, Any],
    quantization: Quantization | None = None,
    kv_type: KVType | Literal["auto"] = "auto",
) -> ModelShape:
    """Raises an `InputError` that names whatever cannot be modelled.

    `quantization` and `kv_type` replace what the config declares.
    """
    config = ModelConfig(given)
    scheme = _scheme(config, quantization)
    layers = _Layers(config, scheme)
    context_tokens = _context_tokens(config)
    return ModelShape(
        family=config.model_type,
        hidden=layers.hidden,
        vocab=config.size("vocab_size"),
        groups=tuple(layers.group(kind, count) for kind, count in _layer_kinds(config).items()),
        context_tokens=context_tokens,
        tied_head=config.flag("tie_word_embeddings"),
        learned_positions=context_tokens if config.family.learned_positions else 0,
        kv_type=scheme.kv_type if kv_type == "auto" else kv_type,
    )


def stored_model(stored: Mapping[str, Any]) -> ModelShape:
    """Reads the `run.model_shape` of a summary, also as the first release wrote it."""
    if "groups" in stored:
        return ModelShape.from_json(stored)
    return read_model(
        {
            "model_type": stored["family"],
            "num_hidden_layers": stored["layers"],
            "hidden_size": stored["hidden"],
            "intermediate_size": stored["mlp"],
            "num_attention_heads": stored["heads"],
            "num_key_value_heads": stored["kv_heads"],
            "head_dim": stored["head_dim"],
            "vocab_size": stored["vocab"],
            "max_position_embeddings": stored["context_tokens"],
            "tie_word_embeddings": stored["tied_head"],
            "sliding_window": None,  # its requests stayed within any window
        }
    )


def _scheme(config: ModelConfig, wanted: Quantization | None) -> Scheme:
    """A format other than the declared one is applied to every layer."""
    try:
        declared = Scheme.declared(config.get("quantization_config"))
    except InputError:
        if wanted is None:
            raise
        declared = Scheme()
    if wanted is None or wanted == declared.precision.name:
        return declared
    return replace(declared, precision=PRECISIONS[wanted], spared=())


def _context_tokens(config: ModelConfig) -> int:
    """YaRN stretches the context that a model was trained on by its factor."""
    tokens = config.size("max_position_embeddings", "n_positions")
    rope = config.get("rope_scaling", dict) or config.get("rope_parameters", dict) or {}
    if (rope.get("rope_type") or rope.get("type")) != "yarn":
        return tokens
    factor: Any = rope.get("factor")
    trained: Any = rope.get("original_max_position_embeddings") or tokens
    check("the model config's YaRN factor", factor, Positive)
    check("the model config's original_max_position_embeddings", trained, Positive)
    return max(tokens, int(min(trained * factor, MAX_DIMENSION)))


def _layer_kinds(config: ModelConfig) -> Counter[str]:
    if letters := config.get("hybrid_override_pattern", str):
        return Counter(_LETTERS.get(letter, letter) for letter in letters)
    blocks = range(config.size("num_hidden_layers", "n_layer", kind=LayerCount))
    # A config may be cut to fewer layers than it lists.
    mixers = (config.get("layer_types", list) or [])[: len(blocks)]
    if not mixers:
        mixers = [_mixer(config, block) for block in blocks]
    if len(mixers) < len(blocks):
        raise InputError(
            f"the model config's layer_types has {len(mixers)} of its {len(blocks)} layers"
        )
    return Counter([*map(str, mixers), *(_feed_forward(config, block) for block in blocks)])


def _mixer(config: ModelConfig, block: int) -> str:
    """The kind of a block's first layer, for a config that does not list them."""
    if interval := config.optional_size("full_attention_interval"):
        return "linear_attention" if (block + 1) % interval else "full_attention"
    if not config.flag("use_sliding_window", True) or not config.optional_size("sliding_window"):
        return "full_attention"
    period = config.optional_size("sliding_window_pattern")
    ends_period = period and (block + 1) % period == 0
    # Qwen's key counts the leading layers that have no window.
    if ends_period or block < config.optional_size("max_window_layers"):
        return "full_attention"
    return "sliding_attention"


def _feed_forward(config: ModelConfig, block: int) -> str:
    """The kind of a block's second layer."""
    if not config.optional_size(*EXPERT_COUNTS) or not config.flag("enable_moe_block", True):
        return "mlp"
    is_dense = (
        block < config.optional_size("first_k_dense_replace")
        or block in (config.get("mlp_only_layers", list) or [])
        or (block + 1) % config.size("decoder_sparse_step", default=1) != 0
        or block % config.size("moe_layer_freq", default=1) != 0
    )
    return "mlp" if is_dense else "experts"


class _Layers:
    """Sizes each kind of layer."""

    def __init__(self, config: ModelConfig, scheme: Scheme) -> None:
        self._config = config
        self._scheme = scheme
        self.hidden = config.size("hidden_size", "n_embd")

    def group(self, kind: str, count: int) -> AnyGroup:
        if kind == "full_attention" and self._config.family.has_latent_attention:
            return self._latent_attention(count)
        if kind in ("full_attention", "sliding_attention"):
            return self._attention(count, sliding=kind == "sliding_attention")
        if kind == "linear_attention":
            return self._linear_attention(count)
        if kind == "mamba":
            return self._mamba(count)
        if kind == "mlp":
            return self._mlp(count, self._mlp_width(), "mlp")
        if kind == "experts":
            return self._experts(count)
        raise InputError(f"the model has layers of the kind {kind!r}, which Headway cannot model")

    def _precision(self, module: str) -> Precision:
        """One layer stands for all. It is not the first, which is often spared by itself."""
        return self._scheme.of(f"model.layers.1.{module}")

    def _attention(self, count: int, *, sliding: bool) -> Attention:
        config = self._config
        heads = config.size("num_attention_heads", "n_head")
        kv_heads = config.size("num_key_value_heads", default=heads)
        head_dim = config.size("head_dim", default=self.hidden // heads)
        if not sliding:  # Gemma 4's full layers have heads of their own
            kv_heads = config.size("num_global_key_value_heads", default=kv_heads)
            head_dim = config.size("global_head_dim", default=head_dim)
        if heads % kv_heads:
            raise InputError(
                f"the model config's {heads} heads are not a multiple of its {kv_heads} KV heads"
            )
        return Attention(
            count=count,
            hidden=self.hidden,
            precision=self._precision("self_attn.q_proj"),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            window=config.size("sliding_window") if sliding else None,
            qk_norm=config.flag("use_qk_norm", config.family.qk_norm),
            gated=config.family.gated_attention,
            keys_are_values=config.flag("attention_k_eq_v") and not sliding,
        )

    def _latent_attention(self, count: int) -> LatentAttention:
        config = self._config
        return LatentAttention(
            count=count,
            hidden=self.hidden,
            precision=self._precision("self_attn.o_proj"),
            heads=config.size("num_attention_heads"),
            query_rank=config.optional_size("q_lora_rank") or None,
            kv_rank=config.size("kv_lora_rank"),
            plain_dim=config.size("qk_nope_head_dim"),
            rotary_dim=config.size("qk_rope_head_dim"),
            value_dim=config.size("v_head_dim"),
        )

    def _linear_attention(self, count: int) -> Recurrent:
        config = self._config
        return Recurrent(
            count=count,
            hidden=self.hidden,
            precision=self._precision("linear_attn.out_proj"),
            heads=config.size("linear_num_value_heads"),
            head_dim=config.size("linear_value_head_dim"),
            key_heads=config.size("linear_num_key_heads"),
            key_dim=config.size("linear_key_head_dim"),
            gates_per_head=2,
            convolution=config.size("linear_conv_kernel_dim"),
        )

    def _mamba(self, count: int) -> Recurrent:
        config = self._config
        return Recurrent(
            count=count,
            hidden=self.hidden,
            precision=self._precision("mixer.out_proj"),
            heads=config.size("mamba_num_heads"),
            head_dim=config.size("mamba_head_dim"),
            key_heads=config.size("n_groups"),
            key_dim=config.size("ssm_state_size"),
            gates_per_head=1,
            convolution=config.size("conv_kernel"),
        )

    def _mlp_width(self) -> int:
        usual = None if self._config.family.gated_mlp else 4 * self.hidden
        return self._config.size("intermediate_size", "n_inner", "ffn_dim", default=usual)

    def _mlp(self, count: int, width: int, module: str) -> MLP:
        return MLP(
            count=count,
            hidden=self.hidden,
            precision=self._precision(f"{module}.up_proj"),
            width=width,
            gated=self._config.family.gated_mlp,
        )

    def _experts(self, count: int) -> Experts:
        config = self._config
        routed = config.size(*EXPERT_COUNTS)
        chosen = config.size("num_experts_per_tok", "top_k_experts", "experts_per_token")
        if chosen > routed:
            raise InputError(f"the model config chooses {chosen} of only {routed} experts")
        width = config.size("moe_intermediate_size", "intermediate_size")
        expert = self._mlp(1, width, "mlp.experts.0")
        shared_width = self._shared_width(width)
        return Experts(
            count=count,
            hidden=self.hidden,
            precision=expert.precision,
            routed=routed,
            chosen=chosen,
            expert=expert,
            shared=self._mlp(1, shared_width, "mlp.shared_experts") if shared_width else None,
        )

    def _shared_width(self, expert_width: int) -> int:
        """Several shared experts act as one that is as wide as all of them."""
        config = self._config
        if config.flag("enable_moe_block"):  # Gemma 4 keeps its dense MLP beside the experts
            return self._mlp_width()
        stated = config.optional_size(
            "shared_expert_intermediate_size",
            "moe_shared_expert_intermediate_size",
            "shared_intermediate_size",
        )
        return stated or config.optional_size("n_shared_experts") * expert_width
