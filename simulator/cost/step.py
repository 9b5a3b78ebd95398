"""How long a step takes: its kernels, the traffic between GPUs, and the host's overheads."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import repeat
from operator import rshift
from typing import Any, NamedTuple, Protocol

from research.clock import NS_PER_S, to_ns
from research.costs import Costs, Shape, shape_after
from research.models.layers import Matrix, Recurrent
from research.models.shape import ModelShape
from research.settings import Duration, NonNegative
from simulator.cost.attention import AttentionCosts, within
from simulator.cost.hardware import BYTES_PER_VALUE, GB, GPU
from simulator.cost.host import HostCost
from simulator.cost.operators import OperatorCosts
from simulator.cost.profile import Profile

# Decode steps are summed in whole ticks of 2**-20 ns, so that a run of them is an exact
# arithmetic progression.
TICK_BITS = 20
FULL_LOAD_TOKENS = 1024  # in a step. Up to there, the load rises in proportion


class Timing(Costs, Protocol):
    """What the simulator needs of a device."""

    def planning_ahead(self) -> "Timing":
        """The same for a scheduler that plans each step while the one before runs."""

    def repeats_ns(self, shape: Shape, steps: int) -> Iterable[int]:
        """The durations of a step and its repeats, each further on by the step's own tokens."""

    def frontend_s(self, prompt_tokens: int) -> float:
        """From a request's arrival until the scheduler has it."""

    def drafting_s(self, shape: Shape, drafts: int) -> float:
        """The time to propose this many tokens in a row."""


@dataclass(frozen=True, kw_only=True)
class ConstantCost:
    """Every step takes exactly `seconds`, and nothing else takes time."""

    seconds: Duration

    def planning_ahead(self) -> "ConstantCost":
        return self

    def step_s(self, shape: Shape) -> float:
        return self.seconds

    def repeats_ns(self, shape: Shape, steps: int) -> Iterable[int]:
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
    least: int  # what the host takes, if the GPU is quicker


class _AttentionCalls(NamedTuple):
    """The attention of one group of layers."""

    costs: AttentionCosts
    calls: int
    window: int | None


