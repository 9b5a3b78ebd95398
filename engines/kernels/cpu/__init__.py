"""The tuned CPU path: float32 arithmetic in numba kernels."""

import os

import numba
import numpy as np
import torch
from torch import Tensor

from engines.kernels.cpu import attention, elementwise, gemm
from engines.kernels.reference import Inputs, Kernels, Norm
from research.model import ModelShape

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

    def matrix(self, weight: Tensor) -> gemm.Packed:
        packed = gemm.pack(weight, self._narrow)
        self.weight_bytes = max(self.weight_bytes, packed.value_bytes)
        return packed

    def table(self, weight: Tensor) -> Tensor:
        return weight  # rows are widened as they are looked up

    def linear(self, x: Tensor, weight: gemm.Packed, bias: Tensor | None = None) -> Tensor:
        out = torch.empty(x.shape[0], weight.outputs)
        gemm.gemm(x.contiguous().numpy(), weight.panels, out.numpy())
        return out if bias is None else out.add_(bias)

    def add_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        out = torch.empty_like(x)
        elementwise.add_norm(x.numpy(), residual.numpy(), norm.weight.numpy(), norm.eps, out.numpy())
        return out

    def silu_gate(self, x: Tensor) -> Tensor:
        out = torch.empty(x.shape[0], x.shape[1] // 2)
        elementwise.silu_gate(x.numpy(), out.numpy())
        return out

    def rotate_and_store(
        self, qkv: Tensor, cache: Tensor, inputs: Inputs, rope: Tensor | None, norms: tuple[Norm, Norm] | None
    ) -> None:
        shape = self.shape
        by_head = qkv.numpy().reshape(qkv.shape[0], -1, shape.head_dim)
        if norms:
            elementwise.norm_heads(by_head, 0, shape.heads, norms[0].weight.numpy(), norms[0].eps)
            elementwise.norm_heads(
                by_head, shape.heads, shape.heads + shape.kv_heads, norms[1].weight.numpy(), norms[1].eps
            )
        angles = _NO_ROPE if rope is None else rope.numpy()
        elementwise.rotate_and_store(by_head, cache.numpy(), inputs.positions.numpy(), inputs.slots.numpy(), angles)

    def attention(self, qkv: Tensor, cache: Tensor, inputs: Inputs) -> Tensor:
        by_head = qkv.shape[0], -1, self.shape.head_dim
        out = torch.empty(qkv.shape[0], self.shape.heads * self.shape.head_dim)
        queries, mixed = qkv.numpy().reshape(by_head), out.numpy().reshape(by_head)
        attention.attention(queries, cache.numpy(), inputs.work, inputs.tables.numpy(), mixed, self._threads)
        return out
