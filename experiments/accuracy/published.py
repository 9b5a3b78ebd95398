"""Rebuilds the shipped profiles from the public measurements, scoring each constant on runs it was not fitted to."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from experiments.accuracy.measurements import Measurement, read_measurements
from experiments.accuracy.scores import fit_overheads, mean_errors
from simulator.cost.profile import Profile
from simulator.fitting.operators import fit_operators
from simulator.fitting.tables import read_timings

TABLES = {
    "h100": "aiconfigurator/h100_sxm",
    "h200": "aiconfigurator/h200_sxm",
    "a100": "aiconfigurator/a100_sxm",
    "rtx4090": "llmservingsim/profiler/perf/RTX4090",
    "rtx_pro_6000": "llmservingsim/profiler/perf/RTXPRO6000",
}
RTX_RUNS = {"rtx4090": "RTX4090", "rtx_pro_6000": "RTXPRO6000"}
# The RTX runs are timed from inside the server and are saturated throughout, so each can settle only one constant.
RTX_CONSTANTS = ["row_s"]
H100_CONSTANTS = ["kernel_scale", "step_s", "row_s", "frontend_s", "frontend_token_s"]


def rebuild_profiles(data: Path) -> Iterator[Profile]:
    operators = {
        name: fit_operators(name, read_timings(data / folder)) for name, folder in TABLES.items()
    }

    runs = {
        name: read_measurements(str(data / "llmservingsim/bench/examples" / gpu / "Llama-3.1-8B"))
        for name, gpu in RTX_RUNS.items()
    }
    fitted = {name: fit_overheads(operators[name], runs[name], RTX_CONSTANTS) for name in runs}
    for name, other in zip(runs, reversed(runs), strict=True):
        borrowed = replace(operators[name], overheads=fitted[other].overheads)
        held_out = {"from_operators_alone": operators[name], f"with_constants_of_{other}": borrowed}
        shipped = fit_overheads(
            fitted[name], runs[name], ["kernel_scale"]
        )  # the card's own, so it cannot be borrowed
        yield _scored(
            shipped,
            "its vLLM run",
            {how: mean_errors(runs[name], each) for how, each in held_out.items()},
        )

    by_ways: dict[int, list[Measurement]] = {}
    for row in read_measurements(str(data / "aiconfigurator/silicon_sample.csv")):
        if row.group.startswith("vllm"):
            by_ways.setdefault(row.setup.config["hardware"]["tensor_parallel"], []).append(row)
    crossed = {
        f"tp{scored}_with_constants_of_tp{ways}": mean_errors(
            by_ways[scored], fit_overheads(operators["h100"], by_ways[ways], H100_CONSTANTS)
        )
        for ways, scored in zip(by_ways, reversed(by_ways), strict=True)
    }
    h100 = fit_overheads(
        operators["h100"], [row for rows in by_ways.values() for row in rows], H100_CONSTANTS
    )
    yield _scored(h100, "the vLLM rows of its silicon_sample.csv", crossed)
    for name in ("h200", "a100"):
        yield _scored(replace(operators[name], overheads=h100.overheads), "the H100's runs", {})


def _scored(profile: Profile, runs: str, held_out: dict[str, dict[str, float]]) -> Profile:
    errors = {
        f"mean_{name}_{how}": error
        for how, each in held_out.items()
        for name, error in each.items()
    }
    return replace(
        profile,
        source=f"{profile.source}; overheads from {runs}",
        held_out_error=profile.held_out_error | errors,
    )
