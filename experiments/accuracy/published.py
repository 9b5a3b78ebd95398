"""Rebuilds the shipped profiles from the public measurements.

Each fit is also scored on runs that it did not see, and the profile carries those errors.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, permutations
from pathlib import Path

from experiments.accuracy.measurements import Measurement
from experiments.accuracy.scores import fit_overheads, mean_errors
from experiments.accuracy.sources import read_measurements
from simulator.cost.profile import Profile
from simulator.fitting.operators import OperatorTimings, fit_operators
from simulator.fitting.tables import read_timings

TABLES = {
    "h100": "aiconfigurator/h100_sxm",
    "h200": "aiconfigurator/h200_sxm/vllm-0.25.0",
    "b200": "aiconfigurator/b200_sxm",
    "l40s": "aiconfigurator/l40s",
    "a100": "aiconfigurator/a100_sxm",
    "rtx4090": "llmservingsim/profiler/perf/RTX4090",
    "rtx_pro_6000": "llmservingsim/profiler/perf/RTXPRO6000",
}
# Later tables, for the formats of experts that those above lack.
MORE_EXPERTS = {"h100": "aiconfigurator/h100_sxm/vllm-0.25.0"}
RTX_RUNS = {
    "rtx4090": "llmservingsim/bench/examples/RTX4090/Llama-3.1-8B",
    "rtx_pro_6000": "llmservingsim/bench/examples/RTXPRO6000/Llama-3.1-8B",
}
H100_RUNS = "aiconfigurator/silicon_sample.csv"

# The RTX runs are timed from inside the server and are saturated throughout, so each can settle
# only one constant.
RTX_CONSTANTS = ["row_s"]
H100_CONSTANTS = ["kernel_scale", "step_s", "row_s", "frontend_s", "frontend_token_s"]


def rebuild_profiles(data: Path) -> Iterator[Profile]:
    """Yields each shipped profile as soon as it is fitted. `data` holds both sources."""
    operators = {name: fit_operators(name, _timings(data, name)) for name in TABLES}
    yield from _rtx_profiles(data, operators)
    h100 = _h100_profile(data, operators["h100"])
    yield h100
    for name in ("h200", "b200", "l40s", "a100"):  # these have no runs of their own
        yield _scored(replace(operators[name], overheads=h100.overheads), "the H100's runs", {})


def _timings(data: Path, name: str) -> OperatorTimings:
    timings = read_timings(data / TABLES[name])
    if name not in MORE_EXPERTS:
        return timings
    later = read_timings(data / MORE_EXPERTS[name])
    source = f"{timings.source}, with some experts from {Path(MORE_EXPERTS[name]).name}"
    return replace(timings, source=source, experts=later.experts | timings.experts)


def _rtx_profiles(data: Path, operators: dict[str, Profile]) -> Iterator[Profile]:
    """Each card is scored with no constants, and with those of the other card."""
    runs = {name: read_measurements(str(data / folder)) for name, folder in RTX_RUNS.items()}
    fitted = {name: fit_overheads(operators[name], runs[name], RTX_CONSTANTS) for name in runs}
    for name, other in permutations(runs):
        borrowed = replace(operators[name], overheads=fitted[other].overheads)
        held_out = {
            "from_operators_alone": mean_errors(runs[name], operators[name]),
            f"with_constants_of_{other}": mean_errors(runs[name], borrowed),
        }
        # This constant is the card's own, so it cannot be borrowed, and is fitted last.
        shipped = fit_overheads(fitted[name], runs[name], ["kernel_scale"])
        yield _scored(shipped, "its vLLM run", held_out)


def _h100_profile(data: Path, operators: Profile) -> Profile:
    """The runs at each tensor parallelism are scored with the constants of those at the other."""
    by_ways: dict[int, list[Measurement]] = {}
    for run in read_measurements(str(data / H100_RUNS)):
        if run.group.startswith("vllm"):
            by_ways.setdefault(run.setup.settings.hardware.tensor_parallel, []).append(run)
    held_out = {}
    for fitted_on, scored_on in permutations(by_ways, 2):
        fitted = fit_overheads(operators, by_ways[fitted_on], H100_CONSTANTS)
        how = f"tp{scored_on}_with_constants_of_tp{fitted_on}"
        held_out[how] = mean_errors(by_ways[scored_on], fitted)
    shipped = fit_overheads(operators, list(chain(*by_ways.values())), H100_CONSTANTS)
    return _scored(shipped, "the vLLM rows of its silicon_sample.csv", held_out)


def _scored(profile: Profile, fitted_to: str, held_out: dict[str, dict[str, float]]) -> Profile:
    """Records where the overheads came from. `held_out` has each metric's error in each test."""
    errors = dict(profile.held_out_error)
    for how, by_metric in held_out.items():
        for metric, error in by_metric.items():
            errors[f"mean_{metric}_{how}"] = error
    source = f"{profile.source}; overheads from {fitted_to}"
    return replace(profile, source=source, held_out_error=errors)
