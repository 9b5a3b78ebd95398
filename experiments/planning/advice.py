"""What a plan tells its user."""

import math
import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from experiments import wording
from experiments.backends.simulator import read_gpu
from experiments.config import Setup
from experiments.planning.trials import Layout, Trial, setup_of
from research.cluster.settings import Admission
from simulator.cost.profile import Profile

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Advice = dict[str, Any]
KV_TRANSFER = '{"kv_connector":"NixlConnector","kv_role":"kv_both"}'


def advise(setup: Setup, trial: Trial, fewer: list[Trial], price: float) -> Advice:
    layout, summary = trial.layout, trial.summary
    own = setup_of(setup, layout)
    gpu, profile = read_gpu(own)
    cost, tokens = price * layout.gpus * summary["duration_s"] / 3600, summary["tokens"]
    serve = [
        "vllm",
        "serve",
        own.model.path or own.model.hub,
        "--tensor-parallel-size",
        layout.tensor_parallel,
    ]
    serve += [
        "--max-num-batched-tokens",
        layout.token_budget,
        "--max-num-seqs",
        layout.max_batch_size,
    ]
    serve += [
        "--gpu-memory-utilization",
        gpu.memory_utilization,
        "--block-size",
        own.serving.kv.block_size,
    ]
    serve += ["--no-enable-prefix-caching"] * (not own.serving.kv.prefix_cache)
    serve += ["--kv-transfer-config", KV_TRANSFER] * bool(layout.prefill_replicas)
    if blocks := own.serving.kv.blocks:
        serve += ["--num-gpu-blocks-override", blocks + 1]  # vLLM reserves one
    unlike = {
        f"policy={setup.labels['policy']}": setup.labels["policy"] != "vllm",
        "speculation": own.serving.speculation.draft_tokens,
        "admission control": own.serving.admission != Admission(),
    }
    notices = [
        f"the vllm command leaves out {name}, which was simulated"
        for name, used in unlike.items()
        if used
    ]
    return asdict(layout) | {
        "gpus": layout.gpus,
        "cost_per_hour": price * layout.gpus,
        "cost_per_million_tokens": 1e6 * cost / max(tokens["prompt"] + tokens["output"], 1),
        "cost_per_million_output_tokens": 1e6 * cost / max(tokens["output"], 1),
        "slo_attainment": summary["slo_attainment"],
        "busiest_window_attainment": trial.busiest_attainment,
        **{name: summary[name] for name in ("ttft_s", "tpot_s", "e2e_s")},
        "one_fewer": list(map(why, fewer)) or ["it is already the smallest"],
        "profile_error": _error(profile),
        "notices": summary["run"]["notices"] + notices,
        "vllm": shlex.join(map(str, serve)),
        "overrides": _overrides(setup, layout),
    }


def describe(layout: Layout) -> str:
    ways = f" of {layout.tensor_parallel} GPUs" * (layout.tensor_parallel > 1)
    return f"{layout.gpus} x {layout.gpu} as {wording.layout(layout.replicas, layout.prefill_replicas)}{ways}"


def why(trial: Trial) -> str:
    if not trial.summary:
        return f"{describe(trial.layout)}: {trial.broken[0]}"
    verdict = f"fails on {' and '.join(trial.broken)}" if trial.broken else "passes too"
    return f"{describe(trial.layout)} {verdict}, with {wording.percent(trial.summary['slo_attainment'])} within the SLOs"


def table(advice: list[Advice]) -> wording.Grid:
    header = [
        "GPU",
        "Count",
        "TP",
        "Replicas",
        "Budget",
        "Cap",
        "Cost/h",
        "Per 1M tokens",
        "Per 1M output",
    ]
    rows = [
        [
            *(str(each[key]) for key in ("gpu", "gpus", "tensor_parallel")),
            f"{each['prefill_replicas']}P + {each['replicas']}D"
            if each["prefill_replicas"]
            else str(each["replicas"]),
            *(str(each[key]) for key in ("token_budget", "max_batch_size")),
            *(
                wording.amount(each[f"cost_per_{unit}"])
                for unit in ("hour", "million_tokens", "million_output_tokens")
            ),
            *(wording.percent(each[f"{kind}_attainment"]) for kind in ("slo", "busiest_window")),
        ]
        for each in advice
    ]
    return [*header, "SLO met", "At busiest"], rows


def details(advice: Advice) -> list[list[str]]:
    return [
        *(["One fewer", reason] for reason in advice["one_fewer"]),
        ["Profile error", advice["profile_error"]],
        *(["Note", notice] for notice in advice["notices"]),
        ["Each replica", advice["vllm"]],
        ["Simulate it", shlex.join(["python", "-m", "experiments.run", *advice["overrides"]])],
    ]


def figure(screened: list[Trial], advice: list[Advice], prices: dict[str, float]) -> "Figure":
    from experiments.reports.style import GREY, PALETTE, logarithmic, panels

    figure, axes = panels(2, height=3.8)
    for axis, name in zip(axes, ("ttft_s", "tpot_s"), strict=True):
        for gpu, colour in zip(prices, PALETTE * len(prices), strict=False):
            for trial in (trial for trial in screened if trial.layout.gpu == gpu and trial.summary):
                point = prices[gpu] * trial.layout.gpus, trial.summary[name]["p99"] or math.nan
                axis.plot(
                    *point,
                    "o",
                    color=colour,
                    markerfacecolor="none" if trial.broken else colour,
                    markersize=5,
                )
            chosen = [each for each in advice if each["gpu"] == gpu]
            points = (
                [each["cost_per_hour"] for each in chosen],
                [each[name]["p99"] or math.nan for each in chosen],
            )
            axis.plot(
                *points,
                "*",
                color=colour,
                markeredgecolor="black",
                markersize=15,
                label=gpu,
                zorder=3,
            )
        axis.set(
            xlabel="Cost per hour", ylabel=f"p99 {wording.LATENCIES[name]} (s)", xlim=(0, None)
        )
        if 0 < axis.dataLim.y0 < math.inf:
            logarithmic(axis, "y")
    axes[0].plot([], [], "o", color=GREY, label="met the SLOs in screening")
    axes[0].plot([], [], "o", color=GREY, markerfacecolor="none", label="missed them")
    figure.legend(*axes[0].get_legend_handles_labels(), ncols=7, loc="upper center")
    return figure


def _error(profile: Profile) -> str:
    """The worst on anything that the profile was not fitted to."""
    errors = profile.held_out_error
    by_metric = {
        label: [error for name, error in errors.items() if name.startswith(f"mean_{metric}")]
        for metric, label in wording.LATENCIES.items()
    }
    if worst := [f"{label} {max(each):.1%}" for label, each in by_metric.items() if each]:
        return f"up to {', '.join(worst)} on the means of real runs that it was not fitted to"
    if errors:
        return f"up to {max(errors.values()):.1%} on held-out operator timings; never scored on a whole run"
    return "unknown: it has not been scored on any measurement"


def _overrides(setup: Setup, layout: Layout) -> list[str]:
    ours = {"policy": setup.invocation.choices["policy"], "hardware": layout.gpu}
    ours |= {
        f"{name}.{key}": value
        for name, keys in layout.sections().items()
        for key, value in keys.items()
    }
    stale = ("plan.",) if layout.gpu == setup.config["hardware"]["name"] else ("plan.", "hardware.")
    given = [text for text in setup.invocation.overrides if not text.lstrip("+").startswith(stale)]
    return [text for text in given if text.partition("=")[0] not in ours] + [
        f"{k}={v}" for k, v in ours.items()
    ]