class CostModel:
    """The `Timing` of one model on one replica's GPUs, from their profile."""

    def __init__(
        self,
        profile: Profile,
        gpu: GPU,
        model: ModelShape,
        draft_cost: NonNegative = 0.0,
        *,
        plans_ahead: bool = False,
    ) -> None:
        """`draft_cost` is the time to draft one token, in decode steps of the model."""
        self.profile = profile
        self.gpu = gpu
        self._model = model
        self._part = gpu.part_of(model)
        self._operators = OperatorCosts(profile, gpu.speedup)
        self._overheads = profile.overheads
        self._layers = sum(group.count for group in model.groups)
        self._host = HostCost(profile.overheads, self._layers, plans_ahead=plans_ahead)
        self._draft_cost = draft_cost
        self._attention = []
        for group in self._part.attention:
            costs = AttentionCosts.of(profile, group, model.kv_type)
            self._attention.append(_AttentionCalls(costs, group.count, group.window))
        self._recurrent = [group for group in self._part.groups if isinstance(group, Recurrent)]
        self._dense_s = cache(self._dense)
        self._scale_of = cache(self._scale)
        self._head_s = cache(self._head)
        self._links_s = cache(self._links)
        self._decode_ticks = cache(self._decode_step_in_ticks)

    def planning_ahead(self) -> "CostModel":
        return CostModel(self.profile, self.gpu, self._model, self._draft_cost, plans_ahead=True)

    def step_s(self, shape: Shape) -> float:
        return self._steps_s(shape, 1)[0]

    def repeats_ns(self, shape: Shape, steps: int) -> Iterable[int]:
        chunks, decodes, context, longest, logits = shape
        if chunks:
            return [round(step_s * NS_PER_S) for step_s in self._steps_s(shape, steps)]
        base, per_context, per_longest, windowed, least = self._decode_ticks(decodes, logits)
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
        if first < least:
            ticks = map(max, ticks, repeat(least))
        return map(rshift, ticks, repeat(TICK_BITS))

    def kernels_s(self, shape: Shape) -> Any:
        """The sum of a step's kernels, each as if timed alone. It is linear in the curves."""
        return self._kernels_s(shape, shape.tokens, 1)[0]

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

    def _steps_s(self, shape: Shape, steps: int) -> list[float]:
        """A step and its repeats, which differ only in their kernels."""
        tokens = shape.tokens
        beside_s, apart_s = self._host.time(shape, tokens)
        scale = self._scale_of(tokens)
        links_s = self._links_s(tokens)
        steps_s = []
        for kernels_s in self._kernels_s(shape, tokens, steps):
            gpu_s = kernels_s * scale + links_s
            steps_s.append((gpu_s if gpu_s > beside_s else beside_s) + apart_s)
        return steps_s

    def _kernels_s(self, shape: Shape, tokens: int, steps: int) -> list[Any]:
        """Likewise, and those differ only in attention."""
        fixed_s = self._dense_s(tokens) + self._head_s(shape.logits)
        if self._recurrent:
            fixed_s = fixed_s + self._recurrences_s(shape.decodes, tokens - shape.decodes)
        sums = [fixed_s] * steps
        for costs, calls, window in self._attention:
            if window:
                shapes = [within(shape_after(shape, later), window) for later in range(steps)]
                calls_s = list(map(costs.seconds, shapes))
            else:
                calls_s = costs.repeats_s(shape, steps)
            for later, call_s in enumerate(calls_s):
                sums[later] = sums[later] + calls * call_s
        return sums

    def _scale(self, tokens: int) -> float:
        """Operators are timed in short bursts. A GPU that is kept at full load runs slower."""
        overheads = self._overheads
        load = min(1.0, tokens / FULL_LOAD_TOKENS)
        return overheads.kernel_scale * (1 + load * (overheads.full_load_scale - 1))

    def _decode_step_in_ticks(self, decodes: int, logits: int) -> _DecodeTicks:
        scale = self._scale(decodes)
        kernels_s = self._dense_s(decodes) + self._head_s(logits) + self._recurrences_s(decodes, 0)
        per_context_s = 0.0
        per_longest_s = 0.0
        windowed = []
        for costs, calls, window in self._attention:
            line = costs.decode_line(decodes)
            kernels_s += calls * (line.base + costs.call_s)
            context_s = scale * calls * line.per_context
            longest_s = scale * calls * line.per_longest
            if window:
                windowed.append((window, _ticks(context_s), _ticks(longest_s)))
            else:
                per_context_s += context_s
                per_longest_s += longest_s
        beside_s, apart_s = self._host.time(Shape(decodes=decodes), decodes)
        return _DecodeTicks(
            base=_ticks(scale * kernels_s + self._links_s(decodes) + apart_s),
            per_context=_ticks(per_context_s),
            per_longest=_ticks(per_longest_s),
            windowed=windowed,
            least=_ticks(beside_s + apart_s),
        )

    def _dense(self, tokens: int) -> Any:
        """The kernels that depend only on the number of tokens."""
        part = self._part
        embedding_s = self._operators.elementwise(tokens * 2 * part.hidden)
        last_norm_s = self._operators.elementwise(tokens * 4 * part.hidden)
        seconds = embedding_s + last_norm_s
        for group in part.groups:
            seconds = seconds + group.count * self._operators.layer(tokens, group)
        return seconds

    def _links(self, tokens: int) -> float:
        """An all-reduce follows the embedding, and each layer. Full load does not slow them."""
        calls = 1 + self._layers
        call_s: float = self._all_reduce(tokens * self._part.hidden)
        return calls * call_s * self._overheads.kernel_scale

    def _head(self, logits: int) -> Any:
        """The output head, and sampling."""
        if not logits:
            return 0.0
        part = self._part
        scores = logits * part.vocab * self.gpu.tensor_parallel
        head_s = self._operators.gemm(logits, Matrix(part.vocab, part.hidden))
        sampler_s = self._operators.sampler(scores)
        gather_s = self._all_reduce(scores) / 2  # an all-gather is half of an all-reduce
        return head_s + sampler_s + gather_s

    def _recurrences_s(self, decodes: int, chunk_tokens: int) -> Any:
        seconds = 0.0
        for group in self._recurrent:
            if decodes:
                seconds += group.count * self._operators.state_update(decodes, group)
            if chunk_tokens:
                seconds += group.count * self._operators.state_scan(chunk_tokens)
        return seconds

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
