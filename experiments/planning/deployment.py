"""The commands that a plan prints: to start each pool's replicas, and to simulate the fleet."""

import json
import math
import shlex
from pathlib import Path

from experiments.config import Setup
from experiments.config.build import override_key
from experiments.config.unused import SEARCH_KEYS, is_under
from experiments.planning.layouts import Layout, Pool
from research.cluster.settings import Admission
from research.models.shape import ModelShape
from research.policies import VLLM
from research.policy import Policy
from simulator.cost.hardware import GPU

VLLM_KV_TYPES = {"bf16": "bfloat16", "fp8": "fp8"}
# What vLLM can quantise a 16-bit checkpoint to, as it loads it.
VLLM_QUANTIZATIONS = {"fp8": "fp8_per_tensor", "fp8_block": "fp8_per_block"}
KV_ROLES = {"prefill_replicas": "kv_producer", "replicas": "kv_consumer"}
BLOCK_MULTIPLE = 16  # vLLM's attention kernels take no other block sizes


def vllm_command(chosen: Setup, pool: Pool, gpu: GPU) -> str:
    """Returns what starts one replica of a pool in vLLM 0.35. `chosen` is the layout's setup."""
    settings = chosen.settings
    kv = settings.serving.kv
    policy = _policy_of(chosen, pool)
    context_tokens, _ = settings.serving.context_limit(chosen.shape)
    unchunked = isinstance(policy, VLLM) and not policy.chunk_prefill
    budget = max(policy.token_budget, context_tokens) if unchunked else policy.token_budget

    words: list[object] = ["vllm", "serve", _model(chosen)]
    words += ["--tensor-parallel-size", settings.hardware.tensor_parallel]
    words += ["--max-model-len", context_tokens]
    words += ["--max-num-batched-tokens", budget]
    words += ["--max-num-seqs", min(policy.max_batch_size, budget)]
    words += ["--gpu-memory-utilization", gpu.memory_utilization]
    block_size = BLOCK_MULTIPLE if kv.block_size % BLOCK_MULTIPLE else kv.block_size
    words += ["--block-size", block_size]
    if kv.blocks and _layers_are_alike(chosen.shape):
        blocks = math.ceil(kv.blocks * kv.block_size / block_size)
        words += ["--num-gpu-blocks-override", blocks + 1]  # vLLM reserves one
    if gpu.expert_parallel and chosen.shape.has_experts:  # or vLLM would refuse to start
        words += ["--enable-expert-parallel"]
    if method := _online_quantization(chosen):
        words += ["--quantization", method]
    if kv.dtype != "auto" or chosen.shape.kv_type != "bf16":
        words += ["--kv-cache-dtype", VLLM_KV_TYPES[chosen.shape.kv_type]]
    if not kv.prefix_cache:
        words += ["--no-enable-prefix-caching"]
    if isinstance(policy, VLLM):
        words += _scheduler_flags(policy, context_tokens)
    if settings.prefill_policy:
        transfer = {"kv_connector": "NixlConnector", "kv_role": KV_ROLES[pool]}
        words += ["--kv-transfer-config", json.dumps(transfer, separators=(",", ":"))]
    return shlex.join(map(str, words))


def _layers_are_alike(model: ModelShape) -> bool:
    """Otherwise each of vLLM's blocks serves only some layers, so it counts them differently."""
    return not model.state_bytes and len({group.window for group in model.attention}) == 1


def _online_quantization(chosen: Setup) -> str | None:
    """Returns vLLM's name for `model.quantization`, if it can apply that to the checkpoint."""
    config = chosen.checkpoint.config
    if config.get("quantization_config") or config.get("compression_config"):
        return None
    return VLLM_QUANTIZATIONS.get(str(chosen.settings.model.quantization))


def _policy_of(chosen: Setup, pool: Pool) -> Policy:
    prefill_policy = chosen.settings.prefill_policy
    if prefill_policy and pool == "prefill_replicas":
        return prefill_policy.make()
    return chosen.policy()


def _model(chosen: Setup) -> str:
    """vLLM takes a hub name or a folder, where we also take the folder's config.json."""
    source = chosen.settings.model.source
    path = Path(source).expanduser()
    if path.is_file():
        return str(path.parent)
    return str(path) if path.is_dir() else source


