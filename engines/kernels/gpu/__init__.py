"""The GPU path: Triton kernels around cuBLAS's matrix products."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor
from triton import next_power_of_2

from engines.executor.batch import Batch, Ints
from engines.kernels.gpu import attention, elementwise
from engines.kernels.reference import Inputs, Kernels, Norm
from research.errors import InputError
from research.models.shape import ModelShape

SPLIT_CHOICES = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int
    warps: int
    stages: int


class TritonKernels(Kernels):
    """Attention runs in two launches: narrow tiles for decodes and drafts, and wide ones for prompt chunks."""

    name = "triton"

    def __init__(
        self, shape: ModelShape, block_size: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(shape, block_size, device, dtype)
        if device.type != "cuda" and not triton.knobs.runtime.interpret:
            raise InputError("backend.kernels=triton needs a CUDA device")
        if shape.head_dim % 2 or shape.head_dim > 256:
            raise InputError(
                f"triton needs an even head size up to 256, not {shape.head_dim}; set backend.kernels=reference"
            )
        self._processors = (
            torch.cuda.get_device_properties(device).multi_processor_count
            if device.type == "cuda"
            else 4
        )
        self._group = group = shape.heads // shape.kv_heads
        self._block_d = max(16, next_power_of_2(shape.head_dim))
        self._heads_args = {"KV_HEADS": shape.kv_heads, "GROUP": group, "DIM": shape.head_dim}
        # Tiles shrink as heads grow, to stay within the 99 KB of shared memory of the smallest recent GPUs.
        head_bytes, least_rows = self._block_d * dtype.itemsize, max(16, next_power_of_2(group))
        if (
            dtype == torch.float32
        ):  # exact products do not use the tensor cores, and need many more registers
            self.narrow = self.wide = Tiling(least_rows, 16, 8, 2)
        else:
            keys = 64 if head_bytes <= 256 else 32
            self.narrow = Tiling(least_rows, keys, 4, 3)
            self.wide = Tiling(max(least_rows, 128 if head_bytes <= 256 else 64), keys, 8, 3)

    def tiles(self, rows: Ints) -> tuple[Ints, Ints]:
        """The narrow tiles and the wide ones."""
        is_narrow = rows[:, 1] <= self.narrow.rows // self._group
        if is_narrow.all():
            return rows, rows[:0]
        size = self.wide.rows // self._group
        wide = [
            (first + done, min(size, count - done), start + done, table)
            for first, count, start, table in rows[~is_narrow].tolist()
            for done in range(0, count, size)
        ]
        return rows[is_narrow], np.array(
            sorted(wide, key=lambda tile: -tile[2]), np.int32
        )  # longest first

    def most_wide_tiles(self, tokens: int) -> int:
        return tokens // (self.narrow.rows // self._group + 1) + tokens // (
            self.wide.rows // self._group
        )

    def load(self, batch: Batch) -> Inputs:
        parts = self.parts(batch)
        edges = self.layout([len(values) for values in parts])
        return self.view(
            self.stage(parts, edges).to(self.device, non_blocking=True), edges, len(batch.token_ids)
        )

    def parts(self, batch: Batch) -> list[Ints]:
        narrow, wide = self.tiles(batch.rows)
        return [
            batch.token_ids,
            batch.positions,
            batch.slots,
            narrow.ravel(),
            wide.ravel(),
            batch.tables,
        ]

    def stage(self, parts: list[Ints], edges: list[int]) -> Tensor:
        """Writes a batch into pinned memory. What lies between its parts is token 0, stored nowhere, in empty tiles."""
        staged = torch.empty(
            edges[-2] + len(parts[-1]), dtype=torch.int32, pin_memory=self.device.type == "cuda"
        )
        values = staged.numpy()
        values[: edges[-2]] = 0
        values[edges[2] : edges[3]] = -1
        for edge, part in zip(edges, parts, strict=False):
            values[edge : edge + len(part)] = part
        return staged

    @staticmethod
    def layout(sizes: list[int]) -> list[int]:
        """A batch travels as one buffer. Its parts start on 16 bytes, or Triton would compile each kernel again."""
        return [0, *accumulate(-(-size // 4) * 4 for size in sizes)]

    @staticmethod
    def view(buffer: Tensor, edges: list[int], tokens: int) -> Inputs:
        token_ids, positions, slots, narrow, wide, tables = (
            buffer[start:end] for start, end in pairwise(edges)
        )
        return Inputs(
            token_ids[:tokens], positions[:tokens], slots[:tokens], tables, (narrow, wide)
        )

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        kernel[grid](*args, **options)

    def add_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        out, (tokens, width) = torch.empty_like(x), x.shape
        block = next_power_of_2(width)
        warps = min(max(block // 512, 1), 16)
        self.launch(
            elementwise.add_norm,
            (tokens,),
            x,
            residual,
            norm.weight,
            out,
            norm.eps,
            WIDTH=width,
            BLOCK=block,
            num_warps=warps,
        )
        return out

    def silu_gate(self, x: Tensor) -> Tensor:
        tokens, width = x.shape[0], x.shape[1] // 2
        out = x.new_empty(tokens, width)
        self.launch(
            elementwise.silu_gate, (tokens, -(-width // 1024)), x, out, WIDTH=width, BLOCK=1024
        )
        return out

    def rotate_and_store(
        self,
        qkv: Tensor,
        cache: Tensor,
        inputs: Inputs,
        rope: Tensor | None,
        norms: tuple[Norm, Norm] | None,
    ) -> None:
        query_norm, key_norm = norms or (
            Norm(qkv, 0.0),
            Norm(qkv, 0.0),
        )  # any pointer will do for what is not read
        self.launch(
            elementwise.rotate_and_store,
            (qkv.shape[0], self.shape.kv_heads),
            *(
                qkv,
                cache[0],
                cache[1],
                inputs.positions,
                inputs.slots,
                qkv if rope is None else rope,
            ),
            *(query_norm.weight, key_norm.weight, key_norm.eps),
            **self._heads_args,
            PAGE=self.block_size,
            BLOCK_GROUP=next_power_of_2(self._group),
            BLOCK_HALF=self._block_d // 2,
            NORM=norms is not None,
            ROPE=rope is not None,
            num_warps=1,
        )

    def attention(self, qkv: Tensor, cache: Tensor, inputs: Inputs) -> Tensor:
        out = qkv.new_empty(qkv.shape[0], self.shape.heads * self.shape.head_dim)
        narrow, wide = inputs.work
        if programs := len(narrow) // 4 * self.shape.kv_heads:
            splits = next(
                (n for n in SPLIT_CHOICES if programs * n >= 2 * self._processors),
                SPLIT_CHOICES[-1],
            )
            self.attend(qkv, cache, narrow, inputs.tables, out, self.narrow, splits)
        if len(wide):
            self.attend(qkv, cache, wide, inputs.tables, out, self.wide, 1)
        return out

    def attend(
        self,
        qkv: Tensor,
        cache: Tensor,
        tiles: Tensor,
        tables: Tensor,
        out: Tensor,
        tiling: Tiling,
        splits: int,
    ) -> None:
        programs = len(tiles) // 4 * self.shape.kv_heads
        parts = log_totals = out
        if splits > 1:
            log_totals = torch.empty(programs * tiling.rows * splits, device=self.device)
            parts = torch.empty(len(log_totals), self.shape.head_dim, device=self.device)
        sizes = self._heads_args | {
            "BLOCK_M": tiling.rows,
            "BLOCK_D": self._block_d,
            "SPLITS": splits,
        }
        self.launch(
            attention.attend,
            (programs, splits),
            *(qkv, cache[0], cache[1], tiles, tables, out, parts, log_totals),
            **sizes,
            PAGE=self.block_size,
            BLOCK_N=tiling.keys,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        if splits > 1:
            self.launch(
                attention.combine,
                (programs, tiling.rows),
                tiles,
                parts,
                log_totals,
                out,
                **sizes,
                num_warps=2,
            )
