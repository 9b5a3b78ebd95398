"""`backend=simulator`."""

from typing import Any

import numpy as np

from experiments.backends.run import Progress, Run, summarized
from experiments.config import Setup
from research.errors import InputError
from research.results.metrics import Peak
from research.results.tables import Results
from research.settings import Duration, build, check, refuse_unknown
from research.workloads.client import Workload
from simulator.actors import simulate
from simulator.cost.hardware import BYTES_PER_VALUE, GPU, shard
from simulator.cost.profile import Profile
from simulator.cost.step import ConstantCost, CostModel, Timing
from simulator.link import Links
from simulator.speculation import Acceptance

CONSTANT_KV_TOKENS = (
    1 << 24
)  # hardware=constant has no memory to derive a pool from, so it gets an ample one
NOTABLE_SHARE = 0.05  # of steps outside a profile's fitted range


def read_gpu(setup: Setup) -> tuple[GPU, Profile]:
    hardware = setup.config["hardware"]
    if hardware.get("name") == "local":
        refuse_unknown(hardware, ("name", "profile"), "hardware")
        check("hardware.profile", hardware["profile"], str)
    else:
        gpu = build(GPU, hardware, "hardware")
    profile = (
        Profile.load(hardware["profile"]) if hardware["profile"] else Profile.from_datasheet(gpu)
    )
    if profile.device:
        if hardware.get("tensor_parallel", 1) != 1:
            raise InputError(
                "hardware.tensor_parallel must be 1 with a profile of the engine, which runs on one device"
            )
        return profile.device.as_gpu(), profile
    if hardware["name"] == "local":
        raise InputError(
            "hardware.profile is of a GPU's operators, so also name that GPU with hardware="
        )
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
            self.peak = (
                device.peak()
                if device
                else Peak(gpu.tflops * 1e12 * ways, gpu.memory_gb_per_s * 1e9 * ways)
            )
            blocks = kv.blocks or (device or gpu).kv_tokens(shape) // kv.block_size
            self._warn_of_profile(self.profile)
        self.limits = setup.serving.limits(
            shape, blocks, blocks if kv.swap_blocks is None else kv.swap_blocks
        )

    def simulate(self, workload: Workload, progress: Progress = lambda ended: None) -> Results:
        setup, speculation = self._setup, self._setup.serving.speculation
        acceptance = Acceptance(speculation.acceptance_rate, setup.seed)
        options = {"acceptance": acceptance, "links": self._links(), "progress": progress}
        return Results(
            simulate(workload, setup.fleet(), self.limits, self.timing, **options), workload
        )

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
                limits = ", ".join(
                    f"{most:,.0f} {name}" for name, most in profile.fitted_range.items()
                )
                setup.notice(
                    f"{outside:.0%} of steps are outside the range that profile {profile.name} was fitted on ({limits})"
                )
        return summarized(setup, workload, results, self.limits, self.peak, about)

    def close(self) -> None:
        pass

    def _links(self) -> Links:
        """Every GPU sends its own shard of a block, over its own link."""
        setup, cluster = self._setup, self._setup.cluster
        part = shard(setup.shape, setup.config["hardware"].get("tensor_parallel", 1))
        block_bytes = part.kv_values_per_token * self.limits.block_size
        block_bytes *= self.peak.kv_bytes if self.peak else BYTES_PER_VALUE
        return Links(
            block_bytes / (cluster.link_gb_per_s * 1e9) if cluster.link_gb_per_s else 0,
            cluster.link_latency_s,
        )

    def _warn_of_profile(self, profile: Profile) -> None:
        if not profile.calibrated:
            self._setup.notice(
                "this hardware is uncalibrated: step times come from its datasheet alone"
            )
        if profile.device and profile.device.model_weights != self._setup.shape.weights:
            self._setup.notice(
                f"profile {profile.name} was fitted on another model ({profile.device.model}); set model="
            )


def _share_outside(results: Results, profile: Profile) -> float:
    plans, most = results.plans, profile.fitted_range
    if not most or not len(plans["steps"]):
        return 0.0
    outside = (
        plans["prefill_tokens"] + plans["decode_tokens"] + plans["padding_tokens"] > most["tokens"]
    )
    outside |= plans["running"] > most["decodes"]
    outside |= plans["longest_context"] > most["context"]
    return float(np.average(outside, weights=plans["steps"]))
