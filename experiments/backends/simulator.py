"""`backend=simulator`: virtual time, with each step priced by a cost model."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from experiments.backends.interrupted import Stalled
from experiments.backends.summary import Advance, no_progress_bar, summarize_run
from experiments.config import Setup
from experiments.config.gpus import measured_gpus
from experiments.config.settings import ConstantHardware, LocalHardware
from experiments.folder import Run
from research.core import KVLayout
from research.errors import InputError, Stranded
from research.models.layers import DoesNotFit
from research.models.shape import ModelShape
from research.results.tables import Results
from research.results.work import Peak
from research.settings import check
from research.workloads.client import Workload
from simulator.actors import simulate
from simulator.cost.caveats import caveats, untimed_parts
from simulator.cost.frontend import FrontendCost
from simulator.cost.hardware import GPU
from simulator.cost.profile import Profile
from simulator.cost.scaling import scaled_profile
from simulator.cost.step import ConstantCost, CostModel, Timing
from simulator.link import Links
from simulator.speculation import Acceptance

# hardware=constant has no memory to derive a pool from, so it gets an ample one.
CONSTANT_KV_TOKENS = 1 << 24
GPUS_PER_MACHINE = 8
NOTABLE_SHARE = 0.05  # of a run's steps or tokens, above which a doubt about them is noticed


def read_gpu(hardware: GPU | LocalHardware) -> tuple[GPU, Profile]:
    """Loads the hardware's profile. One that was made on the engine brings its own device."""
    if isinstance(hardware, LocalHardware):
        check("hardware.profile", hardware.profile, str)
    elif not hardware.profile:
        return hardware, scaled_profile(hardware, measured_gpus())
    profile = Profile.load(str(hardware.profile))
    if profile.device:
        if hardware.tensor_parallel != 1:
            raise InputError(
                "hardware.tensor_parallel must be 1 with a profile of the engine, "
                "which runs on one device"
            )
        return profile.device.as_gpu(), profile
    if isinstance(hardware, LocalHardware):
        raise InputError(
            "hardware.profile is of a GPU's operators, so also name that GPU with hardware="
        )
    return hardware, profile


