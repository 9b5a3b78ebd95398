"""How long a step takes: its kernels, the traffic between GPUs, and the host's overheads."""

from dataclasses import dataclass
from functools import cache
from itertools import repeat
from operator import rshift
from typing import Any, Protocol

from research.clock import NS_PER_S, to_ns
from research.costs import Costs, Shape
from research.models.shape import ModelShape
from research.settings import Duration, NonNegative
from simulator.cost.hardware import BYTES_PER_VALUE, GB, GPU, shard
from simulator.cost.operators import OperatorCosts, elementwise_values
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


class CostModel:
    """The `Timing` of one model on one replica's GPUs, from their profile."""

    def __init__(
        self, profile: Profile, gpu: GPU, model: ModelShape, draft_cost: NonNegative = 0.0
    ) -> None:
        """`draft_cost` is the time to draft one token, in decode steps of the model."""
        self.profile = profile
        self.gpu = gpu
        self._part = shard(model, gpu.tensor_parallel)
        self._operators = OperatorCosts(profile, self._part)
        self._overheads = profile.overheads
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
        attention_s = self._attention_calls * self._operators.attention(shape)
        return self._dense_s(tokens) + self._rows_s(decodes + len(chunks), logits) + attention_s

    def repeats_ns(self, shape: Shape, steps: int) -> list[int]:
        _, decodes, context, longest, logits = shape
        base, per_context, per_longest = self._decode_ticks(decodes, logits)
        first = base + per_context * context + per_longest * longest
        growth = per_context * decodes + per_longest
        ticks = range(first, first + growth * steps, growth)
        return list(map(rshift, ticks, repeat(TICK_BITS)))

    def swap_s(self, tokens: int) -> float:
        # Every GPU moves its own shard, over its own link.
        per_token = self._part.kv_values_per_token
        if measured := self.profile.curves.get("swap_value"):
            return float(measured() * tokens * per_token)
        return tokens * per_token * BYTES_PER_VALUE / (self.gpu.host_gb_per_s * GB)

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

    def _decode_step(self, decodes: int, logits: int) -> tuple[Any, Any, Any]:
        """A whole step of decodes alone, as the three terms of a `DecodeLine`."""
        base, per_context, per_longest = self._operators.decode_line(decodes)
        calls = self._attention_calls
        attention_s = calls * (base + self._operators.attention_call_s)
        step_base = attention_s + self._dense_s(decodes) + self._rows_s(decodes, logits)
        return step_base, calls * per_context, calls * per_longest

    def _decode_step_in_ticks(self, decodes: int, logits: int) -> list[int]:
        terms_s = self._decode_step(decodes, logits)
        return [max(1, round(seconds * NS_PER_S * 2**TICK_BITS)) for seconds in terms_s]

    def _dense(self, tokens: int) -> Any:
        """Everything that depends only on the number of tokens."""
        operators = self._operators
        part = self._part
        values = elementwise_values(part)
        norm_s = operators.elementwise(tokens * values["norm"])
        gemms_s = sum(operators.gemm(tokens, *matrix) for matrix in part.matrices.values())
        each_once_s = sum(operators.elementwise(tokens * count) for count in values.values())
        layer_s = gemms_s + (norm_s + each_once_s)  # a layer has a second norm
        embedding_s = operators.elementwise(tokens * 2 * part.hidden)
        kernels_s = part.layers * layer_s + norm_s + embedding_s
        # There are two all-reduces in each layer, and one after the embedding.
        link_s = (2 * part.layers + 1) * self._all_reduce(tokens * part.hidden)
        return self._overheads.kernel_scale * (kernels_s + link_s) + self._overheads.step_s

    def _rows(self, rows: int, logits: int) -> Any:
        """The output head, sampling, and the host's work for each request."""
        host_s = self._overheads.row_s * rows
        if not logits:
            return host_s
        part = self._part
        scores = logits * part.vocab * self.gpu.tensor_parallel
        head_s = self._operators.gemm(logits, part.vocab, part.hidden)
        sampler_s = self._operators.sampler(scores)
        gather_s = self._all_reduce(scores) / 2  # an all-gather is half of an all-reduce
        return host_s + self._overheads.kernel_scale * (head_s + sampler_s + gather_s)

    def _all_reduce(self, values: int) -> Any:
        ways = self.gpu.tensor_parallel
        if ways == 1:
            return 0.0
        if measured := self.profile.curves.get(f"all_reduce_{ways}"):
            return measured(values)
        hops = 2 * (ways - 1)  # around a ring, twice
        sending_s = values * BYTES_PER_VALUE / ways / (self.gpu.link_gb_per_s * GB)
        return hops * (self.gpu.link_latency_s + sending_s)
