"""What the backends share: how they report progress, and how they describe a run."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from experiments.config import Setup
from experiments.folder import Run
from research import __version__
from research.clock import NS_PER_S
from research.core import Limits, Record
from research.results.metrics import summarize
from research.results.tables import Results
from research.results.work import Peak
from research.workloads.client import Workload

# Moves a progress bar on by so many. A backend counts the requests that have ended.
Advance = Callable[[int], None]


def no_progress_bar(count: int) -> None:
    """The `Advance` of a caller that shows nothing."""


def summarize_run(
    setup: Setup,
    workload: Workload,
    results: Results,
    *,
    limits: Limits | None,
    peak: Peak | None,
    about: dict[str, Any],
) -> Run:
    """Returns the results with their summary. `about` holds the backend's own keys under `run`."""
    metrics = summarize(results, setup.shape, peak, open_loop=not workload.concurrency)
    if results.sees_steps:
        about = about | {"hooks": _time_in_hooks(results.record)}
    return Run.of(results, metrics | describe_run(setup, workload, limits, peak, about))


def describe_run(
    setup: Setup,
    workload: Workload,
    limits: Limits | None,
    peak: Peak | None,
    about: dict[str, Any],
) -> dict[str, Any]:
    """Returns the part of a summary that is known before the run: `run` and `config`."""
    settings = setup.settings
    prefill_policy = settings.prefill_policy
    description = {
        "version": __version__,
        "policy_hash": settings.policy.source_hash,
        "prefill_policy_hash": prefill_policy.source_hash if prefill_policy else None,
        "router_hash": settings.router.source_hash,
        "labels": asdict(setup.labels),
        "overrides": setup.invocation.overrides,
        "workload": workload.description,
        "rate_unit": workload.rate_unit,
        "kv_blocks": limits.blocks if limits else None,
        "swap_blocks": limits.swap_blocks if limits else None,
        "model_shape": setup.shape.to_json(),
        "memory": _memory(setup, limits, peak),
        "peak": asdict(peak) if peak else None,
        "notices": setup.notices,
        "interrupted": False,
    }
    return {"run": description | about, "config": settings.config}


def _time_in_hooks(record: Record) -> dict[str, Any]:
    """Returns the real time that the policy took on this machine, summed over the replicas."""
    hook_ns = Counter(record.hook_ns)
    total_s = hook_ns.total() / NS_PER_S
    return {
        "total_s": total_s,
        "per_step_s": total_s / record.steps if record.steps else None,
        "by_hook_s": {hook: spent_ns / NS_PER_S for hook, spent_ns in hook_ns.most_common()},
    }


def _memory(setup: Setup, limits: Limits | None, peak: Peak | None) -> dict[str, int] | None:
    """Returns what one replica holds, summed over its GPUs. A remote server's is not known."""
    if limits is None:
        return None
    gpus = 1 if setup.settings.backend == "engine" else setup.settings.hardware.tensor_parallel
    part = setup.shape.shard(gpus)
    weights = gpus * (peak.weight_scale if peak else 1)
    kv = gpus * (peak.kv_scale if peak else 1)
    windowed = part.windowed_kv_bytes_per_token
    return {
        "weight_bytes": round(part.weight_bytes * weights),
        "kv_bytes_per_token": round((part.kv_bytes_per_token - windowed) * kv),
        "windowed_kv_bytes_per_token": round(windowed * kv),
        "state_bytes_per_request": part.state_bytes * gpus,
        "kv_tokens": limits.tokens_that_fit,
    }
