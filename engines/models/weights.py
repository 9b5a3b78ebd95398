"""A checkpoint's tensors by name: read from its safetensors files one at a time, or drawn at random."""

import zlib
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engines.models.checkpoint import Checkpoint
from research.errors import InputError


class Weights:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self._checkpoint, self._device = checkpoint, device
        self._files: dict[str, tuple[Any, str]] = {}
        for path in [] if checkpoint.random_weights else checkpoint.weight_files():
            try:
                file = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise InputError(f"model.path: cannot read {path}: {error}") from error
            for name in file.keys():  # noqa: SIM118 - not a dict
                self._files[name.removeprefix("model.").removeprefix("transformer.")] = file, name

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def get(self, name: str, *shape: int) -> Tensor:
        if self._checkpoint.random_weights:
            generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
            mean = float(len(shape) == 1 and name.endswith("weight"))  # a norm's scale
            return torch.empty(shape, dtype=torch.bfloat16, device=self._device).normal_(
                mean, 0.02, generator=generator
            )
        if name not in self._files:
            raise InputError(f"model.path: the weights of {self._checkpoint.path} have no {name}")
        file, key = self._files[name]
        tensor: Tensor = file.get_tensor(key)
        if tensor.shape != shape or tensor.dtype not in (
            torch.float32,
            torch.bfloat16,
            torch.float16,
        ):
            raise InputError(
                f"model.path: {key} is {tensor.dtype} of {tuple(tensor.shape)}; the config implies floats of {shape}"
            )
        return tensor
