"""What the device keeps for each request, so that a step need bring only what has changed."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engines.executor.memory import upload
from engines.kernels.reference import DeviceBatch, Inputs, Kernels
from engines.kernels.sampling import SETTING_FIELDS, Draws, as_int64
from research.core import Blocks
from research.workloads.job import GREEDY, Sampling

PADDING_HANDLE = 0  # of a graph's padding. Its block is -1, so its KV is stored nowhere
FIRST_HANDLE = 1  # of a request
# There is room at first for this many handles, or for as many as this many table entries make.
INITIAL_HANDLES = 4096
INITIAL_TABLE_ENTRIES = 1 << 26


class Newcomer(NamedTuple):
    """A request that takes a handle over."""

    handle: int
    sampling: Sampling
    may_end_from: int = 0  # the first position whose logits may yield an end token


@dataclass(slots=True)
class Changes:
    newcomers: list[Newcomer] = field(default_factory=list)
    # These have an item for each entry of a block table that is set.
    handles: list[int] = field(default_factory=list)
    indexes: list[int] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)

    def set_blocks(self, handle: int, blocks: Blocks, first: int = 0) -> None:
        """Sets a handle's table, from its entry `first` on."""
        self.handles += [handle] * len(blocks)
        self.indexes += range(first, first + len(blocks))
        self.blocks += blocks


class RequestState:
    """Each handle's block table, sampling settings and last token. Nothing here waits for a GPU."""

    def __init__(self, kernels: Kernels, eos: Collection[int] = ()) -> None:
        self._kernels = kernels
        self._device = kernels.device
        shape = kernels.shape
        self.table_width = math.ceil(shape.context_tokens / kernels.block_size)
        end_tokens = [token for token in eos if 0 <= token < shape.vocab]
        self._end_tokens = torch.tensor(end_tokens, dtype=torch.int32, device=self._device)

        self.capacity = min(INITIAL_HANDLES, math.ceil(INITIAL_TABLE_ENTRIES / self.table_width))
        # Left unwritten: no entry is read before it is set, and untouched pages cost no memory.
        size = (self.capacity, self.table_width)
        self._tables = torch.empty(size, dtype=torch.int32, device=self._device)
        self._tables[PADDING_HANDLE] = -1
        self._last_tokens = self._zeros(torch.int32)
        self._settings = self._zeros(torch.float32, SETTING_FIELDS)
        self._seeds = self._zeros(torch.int64)
        self._may_end_from = self._zeros(torch.int64)

    def apply(self, changes: Changes) -> None:
        """Queues the changes. If `capacity` has to grow, every tensor moves."""
        if changes.newcomers:
            self._welcome(changes.newcomers)
        if changes.blocks:
            entries = np.array([changes.handles, changes.indexes, changes.blocks], np.int32)
            handles, indexes, blocks = self._upload(entries)
            self._tables[handles, indexes] = blocks

    def hold(self, tables: list[list[int]], sampling: Sampling = GREEDY) -> range:
        """Returns handles for requests with these block tables, for a check or a measurement."""
        handles = range(FIRST_HANDLE, FIRST_HANDLE + len(tables))
        changes = Changes([Newcomer(handle, sampling) for handle in handles])
        for handle, table in zip(handles, tables, strict=True):
            changes.set_blocks(handle, table)
        self.apply(changes)
        return handles

    def inputs(self, batch: DeviceBatch) -> Inputs:
        """Looks up the tokens that the host left open, and the slot of each token's KV."""
        block_size = self._kernels.block_size
        last_tokens = self._last_tokens.index_select(0, batch.handles)
        blocks = self._tables[batch.handles, batch.positions // block_size]
        return Inputs(
            token_ids=torch.where(batch.token_ids < 0, last_tokens, batch.token_ids),
            positions=batch.positions,
            slots=torch.add(batch.positions % block_size, blocks, alpha=block_size),
            tables=self._tables.view(-1),
            rows=batch.rows,
        )

    def sample(self, logits: Tensor, batch: DeviceBatch) -> Tensor:
        """Returns a token for each row of logits, and keeps it for the request's next step."""
        handles = batch.logit_handles
        positions = batch.logit_positions
        if len(self._end_tokens):
            too_soon = positions < self._may_end_from.index_select(0, handles)
            bans = torch.where(too_soon, -torch.inf, 0.0).to(logits.dtype)
            logits.index_add_(1, self._end_tokens, bans[:, None].expand(-1, len(self._end_tokens)))
        settings = self._settings.index_select(0, handles)
        draws = Draws(settings, self._seeds.index_select(0, handles), positions)
        tokens = self._kernels.sample(logits, draws)
        self._last_tokens[handles] = tokens
        return tokens

    def _welcome(self, newcomers: list[Newcomer]) -> None:
        while max(newcomer.handle for newcomer in newcomers) >= self.capacity:
            self._double()
        vocab = self._kernels.shape.vocab
        integers = []
        floats = []
        for handle, sampling, may_end_from in newcomers:
            integers.append((handle, as_int64(sampling.seed), may_end_from))
            floats.append((sampling.temperature, min(sampling.top_k or 0, vocab), sampling.top_p))
        handles, seeds, may_end = self._upload(np.array(integers, np.int64)).unbind(1)
        self._seeds[handles] = seeds
        self._may_end_from[handles] = may_end
        self._settings[handles] = self._upload(np.array(floats)).float()

    def _double(self) -> None:
        def doubled(values: Tensor) -> Tensor:
            return torch.cat([values, torch.zeros_like(values)])

        self.capacity *= 2
        self._tables = doubled(self._tables)
        self._last_tokens = doubled(self._last_tokens)
        self._settings = doubled(self._settings)
        self._seeds = doubled(self._seeds)
        self._may_end_from = doubled(self._may_end_from)

    def _zeros(self, dtype: torch.dtype, *size: int) -> Tensor:
        return torch.zeros(self.capacity, *size, dtype=dtype, device=self._device)

    def _upload(self, values: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(values), self._device)
