"""The `backend.*` keys of the engine."""

from dataclasses import dataclass
from typing import Literal

from research.settings import Count, Share


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    device: str = "auto"  # CUDA when present, otherwise the CPU; or a torch device such as cuda:1
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = (
        "auto"  # of the arithmetic: float32 on a CPU, else 16 bits
    )
    kernels: Literal["auto", "reference", "simd", "triton"] = "auto"
    threads: Count | None = None
    narrow_weights: bool = True  # simd: store weights in 16 bits where that loses nothing
    cuda_graphs: bool = True
    memory_utilization: Share = 0.9  # of a GPU's memory, as in vLLM
