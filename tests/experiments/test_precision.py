"""The benchmark's check of the engine's logits, with faults planted in the reference kernels."""

from dataclasses import replace

import pytest
import torch

from engines.kernels.reference import Kernels
from engines.models.checkpoint import Checkpoint
from engines.settings import EngineSettings
from experiments.benchmarks.precision import LENGTHS, measure_precision
from research import HeadwayError

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 256,
    "max_position_embeddings": 128,
}
ROTATE_AND_STORE = Kernels.rotate_and_store
SILU_GATE = Kernels.silu_gate


def measure(dtype):
    checkpoint = Checkpoint("tiny", CONFIG, random_weights=True)
    settings = EngineSettings(device="cpu", kernels="reference", dtype=dtype)
    return measure_precision(checkpoint, settings, block_size=16, seed=0)


def rotate_decodes_a_position_early(kernels, qkv, cache, inputs, rope, norms):
    if len(qkv) == len(LENGTHS):
        inputs = replace(inputs, positions=inputs.positions - 1)
    ROTATE_AND_STORE(kernels, qkv, cache, inputs, rope, norms)


def gate_with_gelu(kernels, x):
    gate, up = x.chunk(2, dim=-1)
    return torch.nn.functional.gelu(gate) * up


def spoil_one_token(kernels, x):
    out = SILU_GATE(kernels, x)
    if len(x) > 300:  # only the first step has so many
        out[50] *= 0.75
    return out


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_right_kernels_pass(dtype):
    measure(dtype).require_right()


@pytest.mark.parametrize(
    "operation, fault, where",
    [
        ("rotate_and_store", rotate_decodes_a_position_early, "in decodes"),
        ("silu_gate", gate_with_gelu, "in first chunks"),
        ("silu_gate", spoil_one_token, "at worst"),
    ],
)
def test_a_fault_of_under_15_percent_is_caught_in_bfloat16(monkeypatch, operation, fault, where):
    monkeypatch.setattr(Kernels, operation, fault)
    precision = measure("bfloat16")
    # The two are no further from each other than the sum of their errors.
    own_error = precision.transformers.worst
    assert (precision.ours.worst + own_error) / (1 - own_error) < 0.15
    with pytest.raises(HeadwayError, match=where):
        precision.require_right()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_logits_that_are_not_numbers_are_caught(monkeypatch, dtype):
    monkeypatch.setattr(Kernels, "silu_gate", lambda *args: SILU_GATE(*args) * torch.nan)
    with pytest.raises(HeadwayError, match="by nan"):
        measure(dtype).require_right()
