"""How long a step takes: a sum of terms, each an amount of work times a fitted curve.

The sum is linear in the curves' values. So the fit gets its design matrix by running this same
code on curves of unit vectors, and the two cannot disagree.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

from research.clock import NS_PER_S, to_ns
from research.costs import Costs, Shape
from research.models.shape import ModelShape
from research.settings import Duration, NonNegative
from simulator.cost.hardware import BYTES_PER_VALUE, GPU, shard
from simulator.cost.profile import ZERO, Profile

TICK_BITS = 20  # decode steps are summed in whole ticks of 2**-20 ns, so that a run of them is an exact progression
REREAD_OCTAVES = 9  # curves for 1, 2, 4 and so on to 256 decodes


class Timing(Costs, Protocol):
    """What the simulator needs of a device."""

    def repeats_ns(self, shape: Shape, steps: int) -> list[int]:
        """The durations of this many steps of decodes alone, each one token further on."""

    def frontend_s(self, prompt_tokens: int) -> float:
        """From a request's arrival until the scheduler has it."""

    def drafting_s(self, shape: Shape, drafts: int) -> float:
        """The time to propose this many tokens in a row."""


@dataclass(frozen=True, kw_only=True)
class ConstantCost:
    """Every step takes exactly `step_s`, and nothing else takes time."""

    seconds: Duration

    def step_s(self, shape: Shape) -> float:
        return self.seconds

    def repeats_ns(self, shape: Shape, steps: int) -> list[int]:
        return [to_ns(self.seconds)] * steps

    def swap_s(self, tokens: int) -> float:
        return 0.0

    def frontend_s(self, prompt_tokens: int) -> float:
        return 0.0

    def drafting_s(self, shape: Shape, drafts: int) -> float:
        return 0.0


