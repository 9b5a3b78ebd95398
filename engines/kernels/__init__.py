"""Three implementations of one set of operations. `reference.py` defines them; read it first."""

from importlib.util import find_spec

import torch

from engines.kernels.reference import Kernels
from engines.settings import EngineSettings
from engines.shape import DenseShape
from research.errors import InputError


def choose_kernels(
    settings: EngineSettings, shape: DenseShape, block_size: int, stored_as: str
) -> Kernels:
    """Returns the kernels that `settings` ask for, where `auto` means the fastest that can run.

    `stored_as` is the checkpoint's dtype. This sets the calling thread's CUDA device and number of
    threads, so call it on the thread that will run the model.
    """
    device = _choose_device(settings.device)
    dtype = _choose_dtype(settings.dtype, device, stored_as)
    name: str = settings.kernels
    if name == "auto":
        name = _fastest_kernels(device, dtype)
    if settings.threads:
        torch.set_num_threads(settings.threads)

    if name == "simd":
        if not _simd_can_run(device, dtype):
            raise InputError(
                "backend.kernels=simd needs numba, backend.device=cpu and backend.dtype=float32"
            )
        from engines.kernels.cpu import SimdKernels

        return SimdKernels(shape, block_size, settings.narrow_weights)
    if name == "triton":
        if not find_spec("triton"):
            raise InputError("backend.kernels=triton needs the triton package")
        from engines.kernels.gpu import TritonKernels

        return TritonKernels(shape, block_size, device, dtype)
    return Kernels(shape, block_size, device, dtype)


def _choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = name.partition(":")
    number = number or "0"
    if kind not in ("cpu", "cuda") or not number.isdigit():
        raise InputError(f"backend.device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if kind == "cpu":
        return torch.device("cpu")
    index = int(number)
    gpus = torch.cuda.device_count()
    if index >= gpus:
        raise InputError(f"backend.device is {name}, but torch sees {gpus} CUDA devices")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _choose_dtype(name: str, device: torch.device, stored_as: str) -> torch.dtype:
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cpu":
        return torch.float32
    if stored_as == "float16" or not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.bfloat16


def _fastest_kernels(device: torch.device, dtype: torch.dtype) -> str:
    if _simd_can_run(device, dtype):
        return "simd"
    if device.type == "cuda" and find_spec("triton"):
        return "triton"
    return "reference"


def _simd_can_run(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype == torch.float32 and find_spec("numba") is not None
