"""The `backend.*` keys of the engine and of the remote backend."""

from dataclasses import dataclass
from typing import Any, Literal

from research.settings import Count, Duration, Share


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """Where and how the engine computes."""

    device: str = "auto"  # CUDA when present, otherwise the CPU; or a torch device such as cuda:1
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # of the arithmetic
    kernels: Literal["auto", "reference", "simd", "triton"] = "auto"
    threads: Count | None = None  # on a CPU; None leaves the choice to torch
    narrow_weights: bool = True  # simd: store weights in 16 bits where that loses nothing
    cuda_graphs: bool = True
    cudnn: bool = True  # triton: give long prompts' attention to cuDNN, where it is the faster
    memory_utilization: Share = 0.9  # of a GPU's memory, as in vLLM


@dataclass(frozen=True, kw_only=True)
class RemoteSettings:
    """How to reach an OpenAI-compatible server."""

    url: str
    model: str | None  # None means the first that the server lists
    api_key_env: str  # the environment variable that holds the key
    timeout_s: Duration  # the longest that the server may stay silent
    extra_body: dict[str, Any]  # overrides fields of every request; a None leaves its field out
    prompts: Literal["token_ids", "text", "chat"] = "token_ids"
    fresh_prompts: bool = True  # no run's prompts are in the cache from an earlier one
    policy_fields: bool = False  # send what a policy inside vLLM sees of a request
