"""How long a step takes: its kernels, the traffic between GPUs, and the host's overheads."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import repeat
from operator import rshift
from typing import Any, NamedTuple, Protocol

from research.clock import NS_PER_S, to_ns
from research.costs import Costs, Shape
from research.models.layers import Experts, LayerGroup, Matrix
from research.models.precision import KV_BYTES
from research.models.shape import ModelShape
from research.settings import Duration, NonNegative
from simulator.cost.attention import AttentionCosts, within
from simulator.cost.hardware import BYTES_PER_VALUE, GB, GPU
from simulator.cost.operators import OperatorCosts
from simulator.cost.profile import Profile

# Decode steps are summed in whole ticks of 2**-20 ns, so that a run of them is an exact
# arithmetic progression.
TICK_BITS = 20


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
    """Every step takes exactly `seconds`, and nothing else takes time."""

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


class _DecodeTicks(NamedTuple):
    """A step of decodes alone is linear in their contexts, but for each window's part."""

    base: int
    per_context: int
    per_longest: int
    windowed: list[tuple[int, int, int]]  # a window, and the last two for the contexts within it


class _AttentionCalls(NamedTuple):
    """The attention of one group of layers."""

    costs: AttentionCosts
    calls: float  # its layers, times the profile's `kernel_scale`
    window: int | None


