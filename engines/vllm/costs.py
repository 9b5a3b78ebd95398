"""`replica.costs` inside vLLM: the simulator's estimates for vLLM's model, from a profile."""

from typing import Any, Literal, NoReturn

from research.costs import Costs
from research.errors import InputError
from research.models.reading import read_model

PCIE_4_GB_PER_S = 32  # for `swap_s`, which no profile measures


class _NoCosts:
    def step_s(self, _: Any) -> NoReturn:
        raise InputError('replica.costs needs a profile, such as "profile": "h100"')

    swap_s = step_s


def costs_of(profile_name: str | None, vllm_config: Any) -> Costs:
    if profile_name is None:
        return _NoCosts()
    from simulator.cost.hardware import GPU
    from simulator.cost.profile import Profile
    from simulator.cost.step import CostModel

    profile = Profile.load(profile_name, key="profile")
    parallel = vllm_config.parallel_config
    # Step times come from the profile, and vLLM has sized the pool, so the datasheet is not read.
    gpu = GPU(
        name=profile.name,
        memory_gb=1,
        memory_gb_per_s=1,
        tflops=1,
        host_gb_per_s=PCIE_4_GB_PER_S,
        narrowest_float=_narrowest_float(),
        tensor_parallel=parallel.tensor_parallel_size,
        expert_parallel=parallel.enable_expert_parallel,
    )
    model = vllm_config.model_config
    shape = read_model(
        model.hf_config.to_dict(),
        quantization="fp8" if model.quantization == "fp8" and not _is_quantized(model) else None,
        kv_type="fp8" if vllm_config.cache_config.cache_dtype.startswith("fp8") else "auto",
    )
    plans_ahead = bool(vllm_config.scheduler_config.async_scheduling)
    return CostModel(profile, gpu, shape, plans_ahead=plans_ahead)


def _is_quantized(model: Any) -> bool:
    """Whether its files are. Otherwise `--quantization` has vLLM do it as it loads them."""
    return getattr(model.hf_config, "quantization_config", None) is not None


def _narrowest_float() -> Literal["bf16", "fp8", "fp4"]:
    from vllm.platforms import current_platform

    if current_platform.is_cuda() and current_platform.has_device_capability(100):
        return "fp4"
    return "fp8" if current_platform.supports_fp8() else "bf16"
