"""The tuned CPU path: float32 arithmetic in numba kernels."""

import os
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engines.kernels.cpu import attention, elementwise, gemm
from engines.kernels.reference import Inputs, Kernels, Norm
from research.models.shape import ModelShape

if "NUMBA_THREADING_LAYER" not in os.environ:
    # With OpenMP, numba shares torch's threads; another layer's would fight them for the cores.
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]

_NO_ROPE = np.empty((0, 0), np.float32)


class SimdKernels(Kernels):
    name = "simd"

    def __init__(self, shape: ModelShape, block_size: int, narrow_weights: bool = True) -> None:
        super().__init__(shape, block_size, torch.device("cpu"), torch.float32)
        self._narrow = narrow_weights
        self.weight_bytes = 2
        self._threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self._threads)
        torch.set_num_threads(
            self._threads
        )  # numba's first use sets OpenMP's count, which torch reads, to every core

    def matrix(self, weight: Tensor) -> gemm.Packed:
        packed = gemm.pack(weight, self._narrow)
        self.weight_bytes = max(self.weight_bytes, packed.value_bytes)
        return packed

    def table(self, weight: Tensor) -> Tensor:
        return weight  # rows are widened as they are looked up

    def linear(self, x: Tensor, weight: gemm.Packed, bias: Tensor | None = None) -> Tensor:
        rows = _array(x)
        out = np.empty((len(rows), weight.outputs), np.float32)
        gemm.gemm(np.ascontiguousarray(rows), weight.panels, out)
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
        norms: tuple[Norm, Norm] | None,
    ) -> None:
        heads, by_head = self.shape.heads, self._by_head(_array(qkv))
        if norms:
            elementwise.norm_heads(by_head, 0, heads, _array(norms[0].weight), norms[0].eps)
            elementwise.norm_heads(
                by_head, heads, heads + self.shape.kv_heads, _array(norms[1].weight), norms[1].eps
            )
        angles = _NO_ROPE if rope is None else _array(rope)
        elementwise.rotate_and_store(
            by_head, _array(cache), _array(inputs.positions), _array(inputs.slots), angles
        )

    def attention(self, qkv: Tensor, cache: Tensor, inputs: Inputs) -> Tensor:
        by_head = self._by_head(_array(qkv))
        out = np.empty((len(by_head), self.shape.heads * self.shape.head_dim), np.float32)
        attention.attention(
            by_head,
            _array(cache),
            inputs.work,
            _array(inputs.tables),
            self._by_head(out),
            self._threads,
        )
        return _tensor(out)

    def _by_head(self, values: NDArray[Any]) -> NDArray[Any]:
        return values.reshape(len(values), -1, self.shape.head_dim)


# Each GEMM pushes torch's code out of the cache, which makes calls into torch slow. So a tensor remembers its array.


def _tensor(values: NDArray[Any]) -> Tensor:
    tensor = torch.from_numpy(values)
    vars(tensor)["array"] = values
    return tensor


def _array(tensor: Tensor) -> NDArray[Any]:
    if (values := vars(tensor).get("array")) is None:
        values = vars(tensor)["array"] = (
            tensor.detach().numpy()
        )  # detached, or the two would keep each other alive
    return values
