"""The tuned CPU path: float32 arithmetic in numba kernels."""

import os
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engines.kernels.cpu import attention, elementwise, gemm, sampling
from engines.kernels.cpu.pages import HugePages
from engines.kernels.cpu.simd import INSTRUCTION_SET
from engines.kernels.reference import HeadNorms, Inputs, Kernels, Norm
from engines.kernels.sampling import Draws
from engines.shape import DenseShape

if "NUMBA_THREADING_LAYER" not in os.environ:
    # With OpenMP, numba shares torch's threads; another layer's would fight them for the cores.
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]

_NO_ROPE = np.empty((0, 0), np.float32)


class SimdKernels(Kernels):
    """With `narrow_weights`, a matrix is stored in 16 bits if that changes none of its values."""

    name = "simd"

    def __init__(self, shape: DenseShape, block_size: int, narrow_weights: bool = True) -> None:
        super().__init__(shape, block_size, torch.device("cpu"), torch.float32)
        self._narrow = narrow_weights
        self._memory = HugePages()
        self.weight_bytes = 2  # until a matrix needs more
        self._threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self._threads)
        # Numba's first use sets OpenMP's number of threads, which torch reads, to every core.
        torch.set_num_threads(self._threads)

    @property
    def variant(self) -> str:
        return INSTRUCTION_SET

    def matrix(self, weight: Tensor) -> gemm.Packed:
        packed = gemm.pack(weight, self._narrow, self._memory)
        self.weight_bytes = max(self.weight_bytes, packed.value_bytes)
        return packed

    def table(self, weight: Tensor) -> Tensor:
        return weight  # rows are widened as they are looked up

    def linear(self, x: Tensor, weight: gemm.Packed, bias: Tensor | None = None) -> Tensor:
        rows = _array(x)
        out = np.empty((len(rows), weight.outputs), np.float32)
        gemm.gemm(np.ascontiguousarray(rows), weight.panels, out, self._threads)
        if bias is not None:
            out += _array(bias)
        return _tensor(out)

    def add_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        out = np.empty_like(_array(x))
        elementwise.add_norm(_array(x), _array(residual), _array(norm.weight), norm.eps, out)
        return _tensor(out)

    def silu_gate(self, x: Tensor) -> Tensor:
        tokens, width = _array(x).shape
        out = np.empty((tokens, width // 2), np.float32)
        elementwise.silu_gate(_array(x), out)
        return _tensor(out)

    def rotate_and_store(
        self,
        qkv: Tensor,
        cache: Tensor,
        inputs: Inputs,
        rope: Tensor | None,
        norms: HeadNorms | None,
    ) -> None:
        by_head = self._by_head(_array(qkv))
        if norms:
            query, key = norms
            first_key = self.shape.heads
            first_value = first_key + self.shape.kv_heads
            elementwise.norm_heads(by_head, 0, first_key, _array(query.weight), query.eps)
            elementwise.norm_heads(by_head, first_key, first_value, _array(key.weight), key.eps)
        positions = _array(inputs.positions)
        slots = _array(inputs.slots)
        angles = _NO_ROPE if rope is None else _array(rope)
        elementwise.rotate_and_store(by_head, _array(cache), positions, slots, angles)

    def attention(self, qkv: Tensor, cache: Tensor, inputs: Inputs) -> Tensor:
        by_head = self._by_head(_array(qkv))
        tables = _array(inputs.tables)
        out = np.empty((len(by_head), self.shape.heads * self.shape.head_dim), np.float32)
        out_by_head = self._by_head(out)
        attention.attention(by_head, _array(cache), inputs.rows, tables, out_by_head, self._threads)
        return _tensor(out)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        return torch.from_numpy(sampling.sample(_array(logits), *(each.numpy() for each in draws)))

    def _by_head(self, values: NDArray[Any]) -> NDArray[Any]:
        return values.reshape(len(values), -1, self.shape.head_dim)


# Each GEMM pushes torch's code out of the cache, which makes calls into torch slow. So a tensor
# remembers the array that shares its memory.


def _tensor(values: NDArray[Any]) -> Tensor:
    tensor = torch.from_numpy(values)
    vars(tensor)["array"] = values
    return tensor


def _array(tensor: Tensor) -> NDArray[Any]:
    values: NDArray[Any] | None = vars(tensor).get("array")
    if values is None:
        values = tensor.detach().numpy()  # detached, or the two would keep each other alive
        vars(tensor)["array"] = values
    return values
