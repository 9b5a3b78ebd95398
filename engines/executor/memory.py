"""A device's memory: how much of it is free, and copies into it."""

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


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Returns a host tensor's values on `device`, without making the host wait for the copy."""
    if device.type == "cuda":
        return values.pin_memory().to(device, non_blocking=True)
    return values