def _scheduler_flags(policy: VLLM, context_tokens: int) -> list[object]:
    flags: list[object] = []
    if policy.order != VLLM.order:
        flags += ["--scheduling-policy", policy.order]
    if not policy.chunk_prefill:
        flags += ["--no-enable-chunked-prefill"]
    elif policy.long_prefill_token_threshold:
        threshold = min(policy.long_prefill_token_threshold, context_tokens)
        flags += ["--long-prefill-token-threshold", threshold]
    if not policy.plan_ahead:
        flags += ["--no-async-scheduling"]
    return flags


def left_out_of_vllm(chosen: Setup, layout: Layout) -> list[str]:
    """Names what was simulated, but is not in the layout's `vllm_command`."""
    serving = chosen.settings.serving
    left_out = []
    for pool in layout.pools:
        left_out += _left_out_of_policy(chosen, pool)
    if serving.kv.block_size % BLOCK_MULTIPLE:
        left_out.append(f"kv.block_size={serving.kv.block_size}")
    if serving.kv.blocks and not _layers_are_alike(chosen.shape):
        left_out.append(f"kv.blocks={serving.kv.blocks}")
    quantization = chosen.settings.model.quantization
    if quantization and not _online_quantization(chosen):
        left_out.append(f"model.quantization={quantization} (serve a checkpoint in that format)")
    if serving.speculation.draft_tokens:
        left_out.append("speculation")
    if serving.admission != Admission():
        left_out.append("admission control")
    tiers = chosen.settings.tiers.values()
    if any(tier.max_batch_size or tier.max_context_tokens for tier in tiers):
        left_out.append("each tier's own cap and context")
    if any(override_key(each).startswith("model.config") for each in chosen.invocation.overrides):
        left_out.append("model.config.*")
    return list(dict.fromkeys(left_out))


def _left_out_of_policy(chosen: Setup, pool: Pool) -> list[str]:
    policy = _policy_of(chosen, pool)
    if type(policy) is not VLLM:
        is_main = type(policy) is chosen.settings.policy.cls
        return [f"policy={chosen.labels.policy if is_main else type(policy).__name__}"]
    no_flag = ("preemption", "reserve_prompt", "rerank_every_s", "pause_displaced", "padded")
    changed = [key for key in no_flag if getattr(policy, key) != getattr(VLLM, key)]
    return [f"policy.{key}={getattr(policy, key)}" for key in changed]


def run_overrides(setup: Setup, layout: Layout, of_run: dict[str, int]) -> list[str]:
    """Returns the user's overrides that still apply, followed by what the plan chose.

    `of_run` has the keys, such as `seed`, by which the run differs from the user's.
    """
    presets = setup.invocation.presets
    is_own_gpu = layout.gpu == setup.settings.hardware.name
    chosen: dict[str, object] = {"policy": presets["policy"]}  # `run` has another default
    chosen |= {"hardware": presets["hardware"]} if is_own_gpu else _choosing(setup, layout.gpu)
    for section, keys in layout.sections().items():
        for key, value in keys.items():
            chosen[f"{section}.{key}"] = value
    chosen |= of_run

    kept = []
    for override in setup.invocation.overrides:
        key = override_key(override.removeprefix("~"))
        if key in chosen or is_under(key, f"plan sweep {SEARCH_KEYS}"):
            continue
        describes_gpu = is_under(key, "hardware") and key != "hardware.expert_parallel"
        if is_own_gpu or not describes_gpu:
            kept.append(override)
    return kept + [f"{key}={value}" for key, value in chosen.items()]


def _choosing(setup: Setup, gpu: str) -> dict[str, object]:
    """Returns the overrides that choose a preset, or one of `plan.gpus`."""
    assert setup.settings.plan
    datasheet = setup.settings.plan.gpus.get(gpu)
    if datasheet is None:
        return {"hardware": gpu}
    values = datasheet | {"name": gpu}
    keys = {f"hardware.{key}": json.dumps(values[key], ensure_ascii=False) for key in values}
    return {"hardware": "datasheet", **keys}
