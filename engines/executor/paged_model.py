"""A model with its kernels and its KV cache: a batch in, sampled tokens out."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from engines.executor.kv_cache import KVCache, PoolSizes
from engines.executor.memory import require_memory, upload
from engines.executor.request_state import RequestState
from engines.kernels import choose_kernels
from engines.kernels.batch import NO_DECODES, Batch, Decodes, Row
from engines.kernels.reference import DeviceBatch
from engines.models.checkpoint import Checkpoint
from engines.models.loading import check_supported, load_model
from engines.settings import EngineSettings
from engines.shape import DenseShape
from research.models.reading import read_model

if TYPE_CHECKING:
    from engines.kernels.gpu.graphs import Graphs

MAX_PASS_TOKENS = 8192  # a larger step takes several forward passes, which bounds its memory


class PagedModel:
    """Making one loads the weights. Call `allocate` once, and then `sample` for each step."""

    cache: KVCache
    requests: RequestState

    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings, block_size: int) -> None:
        check_supported(checkpoint)
        self.shape = read_model(checkpoint.config).within_window()
        self.kernels = choose_kernels(
            settings, DenseShape.of(self.shape), block_size, checkpoint.dtype
        )
        self._require_memory_for_weights(checkpoint, settings)
        self.transformer = load_model(checkpoint, self.kernels)
        self.weight_bytes = self.kernels.weight_bytes  # of one weight, as the kernels store it
        self._use_graphs = settings.cuda_graphs and self.kernels.name == "triton"
        self._graphs: Graphs | None = None
        self._captured_capacity = 0  # of `requests`, whose addresses the graphs hold

    @property
    def block_bytes(self) -> int:
        """The size of one KV block, over all layers."""
        values = self.shape.kv_values_per_token * self.kernels.block_size
        return values * self.kernels.dtype.itemsize

    def allocate(self, sizes: PoolSizes, requests: RequestState | None = None) -> None:
        """Makes the KV cache. Raises `InputError` if a pool does not fit.

        A model and its draft model share their `requests`.
        """
        device = self.kernels.device
        require_memory(f"kv.blocks={sizes.blocks}", sizes.blocks * self.block_bytes, device)
        self.cache = KVCache(self.kernels, sizes)
        self.requests = requests or RequestState(self.kernels)

    def sample(self, rows: list[Row], decodes: Decodes = NO_DECODES) -> Tensor:
        """Writes the tokens' KV to the cache, and samples a token from each of their logits.

        It does not wait for the device. The result is on it, and lasts until the next call.
        """
        passes = [self._sample_pass(batch) for batch in self._passes(rows, decodes)]
        if not passes:
            return torch.empty(0, dtype=torch.int32, device=self.kernels.device)
        return passes[0] if len(passes) == 1 else torch.cat(passes)

    def logits(self, rows: list[Row]) -> Tensor:
        """As `sample`, but returns the logits themselves, for a check."""
        passes = []
        for batch in self._passes(rows, NO_DECODES):
            graphs = self._graphs_for(batch)
            hidden = graphs.hidden(batch) if graphs else self._hidden(self.kernels.load(batch))
            passes.append(hidden[upload(torch.from_numpy(batch.logit_tokens), hidden.device)])
        return self.transformer.logits(torch.cat(passes))

    def _passes(self, rows: list[Row], decodes: Decodes) -> list[Batch]:
        return Batch.pack(rows, self.requests.table_width, decodes).split(MAX_PASS_TOKENS)

    def _sample_pass(self, batch: Batch) -> Tensor:
        if graphs := self._graphs_for(batch):
            return graphs.sample(batch)
        loaded = self.kernels.load(batch)
        return self._choose(self._hidden(loaded), loaded)

    def _hidden(self, batch: DeviceBatch) -> Tensor:
        return self.transformer.hidden(self.requests.inputs(batch), self.cache.layers)

    def _choose(self, hidden: Tensor, batch: DeviceBatch) -> Tensor:
        """Only tokens that need logits go through the output head: a small model's largest part."""
        if len(batch.logit_tokens) == 0:
            return batch.logit_tokens
        logits = self.transformer.logits(hidden.index_select(0, batch.logit_tokens))
        return self.requests.sample(logits, batch)

    def _graphs_for(self, batch: Batch) -> "Graphs | None":
        """The CUDA graphs, if they can run this batch. The first call captures them."""
        if not self._use_graphs:
            return None
        from engines.kernels.gpu import TritonKernels, graphs

        if self._captured_capacity != self.requests.capacity:
            assert isinstance(self.kernels, TritonKernels)
            self._graphs = graphs.Graphs(self.kernels, self._hidden, self._choose)
            self._captured_capacity = self.requests.capacity
        return self._graphs if len(batch.token_ids) <= graphs.MAX_TOKENS else None

    def _require_memory_for_weights(self, checkpoint: Checkpoint, settings: EngineSettings) -> None:
        bytes_each = self.kernels.dtype.itemsize
        fit_16_bits = checkpoint.random_weights or "16" in checkpoint.dtype
        if self.kernels.name == "simd" and settings.narrow_weights and fit_16_bits:
            bytes_each = 2
        require_memory("the model's weights", self.shape.weights * bytes_each, self.kernels.device)
