"""A checkpoint's tensors by name: read from its files one at a time, or drawn at random."""

import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engines.kernels.reference import Kernels
from engines.models.checkpoint import Checkpoint
from research.errors import InputError

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
RANDOM_STD = 0.02
HEAD = "lm_head.weight"


class Weights:
    """Names leave out the `model.` or `transformer.` that some checkpoints begin them with."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        """Random weights are drawn on `device`. Real ones are read onto the host."""
        self._checkpoint = checkpoint
        self._device = device
        self._stored: dict[str, tuple[Any, str]] = {}  # each name's open file, and its key there
        if not checkpoint.random_weights:
            for path in checkpoint.weight_files():
                self._open(path)

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def get(self, name: str, *shape: int) -> Tensor:
        """Returns floats of this shape, or raises `InputError` if the checkpoint has none."""
        if self._checkpoint.random_weights:
            return self._draw(name, shape)
        if name not in self._stored:
            raise InputError(f"the weights of {self._checkpoint.path} have no {name}")
        file, key = self._stored[name]
        tensor: Tensor = file.get_tensor(key)
        if tensor.shape != shape or tensor.dtype not in FLOAT_DTYPES:
            raise InputError(
                f"{key} of {self._checkpoint.path} is {tensor.dtype} of {tuple(tensor.shape)}; "
                f"the config implies floats of {shape}"
            )
        return tensor

    def _open(self, path: Path) -> None:
        try:
            file = safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            raise InputError(f"cannot read {path}: {error}") from error
        keys = file.keys()
        for key in keys:
            name = key.removeprefix("model.").removeprefix("transformer.")
            self._stored[name] = (file, key)

    def _draw(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """The name is the seed, so every process draws the same tensor."""
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        is_norm_scale = len(shape) == 1 and name.endswith("weight")
        mean = 1.0 if is_norm_scale else 0.0
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        return tensor.normal_(mean, RANDOM_STD, generator=generator)


def embedding_and_head(weights: Weights, embedding: str, kernels: Kernels) -> tuple[Tensor, Any]:
    """Returns the table named `embedding` and the output head, as the kernels store them.

    As in transformers, tying only stands in for the one that is not stored. A checkpoint that has
    both keeps both, whatever its config says.
    """
    shape = kernels.shape
    names = [embedding, HEAD]
    if shape.tied_head:
        names = [name for name in names if name in weights] or [embedding]
    matrices = [weights.get(name, shape.vocab, shape.hidden) for name in names]
    table = kernels.table(matrices[0])
    if torch.equal(matrices[0], matrices[-1]):
        return table, kernels.matrix(table)  # which shares the table's memory where it can
    return table, kernels.matrix(matrices[-1])
