"""Every operation that the models need, in plain PyTorch.

The tuned kernels are subclasses of `Kernels`, and are tested against it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from engines.kernels import sampling
from engines.kernels.batch import Batch, Ints
from engines.shape import DenseShape


@dataclass
class DeviceBatch:
    """A `Batch` on the device."""

    token_ids: Tensor
    handles: Tensor
    positions: Tensor
    logit_tokens: Tensor
    logit_handles: Tensor
    logit_positions: Tensor
    rows: Any  # in the form that this implementation's attention wants


@dataclass
class Inputs:
    """What a forward pass reads: a batch, with what the device knows of its requests."""

    token_ids: Tensor
    positions: Tensor
    slots: Tensor  # where each token's KV goes: block * block_size + offset
    tables: Tensor  # the block tables, end to end
    rows: Any


@dataclass(frozen=True)
class Norm:
    """The parameters of an RMS norm."""

    weight: Tensor
    eps: float


class HeadNorms(NamedTuple):
    """The norms that some models apply to each head, before RoPE."""

    query: Norm
    key: Norm


class Kernels:
    """The operations of a forward pass, for one model on one device.

    Activations have a row for each token. A row of `qkv` holds the token's query heads, then its
    key heads, then its value heads. A layer's `cache` is (2, blocks, KV heads, block size, head
    size): the keys, then the values.
    """

    name = "reference"

    def __init__(
        self, shape: DenseShape, block_size: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.shape = shape
        self.block_size = block_size
        self.device = device
        self.dtype = dtype
        self.weight_bytes = dtype.itemsize  # of one value, in the widest matrix as stored

    @property
    def variant(self) -> str:
        """What else decides these kernels' speed and rounding, for the results."""
        return ""

    def vector(self, values: Tensor) -> Tensor:
        """Returns a copy of a bias or a norm's weight, on the device and in its dtype."""
        return values.to(self.device, self.dtype, copy=True)

    def matrix(self, weight: Tensor) -> Any:
        """Prepares a weight of (outputs, inputs) for `linear`."""
        return weight.to(self.device, self.dtype).contiguous()

    def table(self, weight: Tensor) -> Tensor:
        """Prepares an embedding table. Convert the rows that you look up to `dtype`."""
        return weight.to(self.device, self.dtype)

    def race_cudnn(self, timed: Callable[[Callable[[], object]], float]) -> None:
        """Lets cuDNN take over what it does sooner, if anything. `timed` gives a call's seconds."""

    def load(self, batch: Batch) -> DeviceBatch:
        """Puts a batch on the device."""

        def put(values: Ints) -> Tensor:
            return torch.from_numpy(values).to(self.device)

        return DeviceBatch(
            token_ids=put(batch.token_ids),
            handles=put(batch.handles),
            positions=put(batch.positions),
            logit_tokens=put(batch.logit_tokens),
            logit_handles=put(batch.logit_handles),
            logit_positions=put(batch.logit_positions),
            rows=batch.rows,
        )

    def linear(self, x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
        """Returns x @ weight.T + bias, for a weight that `matrix` has prepared."""
        return F.linear(x, weight, bias)

    def add_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        """Adds `x` to `residual` in place, and returns the sum's RMS norm."""
        return _rms_norm(residual.add_(x), norm)

    def silu_gate(self, x: Tensor) -> Tensor:
        """Returns the SiLU of each row's first half, times its second half."""
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up

    def rotate_and_store(
        self,
        qkv: Tensor,
        cache: Tensor,
        inputs: Inputs,
        rope: Tensor | None,
        norms: HeadNorms | None,
    ) -> None:
        """Applies any norms and RoPE to the queries and keys, and caches the keys and values.

        The queries change in place. `rope` is (positions, head size): the cosines, then the sines.
        """
        queries, keys, values = self._split_heads(qkv)
        if norms:
            queries.copy_(_rms_norm(queries, norms.query))
            keys.copy_(_rms_norm(keys, norms.key))
        if rope is not None:
            cos, sin = rope[inputs.positions, None].chunk(2, dim=-1)
            queries.copy_(_rotate(queries, cos, sin))
            keys.copy_(_rotate(keys, cos, sin))
        key_cache, value_cache = cache
        block = inputs.slots // self.block_size
        offset = inputs.slots % self.block_size
        key_cache[block, :, offset] = keys
        value_cache[block, :, offset] = values

    def attention(self, qkv: Tensor, cache: Tensor, inputs: Inputs) -> Tensor:
        """Each request's queries attend to its own context, gathered through its block table.

        Call `rotate_and_store` first. The result is (tokens, heads * head size).
        """
        queries, _, _ = self._split_heads(qkv)
        out = torch.empty(queries.shape, dtype=self.dtype, device=self.device)
        for first, count, start, table in inputs.rows.tolist():
            tokens = slice(first, first + count)
            length = start + count
            keys, values = self._context(cache, inputs.tables[table:], length)[:, None]
            positions = torch.arange(length, device=self.device)
            visible = positions <= positions[start:, None]
            by_head = queries[None, tokens].transpose(1, 2)
            mixed = F.scaled_dot_product_attention(by_head, keys, values, visible, enable_gqa=True)
            out[tokens] = mixed.squeeze(0).transpose(0, 1)
        return out.flatten(1)

    def sample(self, logits: Tensor, draws: sampling.Draws) -> Tensor:
        """Returns a token id for each row of logits, as int32."""
        return sampling.sample(logits, draws)

    def _context(self, cache: Tensor, table: Tensor, length: int) -> Tensor:
        """Gathers a request's keys and values, as (2, KV heads, positions, head size)."""
        blocks = table[: math.ceil(length / self.block_size)]
        slots = cache[:, blocks].transpose(1, 2).flatten(2, 3)
        # Cut the unwritten slots off instead of masking them: they may hold NaN, and NaN times
        # zero is NaN.
        return slots[:, :, :length]

    def _split_heads(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """Returns views of the queries, keys and values, each (tokens, heads, head size)."""
        shape = self.shape
        by_head = qkv.unflatten(1, (-1, shape.head_dim))
        return tuple(by_head.split_with_sizes([shape.heads, shape.kv_heads, shape.kv_heads], dim=1))


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    wide = x.float()
    mean_square = wide.pow(2).mean(dim=-1, keepdim=True)
    normed = wide * torch.rsqrt(mean_square + norm.eps)
    return norm.weight * normed.to(x.dtype)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
