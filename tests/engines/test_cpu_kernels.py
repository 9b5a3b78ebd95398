"""The simd kernels' tiles and threads."""

import math
import re
import weakref
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import torch

from engines.kernels.cpu import SimdKernels, attention, gemm, pages, sharing
from engines.kernels.cpu.simd import CACHE_LINE_BYTES, INSTRUCTION_SET, PANEL, ROWS, UNROLL
from engines.kernels.reference import Kernels
from engines.shape import DenseShape
from tests.engines.support import inputs_of

CONTEXT = 75


def both_kernels(heads=2, kv_heads=1, head_dim=8, block_size=16):
    """Returns the simd kernels and the reference."""
    shape = DenseShape(
        layers=1,
        hidden=8,
        mlp=8,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab=9,
        context_tokens=CONTEXT,
    )
    reference = Kernels(shape, block_size, torch.device("cpu"), torch.float32)
    return SimdKernels(shape, block_size), reference


def assert_close(got, want):
    torch.testing.assert_close(got, want, atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("inputs", [5 * UNROLL, 5 * UNROLL + 1])
def test_tiles_of_every_height_whole_and_ragged(stored, inputs):
    torch.manual_seed(0)
    simd, reference = both_kernels()
    weight = torch.randn(2 * PANEL + 3, inputs).to(stored).float()
    weight[-1] = weight[0]
    packed = simd.matrix(weight)
    x = torch.randn(2 * ROWS + 1, inputs)
    everything = simd.linear(x, packed)
    assert_close(everything, reference.linear(x, weight))
    assert torch.equal(
        everything[:, -1], everything[:, 0]
    )  # a ragged tile sums as a whole one does
    for rows in range(1, len(x)):
        assert torch.equal(simd.linear(x[:rows], packed), everything[:rows])


@pytest.mark.parametrize("threads", [1, 3, 50])
def test_a_product_in_several_bands_is_the_same_however_it_is_shared(threads):
    torch.manual_seed(0)
    simd, reference = both_kernels()
    inputs = 2048
    weight = torch.randn(7 * PANEL, inputs) / inputs**0.5
    x = torch.randn(2 * gemm.CACHED_VALUES // inputs + 1, inputs)
    packed = simd.matrix(weight)
    out = torch.full((len(x), len(weight)), torch.nan)
    gemm.gemm(x.numpy(), packed.panels, out.numpy(), threads)
    assert_close(out, reference.linear(x, weight))
    assert torch.equal(out, simd.linear(x, packed))


def attend_in_chunks(kernels, qkv, chunk):
    """Returns the attention of one request, whose blocks lie backwards in a pool of NaN."""
    shape = kernels.shape
    blocks = math.ceil(len(qkv) / kernels.block_size)
    table = list(reversed(range(blocks)))
    cache = torch.full((2, blocks, shape.kv_heads, kernels.block_size, shape.head_dim), torch.nan)
    outputs = []
    for start in range(0, len(qkv), chunk):
        part = qkv[start : start + chunk].clone()
        inputs = inputs_of(kernels, [len(part)], [start], [table])
        kernels.rotate_and_store(part, cache, inputs, rope=None, norms=None)
        outputs.append(kernels.attention(part, cache, inputs))
    return torch.cat(outputs)


@pytest.mark.parametrize(
    "heads, kv_heads, head_dim, block_size", [(9, 3, 64, 16), (2, 2, 40, 24), (7, 1, 10, 3)]
)
def test_attention_is_the_same_to_the_bit_in_any_chunks(heads, kv_heads, head_dim, block_size):
    torch.manual_seed(0)
    simd, reference = both_kernels(heads, kv_heads, head_dim, block_size)
    qkv = torch.randn(CONTEXT, (heads + 2 * kv_heads) * head_dim)
    whole = attend_in_chunks(simd, qkv, CONTEXT)
    assert_close(whole, attend_in_chunks(reference, qkv, CONTEXT))
    for chunk in range(1, ROWS + 2):
        assert torch.equal(attend_in_chunks(simd, qkv, chunk), whole)


@numba.njit(nogil=True)
def take_all(shares, thread):
    taken = [sharing.take(shares, thread)]
    while taken[-1] != sharing.NO_ITEM:
        taken.append(sharing.take(shares, thread))
    return taken[:-1]


def test_a_thread_takes_its_own_items_and_then_the_others():
    assert take_all(sharing.divide(7, 3), 1) == [2, 3, 4, 5, 6, 0, 1]


@pytest.mark.parametrize("items", [0, 3, 1_000_000])
def test_each_item_is_taken_once(items):
    threads = 4
    shares = sharing.divide(items, threads)
    with ThreadPoolExecutor(threads) as pool:
        taken = pool.map(take_all, [shares] * threads, range(threads))
    assert sorted(item for part in taken for item in part) == list(range(items))


def test_weights_keep_their_values_across_slabs():
    memory = pages.HugePages()
    copies = [memory.copy(np.full(pages.LARGEST_IN_SLAB - 99, n, np.uint8)) for n in range(6)]
    for n, copy in enumerate(copies):
        assert copy.ctypes.data % CACHE_LINE_BYTES == 0
        assert copy.min() == copy.max() == n


def test_a_large_weight_is_freed_while_the_kernels_live():
    memory = pages.HugePages()
    allocation = weakref.ref(memory.copy(np.zeros(pages.SLAB_BYTES, np.uint8)).base)
    assert allocation() is None


def inner_loops(kernel, *args):
    """Compiles a kernel afresh, and returns the x86 assembly of each loop that has no branch."""
    fresh = numba.njit(kernel.py_func)
    fresh.compile(tuple(numba.typeof(arg) for arg in args))
    (assembly,) = fresh.inspect_asm().values()
    loop = r"^(\.?LBB\w+):\n((?:\t[^j].*\n)+)\tj\w+\t\1$"
    return [body for _, body in re.findall(loop, assembly, re.MULTILINE)]


@pytest.mark.skipif(INSTRUCTION_SET not in ("AVX2", "AVX-512"), reason="it reads x86")
def test_the_unrolled_loops_keep_their_vectors_in_registers():
    """One value on the stack changes no result, and can halve the speed."""
    matrix = np.empty((1, 1), np.float32)
    cache = np.empty((1, 1, 1, 1, 1), np.float32)
    table = np.empty(1, np.int32)
    calls = [
        (attention._score, matrix, 1, cache, table, 0, 1, matrix),
        (attention._mix, matrix, 1, cache, table, 0, 1, matrix, table, 0),
    ]
    for dtype in (np.float32, np.uint32, np.uint16):
        panels = np.empty((1, 1, 1), dtype)
        calls.append((gemm._multiply_share, matrix, panels, matrix, sharing.divide(1, 1), 0))
    for call in calls:
        unrolled = [loop for loop in inner_loops(*call) if loop.count("vfmadd") > 2 * ROWS]
        assert unrolled
        for loop in unrolled:
            assert not re.search(r"\(%rsp\).*mm|mm.*\(%rsp\)", loop), loop
            if INSTRUCTION_SET == "AVX2":
                assert not re.search(r"zmm|ymm(1[6-9]|[23]\d)", loop), loop
