"""How long one kernel takes: a sum of terms, each an amount of work times a fitted curve.

The sum is linear in the curves' values. So the fit gets its design matrix by running this same
code on curves of unit vectors, and the two cannot disagree. That is why a time here is `Any`: it
is a float in a simulation and an array in a fit, which must never be added to in place.
"""

import math
from collections import defaultdict
from functools import cache
from typing import Any, NamedTuple

from research.costs import Shape
from research.models.shape import ModelShape
from simulator.cost.profile import ZERO, Profile

REREAD_OCTAVES = 9  # there are curves for 1, 2, 4 and so on to 256 decodes


class DecodeLine(NamedTuple):
    """For a given number of decodes, time is linear in their summed context and their longest."""

    base: Any
    per_context: Any
    per_longest: Any


def elementwise_values(part: ModelShape) -> dict[str, int]:
    """How many values each element-wise kernel reads and writes for one token."""
    rotated = 2 * (part.heads + part.kv_heads) * part.head_dim
    values = {"norm": 4 * part.hidden, "rotary": rotated, "activation": part.mlp_up + part.mlp}
    if part.qk_norm:
        values["qk_norm"] = 2 * rotated
    return values


class OperatorCosts:
    """Seconds for one call of each kernel, on `part`, which is one GPU's shard of a model."""

    def __init__(self, profile: Profile, part: ModelShape) -> None:
        curves = defaultdict(lambda: ZERO, profile.curves)
        self._curves = curves
        self._part = part
        self._packs_decodes = profile.packs_decodes
        self._tile = profile.tile_tokens
        self._chunk_longest = curves["chunk_longest"]
        self.attention_call_s = curves["attention_call"]()
        self.decode_line = cache(self._decode_line)

        width = part.heads * part.head_dim
        kv_width = part.kv_heads * part.head_dim
        # For one tile and one key: the two products, and the softmax.
        products_s = curves["chunk_work"]() * width
        softmax_s = curves["chunk_softmax"]() * part.heads
        self._key_s = self._tile * (products_s + softmax_s)
        # For one tile, however many keys it attends to.
        self._tile_s = curves["chunk_tile"]() * width + curves["chunk_store"]() * kv_width

    def gemm(self, rows: int, outputs: int, inputs: int) -> Any:
        """A matrix that was itself measured has its own curve. Any other takes the general form."""
        curves = self._curves
        if measured := curves.get(f"gemm_{outputs}x{inputs}"):
            return measured(rows)
        edges = curves["gemm_output"](rows) * outputs + curves["gemm_input"](rows) * inputs
        return curves["gemm_call"](rows) + edges + curves["gemm_weight"](rows) * (outputs * inputs)

    def elementwise(self, values: int) -> Any:
        return self._curves["elementwise"](values)

    def sampler(self, scores: int) -> Any:
        return self._curves["sampler"](scores)

    def attention(self, shape: Shape) -> Any:
        """One layer's attention over the whole batch."""
        chunks, decodes, context, longest, _ = shape
        seconds = self.attention_call_s
        tiles = 0
        keys = 0  # that the tiles attend to, summed
        reach = 0  # the most that any one tile attends to
        if decodes and (self._packs_decodes or not chunks):
            base, per_context, per_longest = self.decode_line(decodes)
            seconds = seconds + base + per_context * context + per_longest * longest
        elif decodes:
            tiles = decodes
            keys = context
            reach = longest
            seconds = seconds + self._unpacked_decodes(shape)
        if not chunks:
            return seconds
        for tokens, start in chunks:
            count = (tokens + self._tile - 1) // self._tile
            tiles += count
            # Each tile attends to the context, to the tiles before it, and to itself.
            keys += count * start + (count - 1) * count * self._tile // 2 + tokens
            if start + tokens > reach:
                reach = start + tokens
        # The longest tile sets a floor when there is too little other work to fill the device.
        part = self._part
        floor = self._chunk_longest(keys * part.heads / reach) * (reach * part.head_dim)
        return seconds + floor + self._key_s * keys + self._tile_s * tiles

    def _unpacked_decodes(self, shape: Shape) -> Any:
        """Beside a chunk, FlashAttention-2 gives each head of a decode a tile. This is the rest."""
        curves = self._curves
        part = self._part
        # Its grid is a rectangle, so each decode also launches as many empty tiles as the widest
        # chunk has full ones.
        widest, _ = max(shape.chunks)
        empty_s = curves["empty_tile"]() * (shape.decodes * part.heads * (widest // self._tile))
        # Heads that share KV reread it from memory once it has left the L2 cache. That depends on
        # how much lies between their turns and on how many decodes there are, so blend the curves
        # of the two nearest batch sizes.
        octave = min(math.log2(shape.decodes), REREAD_OCTAVES - 1)
        fewer = 2 ** int(octave)
        blend = octave % 1
        head_values = shape.decode_context * part.head_dim
        lower = curves[f"reread_value_{fewer}"](head_values)
        upper = curves[f"reread_value_{2 * fewer}"](head_values)
        return empty_s + (lower * (1 - blend) + upper * blend) * (head_values * part.heads)

    def _decode_line(self, decodes: int) -> DecodeLine:
        curves = self._curves
        part = self._part
        rows = decodes * part.kv_heads
        return DecodeLine(
            base=curves["decode_rows"](rows),
            per_context=curves["decode_value"](rows) * (2 * part.kv_heads * part.head_dim),
            per_longest=curves["decode_longest"](rows) * part.head_dim,
        )
