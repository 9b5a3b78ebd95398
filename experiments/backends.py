"""The two ways to run a workload, behind one interface."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from typing import Any, Protocol

import numpy as np

from engines.settings import EngineSettings
from experiments.config import Setup
from research.client import Workload
from research.core.limits import Limits
from research.costs import Costs
from research.errors import InputError
from research.metrics import Peak, summarize
from research.results import Results
from research.settings import Duration, build, check, refuse_unknown
from simulator.actors import simulate
from simulator.cost import ConstantCost, CostModel, Timing
from simulator.hardware import GPU
from simulator.profile import Profile
from simulator.speculation import Acceptance

CONSTANT_KV_TOKENS = 1 << 24  # hardware=constant has no memory to derive a pool from, so it gets an ample one
NOTABLE_SHARE = 0.05  # of steps outside a profile's fitted range

Progress = Callable[[int], None]


@dataclass
class Run:
    results: Results
    summary: dict[str, Any]
    outputs: list[dict[str, Any]] | None = None
    profile: Profile | None = None  # one that gave an engine's policy its estimates


class Backend(Protocol):
    def run(self, workload: Workload, progress: Progress = ...) -> Run: ...


@contextmanager
def open_backend(setup: Setup) -> Iterator[Backend]:
    if not setup.on_engine:
        yield SimulatorBackend(setup)
        return
    backend = EngineBackend(setup)
    try:
        yield backend
    finally:
        backend.deployment.close()


def require_engine() -> None:
    if not all(map(find_spec, ("torch", "safetensors", "psutil"))):
        raise InputError('backend=engine needs the `engine` extra: `make engine`, or pip install ".[engine]"')


def engine_settings(setup: Setup) -> EngineSettings:
    values = {key: value for key, value in setup.config["backend"].items() if key != "name"}
    return build(EngineSettings, values, "backend")


def read_gpu(setup: Setup) -> tuple[GPU, Profile]:
    hardware = setup.config["hardware"]
    if hardware.get("name") == "local":
        refuse_unknown(hardware, ("name", "profile"), "hardware")
        check("hardware.profile", hardware["profile"], str)
    else:
        gpu = build(GPU, hardware, "hardware")
    profile = Profile.load(hardware["profile"]) if hardware["profile"] else Profile.from_datasheet(gpu)
    if profile.device:
        if hardware.get("tensor_parallel", 1) != 1:
            raise InputError(
                "hardware.tensor_parallel must be 1 with a profile of the engine, which runs on one device"
            )
        return profile.device.as_gpu(), profile
    if hardware["name"] == "local":
        raise InputError("hardware.profile is of a GPU's operators, so also name that GPU with hardware=")
    return gpu, profile


class SimulatorBackend:
    def __init__(self, setup: Setup, profile: Profile | None = None) -> None:
        """`profile` replaces the configured one, for fitting."""
        self._setup = setup
        refuse_unknown(setup.config["backend"], ("name",), "backend")
        hardware, kv, shape = setup.config["hardware"], setup.serving.kv, setup.shape
        self.profile: Profile | None = None
        self.peak: Peak | None = None
        if hardware.get("name") == "constant":
            refuse_unknown(hardware, ("name", "step_s"), "hardware")
            check("hardware.step_s", hardware["step_s"], Duration)
            self.timing: Timing = ConstantCost(seconds=hardware["step_s"])
            blocks = kv.blocks or -(-CONSTANT_KV_TOKENS // kv.block_size)
        else:
            gpu, configured = read_gpu(setup)
            self.profile = profile or configured
            self.timing = CostModel(self.profile, gpu, shape, setup.serving.speculation.draft_cost)
            device, ways = self.profile.device, gpu.tensor_parallel
            self.peak = device.peak() if device else Peak(gpu.tflops * 1e12 * ways, gpu.memory_gb_per_s * 1e9 * ways)
            blocks = kv.blocks or (device or gpu).kv_tokens(shape) // kv.block_size
            self._warn_of_profile(self.profile)
        self.limits = setup.serving.limits(shape, blocks, blocks if kv.swap_blocks is None else kv.swap_blocks)

    def simulate(self, workload: Workload, progress: Progress = lambda ended: None) -> Results:
        setup, speculation = self._setup, self._setup.serving.speculation
        acceptance = Acceptance(speculation.acceptance_rate, setup.seed)
        record = simulate(workload, setup.policy(), self.limits, self.timing, acceptance=acceptance, progress=progress)
        return Results(record, workload)

    def run(self, workload: Workload, progress: Progress = lambda ended: None) -> Run:
        setup, results = self._setup, self.simulate(workload, progress)
        about: dict[str, Any] = {"simulated": True, "profile": None}
        if profile := self.profile:
            outside = _share_outside(results, profile)
            about["profile"] = {
                "name": profile.name,
                "calibrated": profile.calibrated,
                "steps_outside_fitted_range": outside,
            }
            if outside > NOTABLE_SHARE:
                limits = ", ".join(f"{most:,.0f} {name}" for name, most in profile.fitted_range.items())
                setup.notice(
                    f"{outside:.0%} of steps are outside the range that profile {profile.name} was fitted on ({limits})"
                )
        return _summarized(setup, workload, results, self.limits, self.peak, about)

    def _warn_of_profile(self, profile: Profile) -> None:
        if not profile.calibrated:
            self._setup.notice("this hardware is uncalibrated: step times come from its datasheet alone")
        if profile.device and profile.device.model_weights != self._setup.shape.weights:
            self._setup.notice(
                f"profile {profile.name} was fitted on another model ({profile.device.model}); set model="
            )


class EngineBackend:
    def __init__(self, setup: Setup) -> None:
        require_engine()
        from engines.deployment import Deployment

        self._setup, settings = setup, engine_settings(setup)
        hardware = setup.config["hardware"]
        if hardware["name"] != "local":
            setup.notice(f"hardware={hardware['name']} does not apply to the engine, which runs on this machine")
        else:
            refuse_unknown(hardware, ("name", "profile"), "hardware")
        self._profile: Profile | None = None
        costs: Costs | None = None
        if hardware["name"] == "local" and hardware["profile"]:
            gpu, self._profile = read_gpu(setup)
            costs = CostModel(self._profile, gpu, setup.shape)
        swaps = setup.policy().preemption in ("swap", "auto")
        self.deployment = deployment = Deployment(setup.checkpoint, settings, setup.serving, swaps=swaps)
        self._costs = costs or deployment.roofline
        self.peak = deployment.peak

    def run(self, workload: Workload, progress: Progress = lambda ended: None) -> Run:
        from engines.play import play

        setup, deployment = self._setup, self.deployment
        textual = setup.model.weights != "random" or any(job.stop_at_eos for job in workload.jobs)
        try:
            tokenizer = setup.tokenizer if textual else None
        except InputError:
            tokenizer = None  # nothing in the workload needed one
        record, texts = play(
            deployment,
            workload,
            setup.policy(),
            costs=self._costs,
            seed=setup.seed,
            tokenizer=tokenizer,
            progress=progress,
        )
        about = {
            "simulated": False,
            "engine": deployment.describe(),
            "profile": self._profile and {"name": self._profile.name, "calibrated": self._profile.calibrated},
            "roofline": asdict(deployment.roofline),
        }
        run = _summarized(setup, workload, Results(record, workload), deployment.limits, self.peak, about)
        made = {sequence.job.id: sequence.output_ids for sequence in record.sequences}
        run.outputs = [
            {
                "id": job.id,
                "token_ids": made[job.id],
                "text": texts.get(job.id, tokenizer and tokenizer.decode(made[job.id])),
            }
            for job in workload.jobs
        ]
        run.profile = self._profile
        return run


def _summarized(
    setup: Setup, workload: Workload, results: Results, limits: Limits, peak: Peak | None, about: dict[str, Any]
) -> Run:
    summary = summarize(results, setup.shape, peak, open_loop=not workload.concurrency)
    described = {
        "labels": setup.labels,
        "overrides": setup.invocation.overrides,
        "workload": workload.description,
        "kv_blocks": limits.blocks,
        "swap_blocks": limits.swap_blocks,
        "model_shape": asdict(setup.shape),
        "peak": peak and asdict(peak),
        "notices": setup.notices,
    }
    return Run(results, summary | {"run": described | about, "config": setup.config})


def _share_outside(results: Results, profile: Profile) -> float:
    plans, most = results.plans, profile.fitted_range
    if not most or not len(plans["steps"]):
        return 0.0
    outside = plans["prefill_tokens"] + plans["decode_tokens"] + plans["padding_tokens"] > most["tokens"]
    outside |= plans["running"] > most["decodes"]
    outside |= plans["longest_context"] > most["context"]
    return float(np.average(outside, weights=plans["steps"]))
