"""Three implementations of one set of operations. `reference.py` defines them; read it first."""

from importlib.util import find_spec

import torch

from engines.kernels.reference import Kernels
from engines.settings import EngineSettings
from research.errors import InputError
from research.models.shape import ModelShape


def choose_kernels(
    settings: EngineSettings, shape: ModelShape, block_size: int, stored_as: str
) -> Kernels:
    """`stored_as` is the checkpoint's dtype."""
    device = _device(settings.device)
    on_gpu = device.type == "cuda"
    dtype: str = settings.dtype
    if dtype == "auto":
        dtype = (
            "float32"
            if not on_gpu
            else "float16"
            if stored_as == "float16" or not torch.cuda.is_bf16_supported(False)
            else "bfloat16"
        )
    name: str = settings.kernels
    if name == "auto":
        name = "triton" if on_gpu and find_spec("triton") else "reference"
        name = (
            "simd" if device.type == "cpu" and dtype == "float32" and find_spec("numba") else name
        )
    if settings.threads:
        torch.set_num_threads(settings.threads)

    if name == "simd":
        if device.type != "cpu" or dtype != "float32" or not find_spec("numba"):
            raise InputError(
                "backend.kernels=simd needs numba, backend.device=cpu and backend.dtype=float32"
            )
        from engines.kernels.cpu import SimdKernels

        return SimdKernels(shape, block_size, settings.narrow_weights)
    if name == "triton":
        if not find_spec("triton"):
            raise InputError("backend.kernels=triton needs the triton package")
        from engines.kernels.gpu import TritonKernels

        return TritonKernels(shape, block_size, device, getattr(torch, dtype))
    return Kernels(shape, block_size, device, getattr(torch, dtype))


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdigit():
        raise InputError(f"backend.device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if kind == "cpu":
        return torch.device("cpu")
    if int(index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"backend.device is {name}, but torch sees {torch.cuda.device_count()} CUDA devices"
        )
    torch.cuda.set_device(int(index or 0))
    return torch.device("cuda", int(index or 0))
