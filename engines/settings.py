"""The `backend.*` keys of the engine and of the remote backend."""

from dataclasses import dataclass
from typing import Any, Literal

from research.settings import Count, Duration, Share


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    device: str = "auto"  # CUDA when present, otherwise the CPU; or a torch device such as cuda:1
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # of the arithmetic
    kernels: Literal["auto", "reference", "simd", "triton"] = "auto"
    threads: Count | None = None
    narrow_weights: bool = True  # simd: store weights in 16 bits where that loses nothing
    cuda_graphs: bool = True
    memory_utilization: Share = 0.9  # of a GPU's memory, as in vLLM


@dataclass(frozen=True, kw_only=True)
class RemoteSettings:
    url: str
    model: str | None
    api_key_env: str
    timeout_s: Duration
    extra_body: dict[str, Any]
