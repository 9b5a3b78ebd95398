"""What is refused as vLLM starts, and what gets a warning."""

import inspect
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from vllm.version import __version__

from engines.vllm.memory import seats_of
from engines.vllm.options import KEYS, SLO, Options
from research.core import likely_slips, mentions, own_hooks
from research.errors import InputError

TESTED_VERSIONS = "0.26 and 0.35"

# vLLM promises none of these. Each method is listed with the name by which it must be called.
METHODS = {
    "schedule": "_mamba_block_aligned_split",
    "finish_requests": "_free_request",
    "_preempt_request": "reset_preempted_req_ids",
}
ATTRIBUTES = (
    "running",
    "requests",
    "waiting.remove_requests",
    "pause_state",
    "max_num_running_reqs",
    "max_num_scheduled_tokens",
    "num_spec_tokens",
    "num_lookahead_tokens",
    "need_mamba_block_aligned_split",
    "scheduler_reserve_full_isl",
    "kv_cache_manager.watermark_blocks",
    "kv_cache_manager.empty_kv_cache_blocks",
    "kv_cache_manager.get_computed_blocks",
    "kv_cache_manager.coordinator.single_type_managers",
    "kv_cache_manager.coordinator.get_num_blocks_to_allocate",
    "kv_cache_manager.block_pool.get_new_blocks",
    "kv_cache_manager.block_pool.free_blocks",
    "kv_cache_manager.block_pool.touch",
)


def check_internals(vllm: Any, stock: type) -> None:
    """Refuses a vLLM that lacks what the plug-in needs. `stock` is its own scheduler's class."""
    missing = [name for name in ATTRIBUTES if not _has(vllm, name)]
    for method, used in METHODS.items():
        if not hasattr(stock, method):
            missing.append(method)
        elif used not in inspect.getsource(getattr(stock, method)):
            missing.append(f"use of {used} in {method}")
    if missing:
        raise InputError(
            f"the scheduler of vLLM {__version__} has no {', '.join(missing)}. "
            f"engines.vllm.Scheduler is tested with vLLM {TESTED_VERSIONS}"
        )


def check_policy(options: Options, vllm: Any) -> None:
    """Refuses whatever vLLM, as it was started, cannot honour. It names them all at once."""
    reasons = [*_beyond_vllm(options, vllm), *_against_its_flags(options, vllm)]
    if reasons:
        name = type(options.policy).__name__
        raise InputError(f"policy {name} cannot run in this vLLM: {'; '.join(reasons)}")


def notices(options: Options, vllm: Any) -> Iterator[str]:
    """Words what will be otherwise than in a simulation, or than the flags suggest."""
    policy = options.policy
    config = vllm.scheduler_config
    yield from likely_slips(policy)
    for key in options.other_keys:
        yield f"{key} is not one of its keys: {', '.join(KEYS)}; and in slo, {', '.join(SLO)}"
    for name in policy.ignores:
        # A pasted preset has every setting, at its default.
        if name in options.given and options.given[name] != getattr(type(policy), name, None):
            yield f"policy.{name} has no effect on {type(policy).__name__}"
    for tier in options.tiers.values():
        if tier.priority:
            yield f"tiers.{tier.name}.priority has no effect: a request brings its own priority"
    if policy.plan_ahead != bool(config.async_scheduling):
        yield f"to simulate this server, set policy.plan_ahead={bool(config.async_scheduling)}"
    if not policy.chunk_prefill and vllm.max_model_len > vllm.max_num_scheduled_tokens:
        yield (
            "the policy runs prompts whole, but vLLM cuts any that is longer than "
            f"--max-num-batched-tokens ({vllm.max_num_scheduled_tokens})"
        )
    if config.policy != "fcfs":
        yield "--scheduling-policy does not order the queue: the policy does"
    if config.long_prefill_token_threshold:
        yield "--long-prefill-token-threshold also cuts what the policy grants"
    if getattr(vllm, "cache_aware_window", 0):
        yield "--cache-aware-admission-window does not order the queue: the policy does"
    if not vllm.scheduler_reserve_full_isl:
        yield "a prompt must fit the pool whole, despite --no-scheduler-reserve-full-isl"


def _beyond_vllm(options: Options, vllm: Any) -> Iterator[str]:
    policy = options.policy
    model = vllm.vllm_config.model_config
    if policy.padded:
        yield "policy.padded is true, and vLLM pads no batch"
    if policy.preemption != "recompute":
        yield f"policy.preemption is {policy.preemption}, and vLLM can only recompute"
    if "retain" in own_hooks(policy):
        yield "it has a retain() hook, and vLLM evicts cached blocks in its own order"
    if mentions(policy, "costs") and options.profile is None:
        yield 'it uses replica.costs, so add a profile, such as "profile": "h100"'
    if vllm.connector is not None:
        yield "--kv-transfer-config moves KV in ways that a policy cannot see"
    if model.runner_type != "generate" or getattr(model, "is_diffusion", False):
        yield "the model does not generate one token after another"
    if not vllm.kv_cache_config.kv_cache_groups:
        yield "the model has no KV cache"


def _against_its_flags(options: Options, vllm: Any) -> Iterator[str]:
    policy = options.policy
    config = vllm.scheduler_config
    seats = seats_of(vllm)
    if policy.token_budget > vllm.max_num_scheduled_tokens:
        yield (
            f"policy.token_budget is {policy.token_budget}, and a step may have only "
            f"{vllm.max_num_scheduled_tokens} tokens: lower it, or raise --max-num-batched-tokens"
        )
    if policy.max_batch_size > seats:
        yield (
            f"policy.max_batch_size is {policy.max_batch_size}, and only {seats} requests may run: "
            "lower it, or raise --max-num-seqs"
        )
    elif policy.pause_displaced and policy.max_batch_size == seats:
        yield (
            "policy.pause_displaced is true, and a paused request keeps its seat in vLLM: "
            f"raise --max-num-seqs above policy.max_batch_size ({seats})"
        )
    chunks = policy.chunk_prefill or "chunk" in own_hooks(policy)
    if chunks and not config.enable_chunked_prefill:
        yield "it runs prompts in chunks, which needs --enable-chunked-prefill"
    if options.given.get("plan_ahead") not in (None, bool(config.async_scheduling)):
        flag = "--async-scheduling" if policy.plan_ahead else "--no-async-scheduling"
        yield f"policy.plan_ahead is {policy.plan_ahead}, which needs {flag}"


def _has(owner: object, dotted_name: str) -> bool:
    try:
        attrgetter(dotted_name)(owner)
    except AttributeError:
        return False
    return True
