"""Every operation that the models need, in plain PyTorch. The tuned kernels are subclasses, tested against this."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engines.executor.batch import Batch
from research.models.shape import ModelShape


@dataclass
class Inputs:
    """A batch on the device."""

    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    tables: Tensor
    work: Any  # the rows, in the form that this implementation's attention wants


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    eps: float


class Kernels:
    """A layer's KV cache is (2, blocks, KV heads, block size, head size): keys, then values."""

    name = "reference"

    def __init__(
        self, shape: ModelShape, block_size: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.shape, self.block_size, self.device, self.dtype = shape, block_size, device, dtype
        self.weight_bytes = dtype.itemsize  # of the widest matrix as stored

    def vector(self, values: Tensor) -> Tensor:
        return values.to(self.device, self.dtype, copy=True)

    def matrix(self, weight: Tensor) -> Any:
        """Prepares a weight of (outputs, inputs) for `linear`."""
        return weight.to(self.device, self.dtype).contiguous()

    def table(self, weight: Tensor) -> Tensor:
        """Prepares an embedding table."""
        return weight.to(self.device, self.dtype)

    def load(self, batch: Batch) -> Inputs:
        arrays = batch.token_ids, batch.positions, batch.slots, batch.tables
        token_ids, positions, slots, tables = (
            torch.from_numpy(values).to(self.device) for values in arrays
        )
        return Inputs(token_ids, positions, slots, tables, batch.rows)

    def linear(self, x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
        return F.linear(x, weight, bias)

    def add_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        """Adds `x` to `residual` in place, and returns the sum's RMS norm."""
        return _rms_norm(residual.add_(x), norm)

    def silu_gate(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up

    def rotate_and_store(
        self,
        qkv: Tensor,
        cache: Tensor,
        inputs: Inputs,
        rope: Tensor | None,
        norms: tuple[Norm, Norm] | None,
    ) -> None:
        """Applies any per-head norms and RoPE to the queries, in place, and to the keys; then caches keys and values.

        `rope` is (positions, head size): the cosines, then the sines.
        """
        queries, keys, values = self._heads(qkv)
        for index, x in enumerate((queries, keys)):
            if norms:
                x.copy_(_rms_norm(x, norms[index]))
            if rope is not None:
                cos, sin = rope[inputs.positions, None].chunk(2, dim=-1)
                low, high = x.chunk(2, dim=-1)
                x.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1))
        block, offset = inputs.slots // self.block_size, inputs.slots % self.block_size
        cache[0][block, :, offset] = keys
        cache[1][block, :, offset] = values

    def attention(self, qkv: Tensor, cache: Tensor, inputs: Inputs) -> Tensor:
        """Each request's queries attend to its own context, gathered through its block table."""
        queries = self._heads(qkv)[0]
        out = torch.empty(queries.shape, dtype=self.dtype, device=self.device)
        for first, count, start, table in inputs.work.tolist():
            length = start + count
            blocks = inputs.tables[table : table + -(-length // self.block_size)]
            # Cut the unwritten slots off instead of masking them: they may hold NaN, and NaN times zero is NaN.
            keys, values = cache[:, blocks].transpose(1, 2).flatten(2, 3)[:, None, :, :length]
            position = torch.arange(length, device=self.device)
            own = queries[None, first : first + count].transpose(1, 2)
            mixed = F.scaled_dot_product_attention(
                own, keys, values, position <= position[start:, None], enable_gqa=True
            )
            out[first : first + count] = mixed[0].transpose(0, 1)
        return out.flatten(1)

    def _heads(self, qkv: Tensor) -> tuple[Tensor, ...]:
        shape = self.shape
        return tuple(
            qkv.unflatten(1, (-1, shape.head_dim)).split_with_sizes(
                [shape.heads, shape.kv_heads, shape.kv_heads], dim=1
            )
        )


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    wide = x.float()
    return norm.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + norm.eps)).to(
        x.dtype
    )
