"""A device's memory: how much of it is free, and copies into it and out of it."""

import math
from collections.abc import Callable

import psutil
import torch
from torch import Tensor

from research.errors import InputError


def free_bytes(device: torch.device) -> int:
    """How much can still be allocated on `device`, counting what torch holds but does not use."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, _total = torch.cuda.mem_get_info(device)
        return free
    return int(psutil.virtual_memory().available)


def require_memory(what: str, size_bytes: int, device: torch.device) -> None:
    """Raises an `InputError` that names `what`, unless `size_bytes` are free on `device`."""
    free = free_bytes(device)
    if size_bytes > free:
        raise InputError(
            f"not enough memory for {what}: {size_bytes / 1e9:.1f} GB needed, "
            f"{free / 1e9:.1f} GB free on {device}"
        )


def host_pool(what: str, shape: tuple[int, ...], dtype: torch.dtype, *, pinned: bool) -> Tensor:
    """Returns an unwritten tensor on the host, or raises an `InputError` that names `what`."""
    size_bytes = math.prod(shape) * dtype.itemsize
    if pinned and size_bytes:
        # torch's allocator of pinned memory takes this much, and locks all of it at once.
        size_bytes = 1 << (size_bytes - 1).bit_length()
        what += ", pinned and so rounded up to a power of two"
    require_memory(what, size_bytes, torch.device("cpu"))
    return torch.empty(shape, dtype=dtype, pin_memory=pinned)


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Returns a host tensor's values on `device`, without making the host wait for the copy."""
    if device.type == "cuda":
        return values.pin_memory().to(device, non_blocking=True)
    return values


def download(values: Tensor) -> Callable[[], list[int]]:
    """Queues a copy to the host. Returns a function that waits for it, on any thread."""
    if not values.is_cuda:
        return values.clone().tolist
    on_host = values.to("cpu", non_blocking=True)
    done = torch.cuda.current_stream().record_event()

    def wait() -> list[int]:
        done.synchronize()
        return on_host.tolist()

    return wait