class Kernels:
    """Seconds for one call of each kernel, on one GPU's shard of a model."""

    def __init__(self, profile: Profile, part: ModelShape) -> None:
        self.part = part
        self._curves = defaultdict(lambda: ZERO, profile.curves)
        self._packs_decodes = profile.packs_decodes
        self.decode_line = cache(self._decode_line)
        curves, width = self._curves, part.heads * part.head_dim
        self._chunk_longest = curves["chunk_longest"]
        self.attention_call_s = curves["attention_call"]()
        # For one tile and one key: the two products, which grow with the head's width, and the softmax.
        self._tile = profile.tile_tokens
        self._key_s = self._tile * (
            curves["chunk_work"]() * width + curves["chunk_softmax"]() * part.heads
        )
        self._tile_s = curves["chunk_tile"]() * width + curves["chunk_store"]() * (
            part.kv_heads * part.head_dim
        )

    def gemm(self, rows: int, outputs: int, inputs: int) -> Any:
        if measured := self._curves.get(f"gemm_{outputs}x{inputs}"):
            return measured(rows)
        curves = self._curves
        edges = curves["gemm_output"](rows) * outputs + curves["gemm_input"](rows) * inputs
        return curves["gemm_call"](rows) + edges + curves["gemm_weight"](rows) * (outputs * inputs)

    def elementwise(self, values: int) -> Any:
        return self._curves["elementwise"](values)

    def elementwise_values(self) -> dict[str, int]:
        """What each element-wise kernel reads and writes for one token."""
        part = self.part
        rotated = 2 * (part.heads + part.kv_heads) * part.head_dim
        values = {
            "norm": 4 * part.hidden,
            "rotary": rotated,
            "activation": (2 + part.gated_mlp) * part.mlp,
        }
        return values | ({"qk_norm": 2 * rotated} if part.qk_norm else {})

    def attention(self, shape: Shape) -> Any:
        chunks, decodes, context, longest, _ = shape
        part, seconds = self.part, self.attention_call_s
        tiles = work = reach = 0
        if decodes and (self._packs_decodes or not chunks):
            base, per_context, per_longest = self.decode_line(decodes)
            seconds = seconds + base + per_context * context + per_longest * longest
        elif decodes:
            tiles, work, reach = decodes, context, longest
            seconds = seconds + self._unpacked_decodes(shape)
        if not chunks:
            return seconds
        for tokens, start in chunks:
            count = -(-tokens // self._tile)
            tiles += count
            work += (
                count * start + (count - 1) * count * self._tile // 2 + tokens
            )  # keys that its tiles attend to
            if start + tokens > reach:
                reach = start + tokens
        # The longest tile sets a floor when there is too little other work to fill the device.
        floor = self._chunk_longest(work * part.heads / reach) * (reach * part.head_dim)
        return seconds + floor + self._key_s * work + self._tile_s * tiles

    def _unpacked_decodes(self, shape: Shape) -> Any:
        """Beside a chunk, FlashAttention-2 gives each head of each decode a tile. This is the rest."""
        curves, part, decodes = self._curves, self.part, shape.decodes
        # Its grid is a rectangle, so each decode also launches as many empty tiles as the longest chunk has full ones.
        seconds = curves["empty_tile"]() * (
            decodes * part.heads * (max(shape.chunks)[0] // self._tile)
        )
        # Heads that share KV reread it from memory once it has left the L2 cache. That depends on how much lies between
        # their turns and on how many decodes there are, so blend the curves of the two nearest batch sizes.
        octave = min(math.log2(decodes), REREAD_OCTAVES - 1)
        one_head, blend = shape.decode_context * part.head_dim, octave % 1
        lower, upper = (
            curves[f"reread_value_{2 ** (int(octave) + up)}"](one_head) for up in (0, 1)
        )
        return seconds + (lower * (1 - blend) + upper * blend) * (one_head * part.heads)

    def _decode_line(self, decodes: int) -> tuple[Any, Any, Any]:
        """Decode attention is a straight line in the summed context and the longest: the constant and two slopes."""
        curves, rows = self._curves, decodes * self.part.kv_heads
        per_value = curves["decode_value"](rows) * (2 * self.part.kv_heads * self.part.head_dim)
        per_longest = curves["decode_longest"](rows) * self.part.head_dim
        return curves["decode_rows"](rows), per_value, per_longest


class CostModel:
    def __init__(
        self, profile: Profile, gpu: GPU, model: ModelShape, draft_cost: NonNegative = 0.0
    ) -> None:
        self.profile, self.gpu = profile, gpu
        self._kernels = Kernels(profile, shard(model, gpu.tensor_parallel))
        self._draft_cost = draft_cost
        self._attention_calls = model.layers * profile.overheads.kernel_scale
        self._dense_s = cache(self._dense)
        self._rows_s = cache(self._rows)
        self._decode_ticks = cache(self._decode_step_in_ticks)

    def step_s(self, shape: Shape) -> Any:
        chunks, decodes, context, longest, logits = shape
        if not chunks:
            base, per_context, per_longest = self._decode_step(decodes, logits)
            return base + per_context * context + per_longest * longest
        tokens = decodes
        for width, _ in chunks:
            tokens += width
        attention_s = self._attention_calls * self._kernels.attention(shape)
        return self._dense_s(tokens) + self._rows_s(decodes + len(chunks), logits) + attention_s

    def repeats_ns(self, shape: Shape, steps: int) -> list[int]:
        _, decodes, context, longest, logits = shape
        base, per_context, per_longest = self._decode_ticks(decodes, logits)
        first, growth = (
            base + per_context * context + per_longest * longest,
            per_context * decodes + per_longest,
        )
        return [ticks >> TICK_BITS for ticks in range(first, first + growth * steps, growth)]

    def swap_s(self, tokens: int) -> float:
        if measured := self.profile.curves.get("swap_value"):
            return float(measured() * tokens * self._kernels.part.kv_values_per_token)
        # Every GPU moves its own shard, over its own link.
        return (
            tokens
            * self._kernels.part.kv_values_per_token
            * BYTES_PER_VALUE
            / (self.gpu.host_gb_per_s * 1e9)
        )

    def frontend_s(self, prompt_tokens: int) -> float:
        return (
            self.profile.overheads.frontend_s
            + self.profile.overheads.frontend_token_s * prompt_tokens
        )

    def drafting_s(self, shape: Shape, drafts: int) -> float:
        rows = shape.decodes + len(shape.chunks)
        contexts = [start for _, start in shape.chunks]
        plain = Shape(
            (),
            rows,
            shape.decode_context + sum(contexts),
            max([shape.longest_context, *contexts]),
            rows,
        )
        return float(drafts * self._draft_cost * self.step_s(plain))

    def _decode_step(self, decodes: int, logits: int) -> tuple[Any, Any, Any]:
        base, per_context, per_longest = self._kernels.decode_line(decodes)
        calls = self._attention_calls
        base = (
            calls * (base + self._kernels.attention_call_s)
            + self._dense_s(decodes)
            + self._rows_s(decodes, logits)
        )
        return base, calls * per_context, calls * per_longest

    def _decode_step_in_ticks(self, decodes: int, logits: int) -> list[int]:
        return [
            max(1, round(seconds * NS_PER_S * 2**TICK_BITS))
            for seconds in self._decode_step(decodes, logits)
        ]

    def _dense(self, tokens: int) -> Any:
        """Everything that depends only on the number of tokens."""
        kernels, part = self._kernels, self._kernels.part
        values = kernels.elementwise_values()
        norm_s = kernels.elementwise(tokens * values["norm"])
        layer_s = sum(kernels.gemm(tokens, *matrix) for matrix in part.matrices.values())
        layer_s += norm_s + sum(
            kernels.elementwise(tokens * count) for count in values.values()
        )  # two norms
        kernels_s = (
            part.layers * layer_s + norm_s + kernels.elementwise(tokens * 2 * part.hidden)
        )  # and the embedding
        link_s = (2 * part.layers + 1) * self._all_reduce(tokens * part.hidden)
        return (
            self.profile.overheads.kernel_scale * (kernels_s + link_s)
            + self.profile.overheads.step_s
        )

    def _rows(self, rows: int, logits: int) -> Any:
        """The output head, sampling, and the host's work for each request."""
        part, curves, overheads = self._kernels.part, self.profile.curves, self.profile.overheads
        host_s = overheads.row_s * rows
        if not logits:
            return host_s
        scores = logits * part.vocab * self.gpu.tensor_parallel
        head_s = self._kernels.gemm(logits, part.vocab, part.hidden) + curves.get("sampler", ZERO)(
            scores
        )
        gather_s = self._all_reduce(scores) / 2  # an all-gather is half of an all-reduce
        return host_s + overheads.kernel_scale * (head_s + gather_s)

    def _all_reduce(self, values: int) -> Any:
        ways = self.gpu.tensor_parallel
        if ways == 1:
            return 0.0
        if measured := self.profile.curves.get(f"all_reduce_{ways}"):
            return measured(values)
        hops = 2 * (ways - 1)  # a ring
        return hops * (
            self.gpu.link_latency_s
            + values * BYTES_PER_VALUE / ways / (self.gpu.link_gb_per_s * 1e9)
        )
