"""Finds the sizes of each kind of layer in a model's config."""

from typing import NamedTuple

from research.errors import InputError
from research.models.config import EXPERT_COUNTS, ModelConfig
from research.models.layers import MLP, AnyGroup, Attention, Experts, LatentAttention, Recurrent
from research.models.precision import BF16, Precision


class Layer(NamedTuple):
    """Layers that agree in these make one group."""

    kind: str
    precision: Precision
    shared_precision: Precision = BF16  # of any shared expert


class LayerSizes:
    def __init__(self, config: ModelConfig, hidden: int, context_tokens: int) -> None:
        self._config = config
        self._context_tokens = context_tokens
        self._hidden = hidden

    def group(self, layer: Layer, count: int) -> AnyGroup:
        kind, precision, shared_precision = layer
        if kind == "mlp":
            return self._mlp(count, precision, self._mlp_width())
        if kind == "experts":
            return self._experts(count, precision, shared_precision)
        if kind == "linear_attention":
            return self._linear_attention(count, precision)
        if kind == "mamba":
            return self._mamba(count, precision)
        if self._config.family.has_latent_attention:
            return self._latent_attention(count, precision)
        return self._attention(count, precision, sliding=kind == "sliding_attention")

    def _window(self) -> int | None:
        """One that holds the whole context is none."""
        window = self._config.size("sliding_window")
        return window if window < self._context_tokens else None

    def _attention(self, count: int, precision: Precision, *, sliding: bool) -> Attention:
        config = self._config
        heads = config.size("num_attention_heads", "n_head")
        kv_heads = config.size("num_key_value_heads", default=heads)
        head_dim = config.size("head_dim", default=self._hidden // heads)
        if not sliding:  # Gemma 4's full layers have heads of their own
            kv_heads = config.size("num_global_key_value_heads", default=kv_heads)
            head_dim = config.size("global_head_dim", default=head_dim)
        if heads % kv_heads:
            raise InputError(
                f"the model config's {heads} heads are not a multiple of its {kv_heads} KV heads"
            )
        return Attention(
            count=count,
            hidden=self._hidden,
            precision=precision,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            window=self._window() if sliding else None,
            qk_norm=config.flag("use_qk_norm", config.family.qk_norm),
            gated=config.family.gated_attention,
            keys_are_values=config.flag("attention_k_eq_v") and not sliding,
        )

    def _latent_attention(self, count: int, precision: Precision) -> LatentAttention:
        config = self._config
        return LatentAttention(
            count=count,
            hidden=self._hidden,
            precision=precision,
            heads=config.size("num_attention_heads"),
            query_rank=config.optional_size("q_lora_rank") or None,
            kv_rank=config.size("kv_lora_rank"),
            plain_dim=config.size("qk_nope_head_dim"),
            rotary_dim=config.size("qk_rope_head_dim"),
            value_dim=config.size("v_head_dim"),
        )

    def _linear_attention(self, count: int, precision: Precision) -> Recurrent:
        config = self._config
        return Recurrent(
            count=count,
            hidden=self._hidden,
            precision=precision,
            heads=config.size("linear_num_value_heads"),
            head_dim=config.size("linear_value_head_dim"),
            key_heads=config.size("linear_num_key_heads"),
            key_dim=config.size("linear_key_head_dim"),
            gates_per_head=2,
            convolution=config.size("linear_conv_kernel_dim"),
        )

    def _mamba(self, count: int, precision: Precision) -> Recurrent:
        config = self._config
        return Recurrent(
            count=count,
            hidden=self._hidden,
            precision=precision,
            heads=config.size("mamba_num_heads"),
            head_dim=config.size("mamba_head_dim"),
            key_heads=config.size("n_groups"),
            key_dim=config.size("ssm_state_size"),
            gates_per_head=1,
            convolution=config.size("conv_kernel"),
        )

    def _mlp_width(self) -> int:
        usual = None if self._config.family.gated_mlp else 4 * self._hidden
        return self._config.size("intermediate_size", "n_inner", "ffn_dim", default=usual)

    def _mlp(self, count: int, precision: Precision, width: int) -> MLP:
        return MLP(
            count=count,
            hidden=self._hidden,
            precision=precision,
            width=width,
            gated=self._config.family.gated_mlp,
        )

    def _experts(self, count: int, precision: Precision, shared_precision: Precision) -> Experts:
        config = self._config
        routed = config.size(*EXPERT_COUNTS)
        chosen = config.size("num_experts_per_tok", "top_k_experts", "experts_per_token")
        if chosen > routed:
            raise InputError(f"the model config chooses {chosen} of only {routed} experts")
        width = config.size("moe_intermediate_size", "intermediate_size")
        shared_width = self._shared_width(width)
        return Experts(
            count=count,
            hidden=self._hidden,
            precision=precision,
            routed=routed,
            chosen=chosen,
            expert=self._mlp(1, precision, width),
            shared=self._mlp(1, shared_precision, shared_width) if shared_width else None,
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
