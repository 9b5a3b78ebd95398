"""Rebuilds the shipped profiles from the public measurements.

Each fit is also scored on runs that it did not see, and the profile carries those errors.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from experiments.accuracy.constants import fit_overheads
from experiments.accuracy.measurements import Measurement
from experiments.accuracy.scores import absolute_errors
from experiments.accuracy.shared_constants import fit_shared, response_of
from experiments.accuracy.sources import read_measurements
from experiments.config.compose import compose_setup
from research.results.history import Table
from simulator.cost.profile import Overheads, Profile
from simulator.fitting.aiconfigurator import find_tables, read_aiconfigurator
from simulator.fitting.operators import fit_operators
from simulator.fitting.tables import read_timings
from simulator.fitting.timings import OperatorTimings

HeldOut = dict[str, Table]  # for each group of runs, each metric's error in each run

TABLES = {
    "h100": "aiconfigurator/h100_sxm",
    "h200": "aiconfigurator/h200_sxm",
    "b200": "aiconfigurator/b200_sxm",
    "l40s": "aiconfigurator/l40s",
    "a100": "aiconfigurator/a100_sxm",
    "rtx4090": "llmservingsim/profiler/perf/RTX4090",
    "rtx_pro_6000": "llmservingsim/profiler/perf/RTXPRO6000",
}
# Dense int4 was timed on the H200 alone. The H100 is the same chip, so it takes the same ratios.
INT4_RATIOS = {"h100": "aiconfigurator/h200_sxm"}
CLOSED_LOOP_RUNS = ["aiconfigurator/inferencex_runs.csv", "aiconfigurator/silicon_sample.csv"]
RTX_RUNS = {
    "rtx4090": "llmservingsim/bench/examples/RTX4090/Llama-3.1-8B",
    "rtx_pro_6000": "llmservingsim/bench/examples/RTXPRO6000/Llama-3.1-8B",
}
# Ours: vLLM 0.26 with one client, which sent token ids.
LIGHT_LOAD_RUN = "ours/h200_one_client.csv"
LIGHT_LOAD_SERVER = [
    "policy=vllm",
    "hardware=h200",
    "model=llama3_8b",
    "kv.prefix_cache=false",
    "workload.concurrency=1",
]

# Every GPU gets the same values of these, fitted from the round numbers below.
SHARED_CONSTANTS = ["kernel_scale", "full_load_scale", "host_s", "host_row_s", "launch_s"]
START = Overheads(
    full_load_scale=1.3,
    host_s=1e-3,
    host_row_s=2e-5,
    launch_s=4e-4,
    graph_launch_s=2e-4,
    # Closed loops cannot tell the front end from slow prompts, so it was measured on its own.
    frontend_s=5.7e-3,  # the light-load run's TTFT, less its time inside the engine
    frontend_token_s=3e-6,  # a tokenizer takes 2 to 3
)
LONGEST_PROMPT = 8192  # of the closed-loop runs
SHARED_GPUS = ("h100", "h200", "b200")
SHARED_SOURCE = "vLLM's runs on the H100, H200 and B200"


def rebuild_profiles(data: Path) -> Iterator[Profile]:
    """Yields each shipped profile as soon as it is fitted. `data` holds every source."""
    operators = {name: fit_operators(name, _timings(data, name)) for name in TABLES}
    runs = read_measurements([str(data / table) for table in CLOSED_LOOP_RUNS])
    runs = [run for run in runs if run.group.startswith("vllm")]
    overheads, held_out = _shared_constants(runs, operators)

    # Only the light-load run has prompts that are short enough for a CUDA graph.
    light_load = light_load_run(data)
    h200 = replace(operators["h200"], overheads=overheads)
    overheads = fit_overheads(h200, [light_load], ["graph_launch_s"]).overheads

    for name, profile in operators.items():
        own_runs = [run.fingerprint for run in [*runs, light_load] if _gpu(run) == name]
        profile = replace(
            profile, overheads=overheads, fitted_runs=own_runs, longest_fitted_prompt=LONGEST_PROMPT
        )
        if name in RTX_RUNS:
            yield _fitted_to_own_run(profile, read_measurements(str(data / RTX_RUNS[name])))
        else:
            yield _scored(profile, SHARED_SOURCE, held_out.get(name, {}))


def profile_from_tables(folder: Path) -> Profile:
    """Fits a user's operator timings, and gives them the shipped profiles' constants."""
    timings = read_timings(folder)
    shared = Profile.load("h100")
    overheads = shared.overheads
    if timings.of_real_models:
        overheads = _only_the_hosts(overheads)
    profile = fit_operators(folder.resolve().name, timings)
    # The constants bring with them the runs that they were fitted to.
    runs = [run for name in SHARED_GPUS for run in Profile.load(name).fitted_runs]
    profile = replace(
        profile, overheads=overheads, fitted_runs=runs, longest_fitted_prompt=LONGEST_PROMPT
    )
    return _scored(profile, SHARED_SOURCE, {})


def light_load_run(data: Path) -> Measurement:
    (run,) = read_measurements(str(data / LIGHT_LOAD_RUN), compose_setup(LIGHT_LOAD_SERVER))
    return run


def _timings(data: Path, name: str) -> OperatorTimings:
    if name not in INT4_RATIOS:
        return read_timings(data / TABLES[name])
    borrowed = [table for table in find_tables(data / INT4_RATIOS[name]) if not table.is_vllm]
    return read_aiconfigurator(find_tables(data / TABLES[name]) + borrowed)


def _shared_constants(
    runs: list[Measurement], operators: dict[str, Profile]
) -> tuple[Overheads, dict[str, HeldOut]]:
    """Also returns each GPU's errors, on each group of its runs, from a fit to all the others."""
    responses = []
    groups: dict[str, list[Measurement]] = {}
    for run in runs:
        start = replace(operators[_gpu(run)], overheads=START)
        responses.append(response_of(run, start, SHARED_CONSTANTS))
        groups.setdefault(run.group, []).append(run)

    held_out: dict[str, HeldOut] = {}
    for group, members in groups.items():
        gpu = _gpu(members[0])
        others = [each for each in responses if each.run.group != group]
        unseen = replace(operators[gpu], overheads=fit_shared(START, others, SHARED_CONSTANTS))
        held_out.setdefault(gpu, {})[group] = absolute_errors(members, unseen)
    return fit_shared(START, responses, SHARED_CONSTANTS), held_out


