"""Rotary position embeddings (RoPE): a config's settings, and the table that the kernels read."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from research.errors import InputError


def rope_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `rope_type`, `rope_theta` and the type's own keys, or refuses what cannot run."""
    # Older configs have `rope_theta` and `rope_scaling`, and newer ones `rope_parameters`.
    rope = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    rope.setdefault("rope_theta", config.get("rope_theta", 10000.0))
    rope.setdefault("rope_type", rope.get("type", "default"))
    if rope["rope_type"] not in ("default", "linear", "llama3"):
        raise InputError(
            f"the engine cannot run RoPE scaling of type {rope['rope_type']!r}; "
            "it runs default, linear and llama3"
        )
    if rope.get("partial_rotary_factor", 1) != 1:
        raise InputError("the engine cannot run a model with a partial_rotary_factor")
    return rope


def rope_table(config: Mapping[str, Any], positions: int, head_dim: int) -> Tensor:
    """Returns (positions, head size): each position's cosines, then its sines."""
    frequencies = _frequencies(rope_settings(config), head_dim)
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def _frequencies(rope: Mapping[str, Any], head_dim: int) -> Tensor:
    exponents = torch.arange(0, head_dim, 2).float() / head_dim
    frequencies: Tensor = 1.0 / rope["rope_theta"] ** exponents
    if rope["rope_type"] == "default":
        return frequencies
    slowed: Tensor = frequencies / rope["factor"]
    if rope["rope_type"] == "linear":
        return slowed
    # Llama 3 slows the waves that turn only a few times in the original context, and leaves the
    # fast ones.
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    kept = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
    return torch.lerp(slowed, frequencies, kept.clamp(0, 1))
