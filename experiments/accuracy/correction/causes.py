"""Looks for the setting that is wrong, when a run is far from its simulation."""

from bisect import bisect_left
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache

import numpy as np

from experiments.accuracy.correction.replays import Replay
from experiments.accuracy.measurements import METRICS, Measurement
from experiments.config.gpus import gpu_section
from experiments.config.settings import LocalHardware
from experiments.reports import wording
from research.errors import InputError
from research.results.history import Table
from simulator.cost.profile import shipped_profiles

GPU_COUNTS = (1, 2, 4, 8)
# A setting explains a run if the simulation is then within these factors of it.
CLOSE = {"ttft_s": 1.5, "tpot_s": 1.1, "e2e_s": 1.1}
UNITS = {"milliseconds": ("ms", 1e3), "microseconds": ("us", 1e6)}
UNIT_SLACK = 5  # a factor this near to a unit's is taken for it
# The factors by which TPOT, and TTFT beside it, must be off to call for a reason.
NOTABLE = 1.15
FAR = 1.4

OF_ONE_LOAD = (
    "What matters only at some loads: check policy.max_batch_size, policy.token_budget, kv.blocks "
    "and model=. If each request slows a step more than simulated, add row_s to calibrate.fit"
)


def check_unit(replay: Replay) -> None:
    """Raises an `InputError` if the latencies are off by about a power of a thousand."""
    ratios = _ratios(replay.run, replay.uncorrected)
    ratio = ratios.get("tpot_s") or ratios.get("e2e_s")  # queueing leaves TPOT alone
    if not ratio:
        return
    if ratio < UNIT_SLACK / 1e3:
        raise InputError(
            f"the latencies of {replay.run.name} are {1 / ratio:,.0f} times as short as those of "
            f"{simulated_as(replay.run)}. If they are in seconds, set +workload.latency_unit=s"
        )
    for name, (unit, size) in UNITS.items():
        if size / UNIT_SLACK < ratio < size * UNIT_SLACK:
            raise InputError(
                f"the latencies of {replay.run.name} are {ratio:,.0f} times those of "
                f"{simulated_as(replay.run)}. If they are in {name}, set "
                f"+workload.latency_unit={unit}; otherwise check model= and hardware="
            )


def is_notable(factor: float) -> bool:
    return not 1 / NOTABLE < factor < NOTABLE


def simulated_as(run: Measurement) -> str:
    settings = run.setup.settings
    labels = run.setup.labels
    device = f"{settings.hardware.tensor_parallel} x {labels.hardware}"
    if isinstance(settings.hardware, LocalHardware):
        device = "the engine's device"
    return f"{labels.model} on {device} under {labels.policy}"


def likely_causes(replay: Replay) -> list[str]:
    run = replay.run
    ratios = _ratios(run, replay.uncorrected)
    pace = ratios.get("tpot_s") or ratios["e2e_s"]
    wait = ratios.get("ttft_s", pace)
    if _is_one_burst(run) and ratios.get("ttft_s", 0) < pace / FAR:
        return [
            "A closed loop: the requests have no times of arrival, and were replayed all at once. "
            f"Give the number of clients as workload.concurrency; about {_clients(replay):,} "
            "would give these latencies"
        ]
    causes = []
    if is_notable(pace):
        causes.append(
            f"The model, its quantization, the GPU or their number: tokens take "
            f"{wording.times(pace)} as long as simulated. Check model=, model.quantization, "
            "hardware=, hardware.tensor_parallel and cluster.replicas"
        )
    if others := hardware_that_fits(replay):
        causes.append(f"If the model is right, it fits uncorrected with {' or '.join(others)}")
    if pace > NOTABLE and replay.batch == 1 and not run.workload.concurrency:
        causes.append(
            "The times of arrival: hardly any requests overlap as they are replayed. "
            "If they did on the server, check workload.time_unit"
        )
    if wait < min(pace, 1) / FAR:
        causes.append(
            f"A warm prefix cache: TTFT is {wait:.2g} of the simulated one, and a server that has "
            "seen the prompts before skips them. Measure with fresh prompts, or with its cache off"
        )
        causes.append(
            "A smaller policy.token_budget on the server, which answers the first prompts of a "
            "burst sooner. In vLLM it is --max-num-batched-tokens"
        )
    if wait > max(pace, 1) * FAR:
        causes.append(
            f"A queue that the simulation lacks: TTFT is {wording.times(wait)} the simulated one. "
            "Check policy.max_batch_size, policy.token_budget, kv.blocks and workload.concurrency, "
            "and whether the server had other clients"
        )
    return causes or [
        "The log is not all that the server did, or the server's speed changed as it ran",
        "A load so near saturation that the queue magnifies small errors; measure a lower one",
        "The server's settings: check model=, hardware=, policy= and kv.blocks",
    ]


@lru_cache(maxsize=1)  # it is asked again for each candidate, and for the refusal
def hardware_that_fits(replay: Replay) -> list[str]:
    """Returns the overrides of the GPU or of their number under which no correction is needed."""
    if replay.profile.device:
        return []
    setup = replay.run.setup
    own = setup.settings.config["hardware"]
    others = {
        f"hardware.tensor_parallel={ways}": own | {"tensor_parallel": ways}
        for ways in GPU_COUNTS
        if ways != own["tensor_parallel"]
    }
    layout = {key: own[key] for key in ("tensor_parallel", "expert_parallel", "memory_utilization")}
    for name in shipped_profiles():
        if name != own["name"]:
            others[f"hardware={name}"] = gpu_section(name) | layout

    fitting = []
    for override, section in others.items():
        with suppress(InputError):  # the model does not fit there
            other = replace(replay.run, setup=setup.with_sections(hardware=section))
            if _is_close(_ratios(other, other.predict(other.profile()))):
                fitting.append(override)
    return fitting


def _clients(replay: Replay) -> int:
    """Returns the size of the closed loop whose mean E2E is nearest to the run's."""
    run = replay.run

    @cache
    def excess(clients: int) -> float:
        looped = replace(run, workload=replace(run.workload, concurrency=clients))
        return 1 / _ratios(looped, looped.predict(replay.profile))["e2e_s"] - 1

    sizes = range(1, len(run.workload.jobs) + 1)
    enough = bisect_left(sizes, 0.0, key=excess)
    return min(sizes[max(enough - 1, 0) : enough + 1], key=lambda clients: abs(excess(clients)))


def _is_one_burst(run: Measurement) -> bool:
    return not run.workload.concurrency and len({job.arrival_ns for job in run.workload.jobs}) == 1


def _is_close(ratios: dict[str, float]) -> bool:
    return bool(ratios) and all(1 / CLOSE[name] < r < CLOSE[name] for name, r in ratios.items())


def _ratios(run: Measurement, predicted: Table) -> dict[str, float]:
    """Returns the measured mean over the predicted one, for each metric that both have."""
    return {
        metric: float(np.nanmean(run.measured[metric]) / np.nanmean(predicted[metric]))
        for metric in METRICS
        if (run.measured[metric] > 0).any() and (predicted[metric] > 0).any()
    }
