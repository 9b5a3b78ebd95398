"""How long one layer's attention kernel takes. `operators.py` says why a time is `Any`."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, Self

from research.costs import Shape
from research.models.layers import AttentionGroup, Heads, LatentAttention
from research.models.precision import KV_BYTES, KVType
from simulator.cost.hardware import BYTES_PER_VALUE
from simulator.cost.profile import ZERO, Profile

REREAD_OCTAVES = 9  # there are curves for 1, 2, 4 and so on to 256 decodes
MAX_HEAD_DIM = 256  # larger heads get another, slower kernel, which has no curves


class DecodeLine(NamedTuple):
    """For a given number of decodes, time is linear in their summed context and their longest."""

    base: Any
    per_context: Any
    per_longest: Any


NO_DECODES = DecodeLine(0.0, 0.0, 0.0)


def attention_curves(group: AttentionGroup, kv_type: KVType) -> str:
    """What the names of the curves for such attention start with."""
    kind = "latent_" if isinstance(group, LatentAttention) else ""
    return kind if kv_type == "bf16" else f"{kv_type}_{kind}"


def within(shape: Shape, window: int) -> Shape:
    """A batch that takes full attention as much work as this one takes within a window."""
    chunks = []
    for tokens, start in shape.chunks:
        # In a piece that starts half of itself short of the window, a query has that many keys.
        for offset in range(0, tokens, window):
            width = min(window, tokens - offset)
            chunks.append((width, min(start + offset, window - width // 2)))
    return shape._replace(
        chunks=chunks,
        decode_context=min(shape.decode_context, shape.decodes * window),
        longest_context=min(shape.longest_context, window),
    )


class AttentionCosts:
    """For one GPU's share of the heads."""

    def __init__(self, profile: Profile, heads: Heads, kv_bytes: float | None = None) -> None:
        """`kv_bytes` is what a decode reads for each key, if that is not 16-bit keys and values."""
        curves = defaultdict(lambda: ZERO, profile.curves)
        self._curves = curves
        self._heads = heads
        self._values_per_key = kv_bytes / BYTES_PER_VALUE if kv_bytes else 2 * heads.kv * heads.dim
        self._packs_decodes = profile.packs_decodes
        self._tile = profile.tile_tokens
        self._chunk_longest = curves["chunk_longest"].__call__  # quicker than calling the curve
        self.call_s = curves["attention_call"]()
        self.decode_line = cache(self._decode_line)

        width = heads.queries * heads.dim
        kv_width = heads.kv * heads.dim
        # For one tile and one key: the two products, and the softmax.
        products_s = curves["chunk_work"]() * width
        softmax_s = curves["chunk_softmax"]() * heads.queries
        self._key_s = self._tile * (products_s + softmax_s)
        # For one tile, however many keys it attends to.
        self._tile_s = curves["chunk_tile"]() * width + curves["chunk_store"]() * kv_width

    @classmethod
    def of(cls, profile: Profile, group: AttentionGroup, kv_type: KVType) -> Self:
        """From the curves of the most similar attention that the profile has."""
        kinds = (attention_curves(group, kv_type), attention_curves(group, "bf16"))
        kind = next((kind for kind in kinds if f"{kind}decode_value" in profile.curves), "")
        curves = {
            name.removeprefix(kind): curve
            for name, curve in profile.curves.items()
            if name.startswith(kind)
        }
        kv_bytes = group.kv_values * KV_BYTES[kv_type]
        return cls(replace(profile, curves=curves), group.kernel_heads, kv_bytes)

    def seconds(self, shape: Shape) -> Any:
        """One layer's attention over the whole batch."""
        return self.repeats_s(shape, 1)[0]

    def repeats_s(self, shape: Shape, steps: int) -> list[Any]:
        """The same for a step and its repeats. A step that repeats has at most one chunk."""
        chunks, decodes, context, longest, _ = shape
        unpacked = decodes if chunks and not self._packs_decodes else 0  # each takes a tile
        packed = decodes - unpacked
        base, per_context, per_longest = self.decode_line(packed) if packed else NO_DECODES
        tiles, chunk_keys, chunk_end, chunk_tokens = self._tile_up(chunks)
        fixed_s = self.call_s + base
        tiles_s = self._tile_s * (tiles + unpacked)
        queries = self._heads.queries
        dim = self._heads.dim

        times = []
        for _ in range(steps):
            seconds = fixed_s + per_context * context + per_longest * longest
            keys = chunk_keys
            reach = chunk_end  # the most keys that any one tile attends to
            if unpacked:
                seconds = seconds + self._unpacked_decodes(shape, context)
                keys += context
                reach = max(reach, longest)
            if chunks:
                # The longest tile sets a floor when too little other work fills the device.
                floor = self._chunk_longest(keys * queries / reach) * (reach * dim)
                seconds = seconds + floor + self._key_s * keys + tiles_s
            times.append(seconds)
            context += decodes
            longest += 1
            chunk_keys += tiles * chunk_tokens
            chunk_end += chunk_tokens
        return times

    def _tile_up(self, chunks: Iterable[tuple[int, int]]) -> tuple[int, int, int, int]:
        """Their tiles, all the keys that those attend to, their furthest end, and their tokens."""
        tiles = 0
        keys = 0
        end = 0
        all_tokens = 0
        for tokens, start in chunks:
            count = (tokens + self._tile - 1) // self._tile
            tiles += count
            # Each tile attends to the context, to the tiles before it, and to itself.
            keys += count * start + (count - 1) * count * self._tile // 2 + tokens
            if start + tokens > end:
                end = start + tokens
            all_tokens += tokens
        return tiles, keys, end, all_tokens

    def _unpacked_decodes(self, shape: Shape, context: int) -> Any:
        """Beside a chunk, FlashAttention-2 gives each head of a decode a tile. This is the rest."""
        curves = self._curves
        heads = self._heads
        # Its grid is a rectangle, so each decode also launches as many empty tiles as the widest
        # chunk has full ones.
        widest, _ = max(shape.chunks)
        empty_s = curves["empty_tile"]() * (shape.decodes * heads.queries * (widest // self._tile))
        # Heads that share KV reread it from memory once it has left the L2 cache. That depends on
        # how much lies between their turns and on how many decodes there are, so blend the curves
        # of the two nearest batch sizes.
        octave = min(math.log2(shape.decodes), REREAD_OCTAVES - 1)
        fewer = 2 ** int(octave)
        blend = octave % 1
        head_values = context * heads.dim
        lower = curves[f"reread_value_{fewer}"](head_values)
        upper = curves[f"reread_value_{2 * fewer}"](head_values)
        return empty_s + (lower * (1 - blend) + upper * blend) * (head_values * heads.queries)

    def _decode_line(self, decodes: int) -> DecodeLine:
        curves = self._curves
        heads = self._heads
        rows = decodes * heads.kv
        reading_s = curves["decode_value"](rows) * self._values_per_key
        reading_s = reading_s + curves["decode_key"](rows) * heads.kv
        # When many heads share their KV, as in latent attention, the products take time too.
        products_s = curves["decode_work"](heads.queries / heads.kv) * (heads.kv * heads.dim)
        return DecodeLine(
            base=curves["decode_rows"](rows),
            per_context=reading_s + products_s,
            per_longest=curves["decode_longest"](rows) * heads.dim,
        )
