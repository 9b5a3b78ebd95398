"""A model with its kernels and its KV cache: rows of tokens in, logits out."""

from collections.abc import Callable

import torch
from torch import Tensor

from engines.executor.kv_cache import KVCache, PoolSizes
from engines.executor.memory import require_memory, upload
from engines.kernels import choose_kernels
from engines.kernels.batch import Batch, Row, split_rows
from engines.kernels.reference import Inputs
from engines.models.checkpoint import Checkpoint
from engines.models.loading import check_supported, load_model
from engines.settings import EngineSettings
from engines.shape import DenseShape
from research.models.reading import read_model

MAX_PASS_TOKENS = 8192  # a larger step takes several forward passes, which bounds its memory


class PagedModel:
    """Making one loads the weights. Call `allocate` once, and then `logits` for each step."""

    cache: KVCache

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
        self._run: Callable[[Batch], Tensor] = self._run_eagerly

    @property
    def block_bytes(self) -> int:
        """The size of one KV block, over all layers."""
        values = self.shape.kv_values_per_token * self.kernels.block_size
        return values * self.kernels.dtype.itemsize

    def allocate(self, sizes: PoolSizes) -> None:
        """Makes the KV cache and any CUDA graphs. Raises `InputError` if a pool does not fit."""
        device = self.kernels.device
        require_memory(f"kv.blocks={sizes.blocks}", sizes.blocks * self.block_bytes, device)
        self.cache = KVCache(self.kernels, sizes)
        if self._use_graphs:
            from engines.kernels.gpu import TritonKernels
            from engines.kernels.gpu.graphs import Graphs

            assert isinstance(self.kernels, TritonKernels)
            self._run = Graphs(self.kernels, self._forward).run

    def logits(self, rows: list[Row]) -> Tensor:
        """Writes the rows' KV to the cache, and returns the logits that they ask for, in order.

        No other token goes through the output head, which is the largest matrix of a small model.
        """
        passes = [self._hidden_for_logits(part) for part in split_rows(rows, MAX_PASS_TOKENS)]
        hidden = passes[0] if len(passes) == 1 else torch.cat(passes)
        if len(hidden) == 0:
            return hidden.new_empty(0, self.shape.vocab)
        return self.transformer.logits(hidden)

    def _hidden_for_logits(self, rows: list[Row]) -> Tensor:
        """Runs one forward pass, and returns the hidden states of the tokens that need logits."""
        batch = Batch.pack(rows, self.kernels.block_size)
        hidden = self._run(batch)
        logit_tokens = upload(torch.from_numpy(batch.logit_tokens), hidden.device)
        return hidden.index_select(0, logit_tokens)

    def _run_eagerly(self, batch: Batch) -> Tensor:
        return self._forward(self.kernels.load(batch))

    def _forward(self, inputs: Inputs) -> Tensor:
        return self.transformer.hidden(inputs, self.cache.layers)

    def _require_memory_for_weights(self, checkpoint: Checkpoint, settings: EngineSettings) -> None:
        bytes_each = self.kernels.dtype.itemsize
        fit_16_bits = checkpoint.random_weights or "16" in checkpoint.dtype
        if self.kernels.name == "simd" and settings.narrow_weights and fit_16_bits:
            bytes_each = 2
        require_memory("the model's weights", self.shape.weights * bytes_each, self.kernels.device)
