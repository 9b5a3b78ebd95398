"""The tuned kernels against the reference, and the reference's arithmetic against float64."""

import itertools
import math
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

from engines.executor.kv_cache import KVCache, PoolSizes
from engines.kernels import choose_kernels
from engines.kernels.batch import LAST_SAMPLED, Batch, Decodes, Row
from engines.kernels.reference import HeadNorms, Kernels, Norm
from engines.shape import DenseShape
from research.core import Copy
from tests.engines.support import GPU, inputs_of, needs_triton, settings

SHAPE = DenseShape(
    layers=1,
    hidden=70,
    mlp=1100,
    heads=6,
    kv_heads=2,
    head_dim=16,
    vocab=9,
    context_tokens=999,
)
# The interpreter has no bfloat16.
TRITON_DTYPES = ("float32", "float16", "bfloat16") if GPU else ("float32", "float16")
TUNED = [
    ("simd", "float32"),
    *(pytest.param("triton", dtype, marks=needs_triton) for dtype in TRITON_DTYPES),
]
TOLERANCE = {"float32": 2e-5, "float16": 1e-2, "bfloat16": 6e-2}


def assert_close(got, want, dtype="float32"):
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(got.float().cpu(), want.float(), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name, dtype", TUNED)
@pytest.mark.parametrize(
    "heads, kv_heads, head_dim, block_size",
    [(6, 2, 16, 16), (2, 2, 10, 3), (7, 1, 80, 1), (4, 1, 128, 40)],
)
def test_attention_over_scattered_blocks_in_a_pool_of_nan(
    name, dtype, heads, kv_heads, head_dim, block_size
):
    """No unwritten slot may be read: masking is not enough, since NaN times zero is NaN."""
    torch.manual_seed(0)
    shape = replace(SHAPE, heads=heads, kv_heads=kv_heads, head_dim=head_dim)
    tuned = choose_kernels(settings(name, dtype=dtype), shape, block_size, "")
    plain = Kernels(shape, block_size, torch.device("cpu"), torch.float32)
    blocks_each = math.ceil(150 / block_size)
    tables = torch.randperm(3 * blocks_each).reshape(3, blocks_each).tolist()
    angles = torch.rand(150, head_dim // 2) * 6
    rope = torch.cat([angles.cos(), angles.sin()], 1)
    scales = 1 + 0.2 * torch.randn(2, head_dim)
    caches = {}
    for kernels in (tuned, plain):
        (layer,) = KVCache(kernels, PoolSizes(3 * blocks_each)).layers
        caches[kernels] = layer.fill_(torch.nan)

    def attend(kernels, counts, qkv):
        inputs = inputs_of(kernels, counts, starts, tables)
        qkv = kernels.vector(qkv)
        norms = HeadNorms(*(Norm(kernels.vector(scale), 1e-6) for scale in scales))
        kernels.rotate_and_store(qkv, caches[kernels], inputs, rope.to(kernels.device), norms)
        return kernels.attention(qkv, caches[kernels], inputs)

    starts = [0, 0, 0]
    for counts in [(70, 1, 5), (1, 37, 2), (66, 1, 1), (1, 1, 1)]:
        qkv = torch.randn(sum(counts), (heads + 2 * kv_heads) * head_dim).to(tuned.dtype)
        assert_close(attend(tuned, counts, qkv), attend(plain, counts, qkv), dtype)
        starts = [start + count for start, count in zip(starts, counts, strict=True)]


@pytest.mark.parametrize("name, dtype", TUNED)
def test_norm_and_activation(name, dtype):
    torch.manual_seed(0)
    kernels = choose_kernels(settings(name, dtype=dtype), SHAPE, 16, "")

    def random(*size):
        """Values that the kernels' dtype holds exactly."""
        return torch.randn(size).to(kernels.dtype).double()

    x = random(5, 70)
    residual = random(5, 70)
    weight = random(70)
    updated = kernels.vector(residual)
    normed = kernels.add_norm(kernels.vector(x), updated, Norm(kernels.vector(weight), 1e-5))
    assert_close(updated, x + residual, dtype)
    assert_close(normed, F.rms_norm(x + residual, [70], weight, 1e-5), dtype)

    gate_up = random(3, 2200)
    gate_up[0, :4] = torch.tensor([-200.0, 200.0, -20.0, 0.0])
    gate, up = gate_up.chunk(2, dim=1)
    assert_close(kernels.silu_gate(kernels.vector(gate_up)), F.silu(gate) * up, dtype)


@pytest.mark.parametrize(
    "stored, value_bytes", [(torch.float32, 4), (torch.bfloat16, 2), (torch.float16, 2)]
)
def test_simd_gemm_is_exact_for_any_shape_and_narrows_only_what_loses_nothing(stored, value_bytes):
    from engines.kernels.cpu.simd import HAS_FLOAT16

    torch.manual_seed(0)
    kernels = choose_kernels(settings("simd"), SHAPE, 16, "")
    for outputs, inputs in [(1, 1), (33, 7), (100, 3000)]:
        weight = (torch.randn(outputs, inputs) / inputs**0.5).to(stored).float()
        packed = kernels.matrix(weight)
        x = torch.randn(100, inputs)
        everything = kernels.linear(x, packed)
        assert_close(everything, x.double() @ weight.double().T)
        for rows in range(1, 19):  # and a row's result is the same to the bit in any batch
            assert torch.equal(kernels.linear(x[:rows], packed), everything[:rows])
    assert packed.value_bytes == (4 if stored == torch.float16 and not HAS_FLOAT16 else value_bytes)


def test_simd_exp():
    from engines.kernels.cpu.elementwise import exp

    points = np.linspace(-80, 80, 4001, dtype=np.float32)
    np.testing.assert_allclose([exp(x) for x in points], np.exp(points.astype(float)), rtol=3e-7)


def test_swap_really_moves_blocks():
    kernels = choose_kernels(settings("reference"), replace(SHAPE, layers=3), 4, "")
    cache = KVCache(kernels, PoolSizes(blocks=200, swap_blocks=150))
    original = cache.on_device.normal_().clone()
    source = list(range(199, 99, -1))
    host = [*range(70, 150), *range(39, -1, -2)]
    target = list(range(100))
    cache.copy(Copy(True, source, host))
    cache.on_device.fill_(torch.nan)
    cache.copy(Copy(False, target, host))
    assert torch.equal(cache.on_device[:, :, target], original[:, :, source])
    assert cache.on_device[:, :, source].isnan().all()


def test_a_step_too_large_for_one_pass_is_cut_between_tokens():
    decodes = Decodes(handles=np.int32([3]), positions=np.int32([40]))
    rows = [Row([1, 2, 3, 4, 5], 7, 1, range(2, 5)), Row([6], 0, 2, range(1))]
    first, second = Batch.pack(rows, table_width=10, decodes=decodes).split(4)
    assert {name: values.tolist() for name, values in vars(first).items()} == {
        "token_ids": [LAST_SAMPLED, 1, 2, 3],
        "handles": [3, 1, 1, 1],
        "positions": [40, 7, 8, 9],
        "rows": [[0, 1, 40, 30], [1, 3, 7, 10]],
        "logit_tokens": [0, 3],
    }
    assert {name: values.tolist() for name, values in vars(second).items()} == {
        "token_ids": [4, 5, 6],
        "handles": [1, 1, 2],
        "positions": [10, 11, 0],
        "rows": [[0, 2, 10, 10], [2, 1, 0, 20]],
        "logit_tokens": [0, 1, 2],
    }


@needs_triton
@pytest.mark.parametrize("dtype", TRITON_DTYPES[1:])
def test_long_prompts_go_to_cudnn_only_where_it_wins_and_change_no_result(dtype, monkeypatch):
    """Without a GPU, torch's plain attention stands in for cuDNN's."""
    from engines.kernels.gpu import cudnn

    torch.manual_seed(0)
    monkeypatch.setattr(cudnn, "SIZES", (32, 64, 2000))
    tuned = choose_kernels(settings("triton", dtype=dtype), SHAPE, 16, "")
    if not GPU:
        tuned.race_cudnn(timed=lambda work: 1.0)
        assert tuned.cudnn_time_ratios == {}
        monkeypatch.setattr(cudnn, "BACKEND", SDPBackend.MATH)
    seconds = itertools.cycle([1.0, 2.0])  # cuDNN's, then ours
    tuned.race_cudnn(timed=lambda work: next(seconds))
    assert tuned.cudnn_time_ratios == {32: 0.5, 64: 0.5}
    assert tuned.variant == "cuDNN at 32/64 tokens"

    counts, starts = [1, 70, 32, 50, 20, 31], [70, 0, 0, 15, 50, 0]
    tables = torch.randperm(30).reshape(6, 5).tolist()
    cache = torch.randn(2, 30, 2, 16, 16).to(tuned.dtype)
    qkv = torch.randn(sum(counts), 10 * 16).to(tuned.dtype)
    inputs = inputs_of(tuned, counts, starts, tables)
    taken = [(square.start, square.size) for square in inputs.rows.squares]
    assert taken == [(0, 64), (0, 32), (15, 64)]
    plain = Kernels(SHAPE, 16, torch.device("cpu"), torch.float32)
    want = plain.attention(qkv.float(), cache.float(), inputs_of(plain, counts, starts, tables))
    assert_close(tuned.attention(tuned.vector(qkv), tuned.vector(cache), inputs), want, dtype)

    monkeypatch.setattr(cudnn, "attend", lambda queries, context: queries)
    tuned.race_cudnn(timed=lambda work: 1.0)
    assert tuned.cudnn_time_ratios == {}


@needs_triton
@pytest.mark.parametrize("architecture", [80, 90])
def test_triton_kernels_compile_within_shared_memory_and_without_spills(architecture):
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.engines.compile_kernels", str(architecture)]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
    compiled = {line.split()[0] for line in result.stdout.splitlines()}
    assert compiled == {"add_norm", "silu_gate", "rotate_and_store", "attend", "combine", "sample"}
