"""A model with its kernels and its KV cache: rows of tokens in, logits out."""

from collections.abc import Callable

import psutil
import torch
from torch import Tensor

from engines.executor.batch import Batch, Row, split_rows
from engines.executor.kv_cache import KVCache, upload
from engines.kernels import choose_kernels
from engines.kernels.reference import Inputs
from engines.models.checkpoint import Checkpoint
from engines.models.loading import check_supported, load_model
from engines.settings import EngineSettings
from research.errors import InputError
from research.models.shape import ModelShape

MAX_PASS_TOKENS = 8192


class PagedModel:
    cache: KVCache

    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings, block_size: int) -> None:
        check_supported(checkpoint)
        self.shape = ModelShape.from_config(checkpoint.config)
        stored_as = str(checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype"))
        self.kernels = kernels = choose_kernels(settings, self.shape, block_size, stored_as)
        self._use_graphs = settings.cuda_graphs and kernels.name == "triton"
        narrow = (
            kernels.name == "simd"
            and settings.narrow_weights
            and (checkpoint.random_weights or "16" in stored_as)
        )
        require_memory(
            "the model's weights",
            self.shape.weights * (2 if narrow else kernels.dtype.itemsize),
            kernels.device,
        )
        self.transformer = load_model(checkpoint, kernels)
        self.weight_bytes = kernels.weight_bytes
        self._run: Callable[[Batch], Tensor] = lambda batch: self._forward(kernels.load(batch))

    @property
    def block_bytes(self) -> int:
        return (
            self.shape.kv_values_per_token * self.kernels.block_size * self.kernels.dtype.itemsize
        )

    def allocate(self, blocks: int, swap_blocks: int) -> None:
        require_memory(f"kv.blocks={blocks}", blocks * self.block_bytes, self.kernels.device)
        require_memory(
            f"kv.swap_blocks={swap_blocks}", swap_blocks * self.block_bytes, torch.device("cpu")
        )
        self.cache = KVCache(self.kernels, blocks, swap_blocks)
        if self._use_graphs:
            from engines.kernels.gpu import TritonKernels
            from engines.kernels.gpu.graphs import Graphs

            assert isinstance(self.kernels, TritonKernels)
            self._run = Graphs(self.kernels, self._forward).run

    def logits(self, rows: list[Row]) -> Tensor:
        """Only for the tokens that ask for them: the output head is the largest matrix of a small model."""
        wanted = []
        for part in split_rows(rows, MAX_PASS_TOKENS):
            batch = Batch.pack(part, self.kernels.block_size)
            hidden = self._run(batch)
            wanted.append(
                hidden.index_select(0, upload(torch.from_numpy(batch.logit_tokens), hidden.device))
            )
        hidden = wanted[0] if len(wanted) == 1 else torch.cat(wanted)
        return (
            self.transformer.logits(hidden)
            if len(hidden)
            else hidden.new_empty(0, self.shape.vocab)
        )

    def _forward(self, inputs: Inputs) -> Tensor:
        return self.transformer.hidden(inputs, self.cache.layers)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return int(psutil.virtual_memory().available)


def require_memory(what: str, size_bytes: int, device: torch.device) -> None:
    if size_bytes > (free := free_bytes(device)):
        raise InputError(
            f"not enough memory for {what}: {size_bytes / 1e9:.1f} GB needed, {free / 1e9:.1f} GB free on {device}"
        )
