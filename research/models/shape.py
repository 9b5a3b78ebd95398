"""A model as groups of layers, from which the backends size and price it."""

import math
from collections.abc import Mapping
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from research.models.layers import MLP, AnyGroup, Attention, AttentionGroup, Experts
from research.models.precision import BF16, KV_BYTES, KVType


class ModelShape(msgspec.Struct, frozen=True, kw_only=True):
    """`research.models.reading` makes one from a `config.json`."""

    family: str
    hidden: int
    vocab: int
    groups: tuple[AnyGroup, ...]
    context_tokens: int
    context_name: str = "the model's context"  # what sets that limit, for messages
    tied_head: bool = False  # the output head shares the embedding's weights
    learned_positions: int = 0
    kv_type: KVType = "bf16"

    @property
    def has_experts(self) -> bool:
        return any(isinstance(group, Experts) for group in self.groups)

    @property
    def context_limit(self) -> tuple[int, str]:
        """The tokens of the longest request, and what sets that limit, in words."""
        return self.context_tokens, self.context_name

    @property
    def attention(self) -> list[AttentionGroup]:
        return [group for group in self.groups if isinstance(group, AttentionGroup)]

    @property
    def dense_layer(self) -> tuple[Attention, MLP] | None:
        """Its first attention and its MLP, if it has no other kind of layer."""
        *mixers, mlp = self.groups
        attention = [group for group in mixers if isinstance(group, Attention)]
        if attention == mixers and isinstance(mlp, MLP):
            return attention[0], mlp
        return None

    @property
    def layer_weights(self) -> int:
        return sum(group.count * group.weights for group in self.groups)

    @property
    def active_layer_weights(self) -> int:
        return sum(group.count * group.active_weights for group in self.groups)

    @property
    def embedding_weights(self) -> int:
        """Those of the tokens, the positions and the output head."""
        token_rows = self.vocab if self.tied_head else 2 * self.vocab
        return (token_rows + self.learned_positions) * self.hidden

    @property
    def weights(self) -> int:
        return self.layer_weights + self.embedding_weights

    @property
    def weight_bytes(self) -> int:
        layers = sum(group.count * group.weight_bytes for group in self.groups)
        return round(layers + self.embedding_weights * BF16.bytes_per_weight)

    @property
    def kv_values_per_token(self) -> int:
        """Of all layers, windowed ones too, counted in numbers and not in bytes."""
        return sum(group.count * group.kv_values for group in self.attention)

    @property
    def kv_bytes_per_token(self) -> int:
        return self.kv_values_per_token * KV_BYTES[self.kv_type]

    @property
    def windowed_kv_bytes_per_token(self) -> int:
        """The part of `kv_bytes_per_token` that is needed only within a window."""
        values = sum(group.count * group.kv_values for group in self.attention if group.window)
        return values * KV_BYTES[self.kv_type]

    @property
    def state_bytes(self) -> int:
        """What its recurrent layers keep for each request."""
        return sum(group.count * group.state_bytes for group in self.groups)

    def shard(self, ways: int, *, expert_parallel: bool = False) -> Self:
        """One GPU's part under tensor parallelism. Raises `DoesNotFit` if it is uneven."""
        groups: list[AnyGroup] = []
        for group in self.groups:
            if expert_parallel and isinstance(group, Experts):
                groups.append(group.spread_over(ways))
            else:
                groups.append(group.shard(ways))
        return replace(self, groups=tuple(groups), vocab=math.ceil(self.vocab / ways))

    def within_window(self) -> Self:
        """The same with its context cut to any window, inside which all attention is full."""
        window = min((group.window or math.inf for group in self.attention), default=math.inf)
        if window >= self.context_tokens:
            return self
        return replace(self, context_tokens=int(window), context_name="the model's sliding window")

    def to_json(self) -> dict[str, Any]:
        """A dense model also has the flat sizes that readers of the first release expect."""
        stored: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        if self.dense_layer:
            attention, mlp = self.dense_layer
            stored |= {
                "layers": mlp.count,
                "mlp": mlp.width,
                "heads": attention.heads,
                "kv_heads": attention.kv_heads,
                "head_dim": attention.head_dim,
                "sliding_window": attention.window,
            }
        return stored

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return msgspec.convert(stored, cls)
