"""What a plan tells its user about one layout: its cost, its margins and how to run it."""

from dataclasses import asdict, dataclass
from typing import Any

from experiments.backends.simulator import read_gpu
from experiments.config import Setup
from experiments.planning.deployment import left_out_of_vllm, run_overrides, vllm_command
from experiments.planning.layouts import SAFE_POOL_SHARE, Layout, kv_pool_tokens, setup_of
from experiments.planning.load import Load
from experiments.planning.periods import Scaling
from experiments.planning.search import PLAIN_ROUTER, Found
from experiments.planning.settling import shows_enough, why_unsettled
from experiments.planning.trial import Trial
from experiments.planning.trials import has_full_window
from experiments.reports import wording
from research.models.shape import ModelShape
from simulator.cost.caveats import untimed_parts
from simulator.cost.hardware import GPU
from simulator.cost.profile import Correction, Profile

ROUTER_NEEDS = {
    "prefix": "sends each request to the replica that has its prefix cached",
    "least_loaded": "sends each request to the replica with the fewest unfinished ones",
}


@dataclass(frozen=True, kw_only=True)
class Advice:
    layout: Layout
    cost_per_hour: float
    cost_per_million_tokens: float
    cost_per_million_output_tokens: float
    slo_attainment: float
    quotas: list[str]  # how each tier did on each limit, if they were not held as one
    fresh_seed_attainment: float | None  # None for a trace
    busiest_window_attainment: float
    ttft_s: dict[str, Any]  # these four are as in summary.json, and of the part that was judged
    tpot_s: dict[str, Any]
    itl_s: dict[str, Any]
    e2e_s: dict[str, Any]
    requests: int  # of the run that this rests on
    window_s: list[float] | None  # the steady part of it that was judged; None is all of it
    settled: bool
    warning: str | None  # why it has not settled
    one_fewer: list[str]  # what happens with fewer GPUs
    scaling: Scaling | None
    calibrated: bool
    profile_error: str
    notices: list[str]
    vllm: str  # the command that starts each replica, or each that decodes
    vllm_prefill: str | None  # and each of the prefill pool
    overrides: list[str]  # of the run that this rests on

    def as_row(self) -> dict[str, Any]:
        """Returns it as plan.json has it, with the layout's fields among its own."""
        fields = asdict(self)
        layout = fields.pop("layout")
        return {**layout, "gpus": self.layout.gpus, **fields}


def advise(setup: Setup, load: Load, found: Found, scaling: Scaling | None, price: float) -> Advice:
    """`price` is of one GPU for an hour."""
    trial = found.trial
    layout = trial.layout
    metrics = trial.metrics
    chosen = setup_of(setup, layout)
    assert isinstance(chosen.settings.hardware, GPU)  # `plan` takes nothing else
    gpu, profile = read_gpu(chosen.settings.hardware)
    cost_per_hour = price * layout.gpus
    cost = cost_per_hour * metrics["duration_s"] / 3600
    tokens = metrics["tokens"]
    settled = _has_settled(load, trial)
    of_run = {"workload.requests": trial.requests} if load.endless else {}
    vllm_prefill = None
    if layout.prefill_replicas:
        vllm_prefill = vllm_command(chosen, "prefill_replicas", gpu)
    of_its_run = [notice for notice in trial.notices if notice not in setup.ignored]
    return Advice(
        layout=layout,
        cost_per_hour=cost_per_hour,
        cost_per_million_tokens=1e6 * cost / max(tokens["prompt"] + tokens["output"], 1),
        cost_per_million_output_tokens=1e6 * cost / max(tokens["output"], 1),
        slo_attainment=trial.attainment,
        quotas=list(map(str, trial.quotas)) if len(trial.quotas) > 1 else [],
        fresh_seed_attainment=found.confirmation.attainment if found.confirmation else None,
        busiest_window_attainment=trial.busiest_attainment,
        ttft_s=metrics["ttft_s"],
        tpot_s=metrics["tpot_s"],
        itl_s=metrics["itl_s"],
        e2e_s=metrics["e2e_s"],
        requests=trial.requests,
        window_s=metrics.get("window_s"),
        settled=settled,
        warning=None if settled else why_unsettled(setup, trial.requests),
        one_fewer=_one_fewer(setup, found),
        scaling=scaling,
        calibrated=trial.calibrated,
        profile_error=_profile_error(profile, chosen.shape),
        notices=of_its_run + _margin(load, found) + _what_deployment_needs(chosen, found),
        vllm=vllm_command(chosen, "replicas", gpu),
        vllm_prefill=vllm_prefill,
        overrides=run_overrides(setup, layout, of_run),
    )


