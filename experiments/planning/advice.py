"""What a plan tells its user about one layout: its cost, its margins and how to run it."""

import json
import shlex
from dataclasses import asdict, dataclass
from typing import Any

from experiments.backends.simulator import read_gpu
from experiments.config import Setup
from experiments.planning.trials import Layout, Trial, setup_of
from experiments.reports import wording
from research.cluster.settings import Admission
from simulator.cost.hardware import GPU
from simulator.cost.profile import Profile

KV_TRANSFER = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}


@dataclass(frozen=True, kw_only=True)
class Advice:
    layout: Layout
    cost_per_hour: float
    cost_per_million_tokens: float
    cost_per_million_output_tokens: float
    slo_attainment: float
    busiest_window_attainment: float
    ttft_s: dict[str, Any]  # these three are as in summary.json
    tpot_s: dict[str, Any]
    e2e_s: dict[str, Any]
    one_fewer: list[str]  # what happens with fewer GPUs
    profile_error: str
    notices: list[str]
    vllm: str  # the command that starts each replica
    overrides: list[str]  # of the run that simulates it

    def as_row(self) -> dict[str, Any]:
        """Returns it as plan.json has it, with the layout's fields among its own."""
        fields = asdict(self)
        layout = fields.pop("layout")
        return {**layout, "gpus": self.layout.gpus, **fields}


def advise(setup: Setup, trial: Trial, fewer: list[Trial], price: float) -> Advice:
    """`fewer` are the trials of the next smaller layouts, and `price` is of one GPU for an hour."""
    layout = trial.layout
    summary = trial.summary
    chosen = setup_of(setup, layout)
    assert isinstance(chosen.settings.hardware, GPU)  # `plan` takes nothing else
    gpu, profile = read_gpu(chosen.settings.hardware)
    cost_per_hour = price * layout.gpus
    cost = cost_per_hour * summary["duration_s"] / 3600
    tokens = summary["tokens"]
    return Advice(
        layout=layout,
        cost_per_hour=cost_per_hour,
        cost_per_million_tokens=1e6 * cost / max(tokens["prompt"] + tokens["output"], 1),
        cost_per_million_output_tokens=1e6 * cost / max(tokens["output"], 1),
        slo_attainment=summary["slo_attainment"],
        busiest_window_attainment=trial.busiest_attainment,
        ttft_s=summary["ttft_s"],
        tpot_s=summary["tpot_s"],
        e2e_s=summary["e2e_s"],
        one_fewer=[verdict(each) for each in fewer] or ["it is already the smallest"],
        profile_error=_profile_error(profile),
        notices=summary["run"]["notices"] + _left_out_of_vllm_command(chosen),
        vllm=_vllm_command(chosen, layout, gpu),
        overrides=_run_overrides(setup, layout),
    )


def describe(layout: Layout) -> str:
    pools = wording.layout(layout.replicas, layout.prefill_replicas)
    text = f"{layout.gpus} x {layout.gpu} as {pools}"
    if layout.tensor_parallel > 1:
        text += f" of {layout.tensor_parallel} GPUs"
    return text


def verdict(trial: Trial) -> str:
    """Returns a sentence on how a layout did."""
    name = describe(trial.layout)
    broken = " and ".join(trial.broken)
    if not trial.summary:
        return f"{name}: {broken}"
    outcome = f"fails on {broken}" if broken else "passes too"
    attainment = wording.percent(trial.summary["slo_attainment"])
    return f"{name} {outcome}, with {attainment} within the SLOs"


def _vllm_command(setup: Setup, layout: Layout, gpu: GPU) -> str:
    kv = setup.settings.serving.kv
    words: list[object] = ["vllm", "serve", setup.settings.model.source]
    words += ["--tensor-parallel-size", layout.tensor_parallel]
    words += ["--max-num-batched-tokens", layout.token_budget]
    words += ["--max-num-seqs", layout.max_batch_size]
    words += ["--gpu-memory-utilization", gpu.memory_utilization]
    words += ["--block-size", kv.block_size]
    if not kv.prefix_cache:
        words += ["--no-enable-prefix-caching"]
    if layout.prefill_replicas:
        words += ["--kv-transfer-config", json.dumps(KV_TRANSFER, separators=(",", ":"))]
    if kv.blocks:
        words += ["--num-gpu-blocks-override", kv.blocks + 1]  # vLLM reserves one
    return shlex.join(map(str, words))


def _left_out_of_vllm_command(setup: Setup) -> list[str]:
    serving = setup.settings.serving
    left_out = []
    if setup.labels.policy != "vllm":
        left_out.append(f"policy={setup.labels.policy}")
    if serving.speculation.draft_tokens:
        left_out.append("speculation")
    if serving.admission != Admission():
        left_out.append("admission control")
    return [f"the vllm command leaves out {name}, which was simulated" for name in left_out]


def _profile_error(profile: Profile) -> str:
    """Describes the profile's worst error on anything that it was not fitted to."""
    errors = profile.held_out_error
    worst = []
    for metric, label in wording.LATENCIES.items():
        of_metric = [error for name, error in errors.items() if name.startswith(f"mean_{metric}")]
        if of_metric:
            worst.append(f"{label} {max(of_metric):.1%}")
    if worst:
        return f"up to {', '.join(worst)} on the means of real runs that it was not fitted to"
    if errors:
        return (
            f"up to {max(errors.values()):.1%} on held-out operator timings; "
            "never scored on a whole run"
        )
    return "unknown: it has not been scored on any measurement"


def _run_overrides(setup: Setup, layout: Layout) -> list[str]:
    """Returns the user's overrides that still apply, followed by what the plan chose."""
    chosen: dict[str, object] = {"policy": setup.invocation.presets["policy"]}
    chosen["hardware"] = layout.gpu
    for section, keys in layout.sections().items():
        for key, value in keys.items():
            chosen[f"{section}.{key}"] = value

    stale = ["plan."]
    if layout.gpu != setup.settings.hardware.name:
        stale.append("hardware.")
    kept = []
    for override in setup.invocation.overrides:
        key, _, _ = override.partition("=")
        if key not in chosen and not key.lstrip("+").startswith(tuple(stale)):
            kept.append(override)
    return kept + [f"{key}={value}" for key, value in chosen.items()]