class SimulatorBackend:
    def __init__(self, setup: Setup, profile: Profile | None = None) -> None:
        """Raises `DoesNotFit` if the model does not. `profile` replaces the configured one."""
        self._setup = setup
        hardware = setup.settings.hardware
        serving = setup.settings.serving
        kv = serving.kv
        self.profile: Profile | None = None
        self.peak: Peak | None = None
        self.timing: Timing
        if isinstance(hardware, ConstantHardware):
            self.timing = ConstantCost(seconds=hardware.step_s)
            blocks = kv.blocks or math.ceil(CONSTANT_KV_TOKENS / kv.block_size)
        else:
            gpu, configured = read_gpu(hardware)
            self.profile = profile or configured
            self.peak = _peak(gpu, self.profile, setup.shape)
            self.timing = CostModel(self.profile, gpu, setup.shape, serving.speculation.draft_cost)
            device = self.profile.device or gpu
            blocks = kv.blocks or device.kv_tokens(setup.shape) // kv.block_size
            self._notice_unsuited(self.profile)
            for caveat in caveats(setup.shape, gpu, self.profile):
                setup.notice(caveat)
            self._notice_guessed_links(gpu, self.profile)
            self._notice_several_machines(gpu)
            if kv.blocks and not self.profile.device:
                self._notice_weights_too_large(gpu)
        self._frontend = FrontendCost(setup.settings.frontend, self.profile)
        swap_blocks = blocks if kv.swap_blocks is None else kv.swap_blocks
        layout = KVLayout.of(setup.shape.shard(hardware.tensor_parallel))
        self.limits = replace(serving.limits(setup.shape, blocks, swap_blocks), layout=layout)
        if self.profile and self.profile.frontend_keeps_order:
            self.limits = replace(self.limits, frontend_keeps_order=True)

    def simulate(self, workload: Workload, advance: Advance = no_progress_bar) -> Results:
        """Returns the results alone, for a caller that needs no summary."""
        settings = self._setup.settings
        record = simulate(
            workload,
            self._setup.fleet(),
            self.limits,
            self.timing,
            acceptance=Acceptance(settings.serving.speculation.acceptance_rate, settings.seed),
            links=self._links(),
            frontend_s=self._frontend.seconds,
            progress=advance,
            charge_hooks=settings.charge_hooks,
        )
        return Results(record, workload)

    def run(self, workload: Workload, advance: Advance = no_progress_bar) -> Run:
        try:
            results = self.simulate(workload, advance)
        except Stranded as error:
            run = self._summarize(workload, Results(error.record, workload))
            raise Stalled(str(error), run) from None
        return self._summarize(workload, results)

    def close(self) -> None:
        pass

    def _summarize(self, workload: Workload, results: Results) -> Run:
        about: dict[str, Any] = {"simulated": True, "profile": None}
        if self.profile:
            outside = _share_outside(results, self.profile)
            if outside > NOTABLE_SHARE:
                self._notice_out_of_range(self.profile, outside)
            untimed = untimed_parts(self._setup.shape, self.profile)
            about["profile"] = {
                "name": self.profile.name,
                "calibrated": self.profile.calibrated and not untimed,
                "steps_outside_fitted_range": outside,
            }
        for caveat in self._frontend.caveats(results.requests):
            self._setup.notice(caveat)
        self._notice_optimistic_hits(results)
        return summarize_run(
            self._setup, workload, results, limits=self.limits, peak=self.peak, about=about
        )

    def _links(self) -> Links:
        """Every GPU sends its own shard of a block, over its own link."""
        cluster = self._setup.settings.cluster
        scale = self.peak.kv_scale if self.peak else 1
        block_bytes = self.limits.block_bytes * scale
        block_s = block_bytes / (cluster.link_gb_per_s * 1e9) if cluster.link_gb_per_s else 0
        return Links(block_s, cluster.link_latency_s)

    def _notice_unsuited(self, profile: Profile) -> None:
        setup = self._setup
        if not profile.calibrated:
            setup.notice(
                f"this hardware is uncalibrated: its step times are scaled from {profile.source}"
            )
        if profile.device and profile.device.model_weights != setup.shape.weights:
            setup.notice(
                f"profile {profile.name} was fitted on another model ({profile.device.model}); "
                "set model="
            )

    def _notice_guessed_links(self, gpu: GPU, profile: Profile) -> None:
        ways = gpu.tensor_parallel
        is_measured = gpu.profile and f"all_reduce_{ways}" in profile.curves
        is_stated = self._setup.settings.config["hardware"].get("link_gb_per_s")
        if ways > 1 and not is_measured and not is_stated:
            self._setup.notice(
                f"set hardware.link_gb_per_s: the links between the {ways} GPUs are a guess of "
                f"{gpu.link_gb_per_s:g} GB/s one way, and can change latencies severalfold "
                "(PCIe 4 gives about 16, and an H100's NVLink 450)"
            )

    def _notice_several_machines(self, gpu: GPU) -> None:
        is_users = "hardware.link_gb_per_s" in self._setup.invocation.given
        if gpu.tensor_parallel > GPUS_PER_MACHINE and not is_users:
            self._setup.notice(
                f"all {gpu.tensor_parallel} GPUs are taken to be linked at "
                f"{gpu.link_gb_per_s:g} GB/s, but a machine usually has {GPUS_PER_MACHINE}; "
                "set hardware.link_gb_per_s and hardware.link_latency_s to those between machines"
            )

    def _notice_weights_too_large(self, gpu: GPU) -> None:
        try:
            gpu.kv_tokens(self._setup.shape)
        except DoesNotFit as error:
            self._setup.notice(f"{error}. It is simulated only because kv.blocks is set")

    def _notice_optimistic_hits(self, results: Results) -> None:
        layout = self.limits.layout
        requests = results.requests
        hits = requests["cached_tokens"]
        if not layout.state_bytes:
            hits = hits[requests["prompt_tokens"] > layout.window]
        if hits.sum() > NOTABLE_SHARE * requests["prompt_tokens"].sum():
            self._setup.notice(
                "prefix cache hits are optimistic: each is taken to find the window or the "
                "recurrent state at its end, which a real server keeps only in some places"
            )

    def _notice_out_of_range(self, profile: Profile, share: float) -> None:
        fitted = ", ".join(f"{most:,.0f} {name}" for name, most in profile.fitted_range.items())
        self._setup.notice(
            f"{share:.0%} of steps are outside the range that profile {profile.name} "
            f"was fitted on ({fitted})"
        )


def _peak(gpu: GPU, profile: Profile, model: ModelShape) -> Peak:
    """Returns what one replica can do at best: as measured, or else by the datasheet."""
    if profile.device:
        return profile.device.peak()
    gpus = gpu.tensor_parallel
    speedup = max(gpu.speedup(group.precision) for group in model.groups)
    return Peak(gpu.tflops * 1e12 * gpus * speedup, gpu.memory_gb_per_s * 1e9 * gpus)


def _share_outside(results: Results, profile: Profile) -> float:
    """Returns the share of steps that are larger than any that the profile was fitted on."""
    plans = results.plans
    most = profile.fitted_range
    if not most or not len(plans["steps"]):
        return 0.0
    tokens = plans["prefill_tokens"] + plans["decode_tokens"] + plans["padding_tokens"]
    outside = tokens > most["tokens"]
    outside |= plans["running"] > most["decodes"]
    steps_outside = np.where(outside, plans["steps"], results.steps_past_context(most["context"]))
    return float(steps_outside.sum() / plans["steps"].sum())
