"""What a run's steps did, and how much of their devices' peak that used."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
    layer_weights = float(model.layer_weights)
    head_weights = float(model.vocab * model.hidden)

    # Attention has two products for each pair of a query and a key.
    per_pair = 2.0 * model.layers * model.heads * model.head_dim
    attention = per_pair * steps["attention_pairs"] * real_share
    multiply_adds = layer_weights * tokens + head_weights * logits + attention

    weights = np.where(tokens > 0, layer_weights, 0.0) + np.where(logits > 0, head_weights, 0.0)
    kv_values = steps["context_tokens"] * real_share * model.kv_values_per_token
    return 2 * multiply_adds, weights * peak.weight_bytes + kv_values * peak.kv_bytes