class CostModel:
    """The `Timing` of one model on one replica's GPUs, from their profile."""

    def __init__(
        self, profile: Profile, gpu: GPU, model: ModelShape, draft_cost: NonNegative = 0.0
    ) -> None:
        """`draft_cost` is the time to draft one token, in decode steps of the model."""
        self.profile = profile
        self.gpu = gpu
        self._part = gpu.part_of(model)
        self._operators = OperatorCosts(profile)
        self._overheads = profile.overheads
        self._draft_cost = draft_cost
        self._attention = []
        for group in self._part.attention:
            kv_bytes = group.kv_values * KV_BYTES[model.kv_type]
            costs = AttentionCosts(profile, group.kernel_heads, kv_bytes)
            calls = group.count * profile.overheads.kernel_scale
            self._attention.append(_AttentionCalls(costs, calls, group.window))
        self._dense_s = cache(self._dense)
        self._rows_s = cache(self._rows)
        self._decode_ticks = cache(self._decode_step_in_ticks)

    def step_s(self, shape: Shape) -> Any:
        chunks, decodes, _, _, logits = shape
        tokens = decodes
        for width, _ in chunks:
            tokens += width
        seconds = self._dense_s(tokens) + self._rows_s(decodes + len(chunks), logits)
        for costs, calls, window in self._attention:
            seconds = seconds + calls * costs.seconds(within(shape, window) if window else shape)
        return seconds

    def repeats_ns(self, shape: Shape, steps: int) -> list[int]:
        _, decodes, context, longest, logits = shape
        base, per_context, per_longest, windowed = self._decode_ticks(decodes, logits)
        first = base + per_context * context + per_longest * longest
        growth = per_context * decodes + per_longest
        ticks: Iterable[int] = range(first, first + growth * steps, growth)
        for window, per_context, per_longest in windowed:
            ticks = [
                others
                + per_context * min(context + later * decodes, decodes * window)
                + per_longest * min(longest + later, window)
                for later, others in enumerate(ticks)
            ]
        return list(map(rshift, ticks, repeat(TICK_BITS)))

    def swap_s(self, tokens: int) -> float:
        # Every GPU moves its own shard, over its own link.
        if measured := self.profile.curves.get("swap_value"):
            return float(measured() * tokens * self._part.kv_values_per_token)
        return tokens * self._part.kv_bytes_per_token / (self.gpu.host_gb_per_s * GB)

    def frontend_s(self, prompt_tokens: int) -> float:
        return self._overheads.frontend_s + self._overheads.frontend_token_s * prompt_tokens

    def drafting_s(self, shape: Shape, drafts: int) -> float:
        rows = shape.decodes + len(shape.chunks)
        contexts = [start for _, start in shape.chunks]
        all_decoding = Shape(
            decodes=rows,
            decode_context=shape.decode_context + sum(contexts),
            longest_context=max([shape.longest_context, *contexts]),
            logits=rows,
        )
        return float(drafts * self._draft_cost * self.step_s(all_decoding))

    def _decode_step_in_ticks(self, decodes: int, logits: int) -> _DecodeTicks:
        base_s = self._dense_s(decodes) + self._rows_s(decodes, logits)
        per_context_s = 0.0
        per_longest_s = 0.0
        windowed = []
        for costs, calls, window in self._attention:
            line = costs.decode_line(decodes)
            base_s += calls * (line.base + costs.call_s)
            if window:
                slopes = (_ticks(calls * line.per_context), _ticks(calls * line.per_longest))
                windowed.append((window, *slopes))
            else:
                per_context_s += calls * line.per_context
                per_longest_s += calls * line.per_longest
        return _DecodeTicks(_ticks(base_s), _ticks(per_context_s), _ticks(per_longest_s), windowed)

    def _dense(self, tokens: int) -> Any:
        """Everything that depends only on the number of tokens."""
        part = self._part
        embedding_s = self._operators.elementwise(tokens * 2 * part.hidden)
        last_norm_s = self._operators.elementwise(tokens * 4 * part.hidden)
        # An all-reduce follows the embedding, and each layer.
        link_s = self._all_reduce(tokens * part.hidden)
        seconds = embedding_s + link_s + last_norm_s
        for group in part.groups:
            seconds = seconds + group.count * (self._layer(tokens, group) + link_s)
        return self._overheads.kernel_scale * seconds + self._overheads.step_s

    def _layer(self, tokens: int, group: LayerGroup) -> Any:
        """One layer's kernels, but for attention and a recurrent state."""
        operators = self._operators
        speedup = self.gpu.speedup
        kernels_s = [
            operators.gemm(tokens, matrix, speedup(matrix.precision))
            for matrix in group.matrices.values()
        ]
        for values in group.elementwise_values.values():
            kernels_s.append(operators.elementwise(tokens * values))
        if isinstance(group, Experts):
            kernels_s.append(operators.routed_experts(tokens, group, speedup(group.precision)))
        return sum(kernels_s)

    def _rows(self, rows: int, logits: int) -> Any:
        """The output head, sampling, and what is done for each request."""
        rows_s = self._overheads.row_s * rows + self._states_s(rows)
        if not logits:
            return rows_s
        part = self._part
        scores = logits * part.vocab * self.gpu.tensor_parallel
        head_s = self._operators.gemm(logits, Matrix(part.vocab, part.hidden))
        sampler_s = self._operators.sampler(scores)
        gather_s = self._all_reduce(scores) / 2  # an all-gather is half of an all-reduce
        return rows_s + self._overheads.kernel_scale * (head_s + sampler_s + gather_s)

    def _states_s(self, rows: int) -> Any:
        """Each recurrent layer reads every request's state, and writes it back."""
        seconds = 0.0
        for group in self._part.groups:
            if group.state_bytes:
                values = 2 * rows * group.state_bytes // BYTES_PER_VALUE
                seconds += group.count * self._operators.elementwise(values)
        return self._overheads.kernel_scale * seconds

    def _all_reduce(self, values: int) -> Any:
        ways = self.gpu.tensor_parallel
        if ways == 1:
            return 0.0
        if measured := self.profile.curves.get(f"all_reduce_{ways}"):
            return measured(values)
        hops = 2 * (ways - 1)  # around a ring, twice
        sending_s = values * BYTES_PER_VALUE / ways / (self.gpu.link_gb_per_s * GB)
        return hops * (self.gpu.link_latency_s + sending_s)


def _ticks(seconds: float) -> int:
    return max(1, round(seconds * NS_PER_S * 2**TICK_BITS))