def _only_the_hosts(overheads: Overheads) -> Overheads:
    """LLMServingSim times kernels inside a running model, so they need no scaling."""
    return replace(overheads, kernel_scale=1.0, full_load_scale=1.0)


def _fitted_to_own_run(profile: Profile, runs: list[Measurement]) -> Profile:
    unseen = replace(profile, overheads=_only_the_hosts(profile.overheads))
    held_out = {"its vLLM run": absolute_errors(runs, unseen)}
    fitted = fit_overheads(unseen, runs, ["kernel_scale"])
    return _scored(fitted, "its vLLM run, and the host's from those of other GPUs", held_out)


def _gpu(run: Measurement) -> str:
    return run.setup.settings.hardware.name


def _scored(profile: Profile, fitted_to: str, held_out: HeldOut) -> Profile:
    """Records where the overheads came from, and the errors."""
    errors = dict(profile.held_out_error)
    for group, by_metric in held_out.items():
        for metric, of_runs in by_metric.items():
            errors[f"mean_{metric} on {group}"] = round(float(of_runs.mean()), 4)
            errors[f"worst_{metric} on {group}"] = round(float(of_runs.max()), 4)
    source = f"{profile.source}; overheads from {fitted_to}"
    return replace(profile, source=source, held_out_error=errors)
