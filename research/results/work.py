"""What a run's steps did, and how much of their devices' peak that used."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from research.models.layers import Experts
from research.models.precision import BF16, KV_BYTES
from research.models.shape import ModelShape
from research.results.distributions import ratio
from research.results.history import History, Table
from research.results.tables import contexts_after
from research.results.window import Window


@dataclass(frozen=True)
class Peak:
    """The most that a replica's devices can do together."""

    flops_per_s: float
    bytes_per_s: float
    weight_bytes: int = 2  # of one value
    kv_bytes: int = 2

    @property
    def weight_scale(self) -> float:
        """The engine may keep a 16-bit model's weights and KV in 32 bits."""
        return self.weight_bytes / BF16.bytes_per_weight

    @property
    def kv_scale(self) -> float:
        return self.kv_bytes / KV_BYTES["bf16"]


class Work:
    """What the steps of one window add up to. `steps` and `busy_s` are for each replica."""

    def __init__(
        self, history: History, window: Window, model: ModelShape | None, peak: Peak | None
    ) -> None:
        self._model = model
        self._peak = peak
        self.steps = np.zeros(history.replicas)
        self.busy_s = np.zeros(history.replicas)
        self.computed = 0
        self.padding = 0
        self._flops = 0.0
        self._bytes = 0.0
        for plans in history.plans_in(window):
            self._add(plans)

    def utilization(self, span_s: float) -> dict[str, float | None]:
        available_s = span_s * len(self.busy_s)
        busy = ratio(float(self.busy_s.sum()), available_s)
        if self._model is None or self._peak is None:
            return {"busy": busy, "compute": None, "bandwidth": None}
        return {
            "busy": busy,
            "compute": ratio(self._flops / self._peak.flops_per_s, available_s),
            "bandwidth": ratio(self._bytes / self._peak.bytes_per_s, available_s),
        }

    def _add(self, plans: Table) -> None:
        steps = plans["steps"]
        self.steps += np.bincount(plans["replica"], steps, len(self.steps))
        self.busy_s += np.bincount(plans["replica"], plans["busy_s"], len(self.busy_s))
        self.computed += int((plans["prefill_tokens"] + plans["decode_tokens"]) @ steps)
        self.padding += int(plans["padding_tokens"] @ steps)
        if self._model and self._peak:
            # A plan's contexts grow evenly, so its average step stands for all of them.
            average = plans | contexts_after(plans, plans["skipped"] + (steps - 1) / 2)
            step_flops, step_bytes = useful_work(average, self._model, self._peak)
            self._flops += float((step_flops * steps).sum())
            self._bytes += float((step_bytes * steps).sum())


def useful_work(steps: Table, model: ModelShape, peak: Peak) -> tuple[NDArray[Any], NDArray[Any]]:
    """The FLOPs and the bytes that each step could not do without. Padding is left out."""
    tokens = steps["prefill_tokens"] + steps["decode_tokens"]
    logits = steps["logits"]
    real_share = tokens / np.maximum(tokens + steps["padding_tokens"], 1)
    rows = np.maximum(steps["running"], 1)
    head_weights = float(model.vocab * model.hidden)
    multiply_adds = float(model.active_layer_weights) * tokens + head_weights * logits

    weight_bytes = np.where(logits > 0, head_weights * BF16.bytes_per_weight, 0.0)
    for group in model.groups:
        read = group.weight_bytes
        if isinstance(group, Experts):
            read -= group.routed * group.expert.weight_bytes * group.untouched_share(tokens)
        weight_bytes += np.where(tokens > 0, float(group.count) * read, 0.0)

    kv_values = np.zeros(len(tokens))
    for attention in model.attention:
        # Only the sums over a step's requests are known, so a window is applied to their mean.
        window = float(attention.window or np.inf)
        pairs = np.minimum(steps["attention_pairs"] * real_share, np.maximum(tokens, 1) * window)
        context = np.minimum(steps["context_tokens"] * real_share, rows * window + tokens)
        heads = attention.kernel_heads
        # There are two products for each pair of a query and a key.
        multiply_adds += 2.0 * attention.count * heads.queries * heads.dim * pairs
        kv_values += float(attention.count * attention.kv_values) * context
    kv_bytes = kv_values * KV_BYTES[model.kv_type] * peak.kv_scale
    state_bytes = 2.0 * model.state_bytes * steps["running"]  # read, and written back
    return 2 * multiply_adds, weight_bytes * peak.weight_scale + kv_bytes + state_bytes
