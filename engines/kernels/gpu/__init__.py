"""The GPU path: Triton kernels around cuBLAS's matrix products."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor
from triton import next_power_of_2

from engines.kernels.batch import COUNT, ROW_FIELDS, START, Batch, Ints
from engines.kernels.gpu import attention, cudnn, elementwise, sampling
from engines.kernels.gpu.staging import Layout, Parts, Tiles
from engines.kernels.gpu.tiling import MIN_DOT_SIZE, Tiling, choose_tilings
from engines.kernels.reference import DeviceBatch, HeadNorms, Inputs, Kernels, Norm
from engines.kernels.sampling import Draws
from engines.shape import DenseShape
from research.errors import InputError

SPLIT_CHOICES = (1, 2, 4, 8, 16)  # how many programs may share one context
GATE_BLOCK = 1024  # columns for each program of `silu_gate`
SAMPLE_BLOCK = 4096  # logits that a program of `sample` takes at a time
INTERPRETER_PROCESSORS = 4  # stands in for a GPU's count of them


class TritonKernels(Kernels):
    """Attention takes two launches: narrow tiles for decodes and drafts, wide ones for prompts."""

    name = "triton"

    def __init__(
        self, shape: DenseShape, block_size: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(shape, block_size, device, dtype)
        if device.type != "cuda" and not triton.knobs.runtime.interpret:
            raise InputError("backend.kernels=triton needs a CUDA device")
        if shape.head_dim % 2 or shape.head_dim > 256:
            raise InputError(
                f"triton needs an even head size up to 256, not {shape.head_dim}; "
                "set backend.kernels=reference"
            )
        self._processors = INTERPRETER_PROCESSORS
        shared_bytes = 0
        if device.type == "cuda":
            properties = torch.cuda.get_device_properties(device)
            self._processors = properties.multi_processor_count
            shared_bytes = getattr(properties, "shared_memory_per_block_optin", 0)  # ROCm has none

        self._group = shape.heads // shape.kv_heads
        self._padded_dim = max(MIN_DOT_SIZE, next_power_of_2(shape.head_dim))
        self._head_sizes = {"KV_HEADS": shape.kv_heads, "GROUP": self._group, "DIM": shape.head_dim}
        self._narrow, self._wide = choose_tilings(
            self._group, self._padded_dim, dtype, shared_bytes
        )
        self._narrow_tokens = self._narrow.rows // self._group  # that one tile holds
        self._wide_tokens = self._wide.rows // self._group
        self.cudnn_time_ratios: dict[int, float] = {}  # over ours, by the size of a square

    @property
    def variant(self) -> str:
        sizes = [str(size) for size, ratio in self.cudnn_time_ratios.items() if ratio < 1]
        return f"cuDNN at {'/'.join(sizes)} tokens" if sizes else ""

    def race_cudnn(self, timed: Callable[[Callable[[], object]], float]) -> None:
        """It is timed at each of its sizes at which it runs and agrees with us."""
        sizes = [size for size in cudnn.SIZES if size <= self.shape.context_tokens]
        ratios = {}
        for size in sizes:
            ours, theirs = self._square_both_ways(size)
            if cudnn.agrees(theirs, ours):
                ratios[size] = timed(theirs) / timed(ours)
        self.cudnn_time_ratios = ratios

    def load(self, batch: Batch) -> DeviceBatch:
        squares, rows = cudnn.take_squares(batch.rows, self.cudnn_time_ratios)
        parts = self.parts(batch, rows)
        sizes = Parts(*map(len, parts))
        layout = Layout(sizes)
        buffer = layout.stage(parts, self.device).to(self.device, non_blocking=True)
        return layout.view(buffer, sizes, squares)

    def parts(self, batch: Batch, rows: Ints) -> Parts[Ints]:
        """Returns what the kernels read of a batch, with these of its rows cut into tiles."""
        narrow_tiles, wide_tiles = self._cut_into_tiles(rows)
        return Parts(
            token_ids=batch.token_ids,
            handles=batch.handles,
            positions=batch.positions,
            logit_tokens=batch.logit_tokens,
            logit_handles=batch.logit_handles,
            logit_positions=batch.logit_positions,
            narrow_tiles=narrow_tiles.ravel(),
            wide_tiles=wide_tiles.ravel(),
        )

    def most_wide_tiles(self, tokens: int) -> int:
        """A bound on the wide tiles of a batch: the full ones, and a last one for each wide row."""
        most_full_tiles = tokens // self._wide_tokens
        most_wide_rows = tokens // (self._narrow_tokens + 1)
        return most_full_tiles + most_wide_rows

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        """Every launch passes through here, so that a test can compile it with no GPU."""
        kernel[grid](*args, **options, enable_fp_fusion=True)

    def add_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        out = torch.empty_like(x)
        tokens, width = x.shape
        block = next_power_of_2(width)
        warps = min(max(block // 512, 1), 16)
        args = (x, residual, norm.weight, out, norm.eps)
        grid = (tokens,)
        self.launch(elementwise.add_norm, grid, *args, WIDTH=width, BLOCK=block, num_warps=warps)
        return out

    def silu_gate(self, x: Tensor) -> Tensor:
        tokens, both_halves = x.shape
        width = both_halves // 2
        out = x.new_empty(tokens, width)
        grid = (tokens, math.ceil(width / GATE_BLOCK))
        self.launch(elementwise.silu_gate, grid, x, out, WIDTH=width, BLOCK=GATE_BLOCK)
        return out

    def rotate_and_store(
        self,
        qkv: Tensor,
        cache: Tensor,
        inputs: Inputs,
        rope: Tensor | None,
        norms: HeadNorms | None,
    ) -> None:
        unread = qkv  # any pointer will do for what the kernel does not read
        query_norm, key_norm = norms or (Norm(unread, 0.0), Norm(unread, 0.0))
        keys, values = cache
        grid = (len(qkv), self.shape.kv_heads)
        self.launch(
            elementwise.rotate_and_store,
            grid,
            qkv,
            keys,
            values,
            inputs.positions,
            inputs.slots,
            unread if rope is None else rope,
            query_norm.weight,
            key_norm.weight,
            key_norm.eps,
            **self._head_sizes,
            PAGE=self.block_size,
            BLOCK_GROUP=next_power_of_2(self._group),
            BLOCK_HALF=self._padded_dim // 2,
            NORM=norms is not None,
            ROPE=rope is not None,
            num_warps=1,
        )

    def attention(self, qkv: Tensor, cache: Tensor, inputs: Inputs) -> Tensor:
        out = qkv.new_empty(len(qkv), self.shape.heads * self.shape.head_dim)
        narrow_tiles, wide_tiles, squares = inputs.rows
        if len(narrow_tiles):
            splits = self._splits_to_fill_the_gpu(narrow_tiles)
            self._attend(qkv, cache, narrow_tiles, inputs.tables, out, self._narrow, splits)
        if len(wide_tiles):
            self._attend(qkv, cache, wide_tiles, inputs.tables, out, self._wide, splits=1)
        for square in squares:
            queries, _, _ = self._split_heads(qkv[square.tokens])
            context = self._context(cache, inputs.tables[square.table :], square.size)
            out[square.tokens].view_as(queries).copy_(cudnn.attend(queries, context))
        return out

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        rows, vocab = logits.shape
        out = torch.empty(rows, dtype=torch.int32, device=self.device)
        sizes = {"VOCAB": vocab, "BLOCK": min(SAMPLE_BLOCK, next_power_of_2(vocab))}
        # Left to itself, the assembler may spill registers to fit a second program on a processor.
        options = {"num_warps": 16, "maxnreg": 128}
        self.launch(sampling.sample, (rows,), logits, *draws, out, **sizes, **options)
        return out

    def _square_both_ways(self, size: int) -> tuple[Callable[[], Tensor], Callable[[], Tensor]]:
        """Returns the attention of a random prompt of this size by our kernel, and by cuDNN."""
        shape = self.shape
        random = partial(torch.randn, dtype=self.dtype, device=self.device)
        blocks = math.ceil(size / self.block_size)
        cache = random(2, blocks, shape.kv_heads, self.block_size, shape.head_dim)
        qkv = random(size, (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
        table = torch.arange(blocks, dtype=torch.int32, device=self.device)
        _, wide_tiles = self._cut_into_tiles(np.array([[0, size, 0, 0]], np.int32))
        wide = torch.from_numpy(wide_tiles.ravel()).to(self.device)
        unread = table[:0]

        def by(tiles: Tiles) -> Callable[[], Tensor]:
            return partial(self.attention, qkv, cache, Inputs(unread, unread, unread, table, tiles))

        square = cudnn.Square(first=0, start=0, size=size, table=0)
        return by(Tiles(unread, wide, squares=[])), by(Tiles(unread, unread, [square]))

    def _cut_into_tiles(self, rows: Ints) -> tuple[Ints, Ints]:
        """Returns the narrow tiles and the wide ones, each described as a batch's row is."""
        is_narrow = rows[:, COUNT] <= self._narrow_tokens
        if is_narrow.all():
            return rows, rows[:0]
        wide = []
        for first, count, start, table in rows[~is_narrow].tolist():
            for done in range(0, count, self._wide_tokens):
                tokens = min(self._wide_tokens, count - done)
                wide.append((first + done, tokens, start + done, table))
        wide.sort(key=lambda tile: tile[START], reverse=True)  # the longest contexts start first
        return rows[is_narrow], np.array(wide, np.int32)

    def _programs(self, tiles: Tensor) -> int:
        """One for each tile and KV head, before any context is split."""
        return len(tiles) // ROW_FIELDS * self.shape.kv_heads

    def _splits_to_fill_the_gpu(self, tiles: Tensor) -> int:
        for splits in SPLIT_CHOICES:
            if self._programs(tiles) * splits >= 2 * self._processors:
                return splits
        return max(SPLIT_CHOICES)

    def _attend(
        self,
        qkv: Tensor,
        cache: Tensor,
        tiles: Tensor,
        tables: Tensor,
        out: Tensor,
        tiling: Tiling,
        splits: int,
    ) -> None:
        """Writes the attention of these tiles' tokens to their rows of `out`."""
        programs = self._programs(tiles)
        if splits > 1:
            log_totals = torch.empty(programs * tiling.rows * splits, device=self.device)
            partials = torch.empty(len(log_totals), self.shape.head_dim, device=self.device)
        else:
            log_totals = partials = out  # neither is used, so any pointer will do
        sizes = dict(self._head_sizes, BLOCK_M=tiling.rows, BLOCK_D=self._padded_dim, SPLITS=splits)
        keys, values = cache
        pointers = (qkv, keys, values, tiles, tables, out, partials, log_totals)
        self.launch(
            attention.attend,
            (programs, splits),
            *pointers,
            **sizes,
            PAGE=self.block_size,
            BLOCK_N=tiling.keys,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        if splits > 1:
            grid = (programs, tiling.rows)
            to_combine = (tiles, partials, log_totals, out)
            self.launch(attention.combine, grid, *to_combine, **sizes, num_warps=2)