def verdict(trial: Trial) -> str:
    """Returns a sentence on how a layout did."""
    outcome = f"fails on {' and '.join(trial.broken)}" if trial.broken else "passes"
    attainment = wording.percent(trial.attainment)
    return f"{trial.layout.describe()} {outcome}, with {attainment} within the SLOs"


def _one_fewer(setup: Setup, found: Found) -> list[str]:
    sentences = []
    for trial in found.fewer:
        on_fresh_seed = trial.seed != setup.settings.seed
        sentences.append(verdict(trial) + (" on a fresh seed" if on_fresh_seed else ""))
    if sentences:
        return sentences
    if found.trial.layout.tensor_parallel == 1:
        return ["it is already the smallest"]
    return [
        "it has no replica to spare, and no fleet of smaller replicas was found with fewer GPUs"
    ]


def _has_settled(load: Load, trial: Trial) -> bool:
    if load.endless:
        return has_full_window(trial)
    if trial.regime == "burst":
        return True  # it was asked about this very burst, and there is no more of it
    return shows_enough(trial.requests, trial.span_s, trial.stay_s)


def _margin(load: Load, found: Found) -> list[str]:
    if not load.endless:
        return []
    if found.trial.close:
        return ["this is a close call: on other traffic of the same kind it may miss the SLOs"]
    if any(trial.close and trial.regime != "overloaded" for trial in found.fewer):
        return ["one replica fewer is a close call: on some traffic of the same kind it will do"]
    return []


def _what_deployment_needs(chosen: Setup, found: Found) -> list[str]:
    layout = found.trial.layout
    needs = [
        f"the vllm command leaves out {name}, which was simulated"
        for name in left_out_of_vllm(chosen, layout)
    ]
    if found.under_plain_router and layout.router:
        needs.append(
            f"the deployment needs a router that {ROUTER_NEEDS[layout.router]}, as "
            f"cluster.router={layout.router} does. Under {PLAIN_ROUTER}, "
            + verdict(found.under_plain_router)
        )
    if layout.prefill_replicas:
        needs.append(
            "the pools need the nixl package, and a proxy that sends each request to both. "
            "Replicas on one host need their own --port and VLLM_NIXL_SIDE_CHANNEL_PORT"
        )
    pool_tokens = kv_pool_tokens(chosen, layout.token_budget)
    pool_is_estimated = not chosen.settings.serving.kv.blocks
    if pool_is_estimated and layout.max_context_tokens > SAFE_POOL_SHARE * pool_tokens:
        needs.append(
            f"one full context takes {layout.max_context_tokens:,} of an estimated "
            f"{pool_tokens:,} tokens of KV, and vLLM will not start if its own pool is smaller"
        )
    return needs


def _profile_error(profile: Profile, model: ModelShape) -> str:
    """Describes the profile's error on anything that it was not fitted to."""
    if not profile.calibrated:
        return "unknown: this GPU was never measured"
    if parts := untimed_parts(model, profile):
        return f"unknown: it has no timings of {', '.join(parts)}"
    if profile.correction and not profile.correction.left_out_was_seen:
        return _correction_error(profile.correction)
    errors = profile.held_out_error
    means = []
    for metric, label in wording.LATENCIES.items():
        of_metric = [error for name, error in errors.items() if name.startswith(f"mean_{metric}")]
        if of_metric:
            means.append(f"{label} {max(of_metric):.1%}")
    if means:
        return (
            f"a mean error of {', '.join(means)} on the mean latencies of real runs that it was "
            "not fitted to, for the model that it fits worst; single runs and tails are further off"
        )
    if errors:
        return (
            f"a mean error of {max(errors.values()):.1%} on the held-out timings that it fits "
            "worst; single timings are further off, and it was never scored on a whole run"
        )
    return "unknown: it has not been scored on any measurement"


def _correction_error(correction: Correction) -> str:
    left_out = _by_latency(correction.error_after, "mean")
    worst = _by_latency(correction.error_after, "worst")
    return (
        f"an error of {left_out} on the mean latencies of the measurements that calibrate left out "
        f"of its fit, and of up to {worst} in any one of its runs; other loads, models and "
        "layouts, and tails, are further off"
    )


def _by_latency(errors: dict[str, float], kind: str) -> str:
    return ", ".join(
        f"{label} {errors[f'{kind}_{metric}']:.1%}"
        for metric, label in wording.LATENCIES.items()
        if f"{kind}_{metric}" in errors
    )
