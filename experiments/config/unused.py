"""Notices the settings that a user gave and that have no effect.

Each function below looks at one part of a job, and yields the keys that cannot apply to it. Only
those that the user gave are reported, so presets and defaults never raise an alarm. A new key that
applies only sometimes needs a rule here: `tests/experiments/test_any_value.py` fails without one.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from experiments.config.commands import PlanSettings
from experiments.config.logs import LOG_KEYS, is_log, measured_runs
from experiments.config.plugins import is_built_in
from experiments.config.settings import ConstantHardware, LocalHardware, Settings, percentile_key
from research.results.tables import LIMITED_LATENCIES
from research.workloads.settings import Synthetic, Trace
from simulator.cost.hardware import GPU
from simulator.cost.profile import Profile

if TYPE_CHECKING:
    from research.workloads.traces.selection import LoadedTrace

SERVER = "policy kv frontend admission speculation cluster"
CLIENTS = "workload tiers sampling"
PAUSES = "workload.think_s workload.think_sigma workload.max_think_s"
TOOLS = "workload.tool_s workload.tool_sigma"
SEARCH_KEYS = (
    "search slo.attainment slo.itl_p99_s slo.queue_p50_s "
    "slo.ttft_percentile slo.tpot_percentile slo.e2e_percentile"
)


@dataclass(frozen=True)
class Unused:
    """Keys that have no effect on a job."""

    keys: str  # separated by spaces; each also stands for every key under it
    why: str  # it completes "does not apply ..."
    but: str = ""  # the keys under those that do apply

    def covers(self, key: str) -> bool:
        return is_under(key, self.keys) and not is_under(key, self.but)


def unused_notices(given: Collection[str], rules: Iterable[Unused]) -> list[str]:
    """Words a notice for each rule that covers a given key. A key is named only once."""
    notices = []
    left = list(given)
    for rule in rules:
        keys = [key for key in left if rule.covers(key)]
        left = [key for key in left if key not in keys]
        if len(keys) == 1:
            notices.append(f"{keys[0]} does not apply {rule.why}, and is ignored")
        elif keys:
            notices.append(f"{', '.join(keys)} do not apply {rule.why}, and are ignored")
    return notices


def is_under(key: str, names: str) -> bool:
    """Whether a key is one of these names, which spaces separate, or is in such a section."""
    return any(key == name or key.startswith(f"{name}.") for name in names.split())


def in_settings(
    settings: Settings, command: str, policy_label: str, *, in_sweep: bool
) -> Iterator[Unused]:
    """The rules that follow from the settings alone. The broadest reasons come first."""
    if settings.claim and command == "run":
        command = settings.claim.command
    yield from _by_command(settings, command)
    if not in_sweep:
        yield Unused("sweep.baseline sweep.metrics", "outside a sweep")
    yield from _by_measured_runs(settings)
    yield from _by_backend(settings)
    yield from _by_model(settings)
    yield from _by_policy(settings, policy_label)
    if settings.plan:
        yield from _by_plan(settings.plan, settings.hardware.name)
    else:
        yield from _by_fleet(settings)
        yield from _by_hardware(settings)
    yield from _by_arrivals(settings)
    yield from _by_lengths(settings)
    yield from _by_sessions(settings)
    yield from _by_slo(settings)


def in_trace(trace: "LoadedTrace", settings: Trace) -> Iterator[Unused]:
    """The rules that follow from what a workload's file turned out to hold."""
    if not trace.timed:
        keys = "workload.speedup workload.time_unit workload.day_first"
        yield Unused(keys, "to a file without arrival times")
    if "hash_ids" not in trace.fields:
        yield Unused("workload.hash_block_tokens", "to a file without hashes")
    if not any(job.follows for job in trace.jobs):
        yield Unused(PAUSES, "to a file without sessions")
    elif not any(job.arrival_ns for job in trace.jobs):
        yield Unused("workload.speedup", "to sessions that all start at time 0")
    if not trace.drawn_pauses:
        yield Unused("workload.think_s workload.think_sigma", "when every turn has its own")
    if all(job.output_tokens != settings.output_tokens for job in trace.jobs):
        yield Unused("workload.output_tokens", "when every row has its own")
    if all(job.tenant for job in trace.jobs):
        yield Unused("workload.tenants", "when every row names its tenant")
    if not any(job.stop_at_eos for job in trace.jobs):
        yield Unused("sampling.stop", "to outputs of a fixed length")


def in_engine(about: Mapping[str, Any]) -> Iterator[Unused]:
    """The rules that follow from the device and the kernels that a loaded engine has chosen."""
    why = f"to the {about['kernels']} kernels"
    if about["kernels"] != "triton":
        yield Unused("backend.cuda_graphs backend.cudnn", why)
    if about["kernels"] != "simd":
        yield Unused("backend.narrow_weights", why)
    if about["device"].startswith("cpu"):
        yield Unused("backend.memory_utilization", "to a CPU")


def _by_command(settings: Settings, command: str) -> Iterator[Unused]:
    to_it = f"to `{command}`"
    if command == "dashboard":
        workspace = "wandb.mode wandb.project wandb.entity"
        yield Unused(" ".join(settings.config), f"{to_it}, which runs nothing", but=workspace)
        return
    if command not in ("capacity", "plan"):
        yield Unused(SEARCH_KEYS, f"{to_it} (only `capacity` and `plan` search against it)")
    if command not in ("run", "capacity", "serve"):
        yield Unused("perfetto sweep wandb", to_it, but="wandb.mode")
    if command == "simulate":
        yield Unused("report wandb", f"{to_it}, which writes nothing")
    if settings.wandb.mode == "disabled":
        yield Unused("wandb", "with wandb.mode=disabled", but="wandb.mode")
    if command == "serve":
        yield Unused("workload sampling", f"{to_it}, whose clients bring their own")
    if settings.bench:
        yield Unused(f"{CLIENTS} cluster slo", to_it)
        if "simulator" not in settings.bench.suites:
            keys = "bench.trace bench.policies bench.fleet_traces bench.aisimulate"
            yield Unused(keys, "without the simulator suite")
        if not {"host", "simulator"} & set(settings.bench.suites):
            yield Unused("bench.baseline", "without the host or the simulator suite")
        race = "bench.workloads bench.llama_server bench.gguf bench.llama_flags"
        if "engine" not in settings.bench.suites:
            keys = f"{race} bench.vllm_url bench.vllm_workloads {SERVER} model hardware"
            yield Unused(keys, "without the engine suite")
        elif settings.bench.vllm_url is None:
            yield Unused("bench.vllm_workloads", "without bench.vllm_url")
        else:
            yield Unused(race, "beside bench.vllm_url")


def _by_measured_runs(settings: Settings) -> Iterator[Unused]:
    """`validate` and `calibrate` take most settings from what they are given to read."""
    runs = measured_runs(settings.config)
    all_but_hardware = f"{CLIENTS} {SERVER} model slo seed"
    if calibrate := settings.calibrate:
        if calibrate.published:
            keys = f"{all_but_hardware} hardware calibrate"
            yield Unused(keys, "beside calibrate.published", but="calibrate.published")
        if not runs:
            yield Unused("calibrate.fit calibrate.max_factor", "without calibrate.runs")
        if runs or calibrate.tables:
            yield Unused("calibrate.seconds", "unless the engine is timed")
        if not runs and calibrate.tables:
            yield Unused(f"{all_but_hardware} hardware", "to a fit of calibrate.tables")
        elif not runs:
            yield Unused(f"{CLIENTS} policy admission cluster slo", "to timing the engine")
    if not runs:
        yield Unused("workload.latency_unit", "to a replay, which reads no latencies")
        return
    yield Unused("validate.repeats", "to runs that were measured already")
    if any(is_log(Path(run)) for run in runs):
        reading = " ".join(f"workload.{key}" for key in LOG_KEYS)
        yield Unused("workload", "to a log, which is replayed as it is", but=reading)
    else:
        yield Unused(all_but_hardware, "to measured runs that bring their own settings")


def _by_backend(settings: Settings) -> Iterator[Unused]:
    if settings.backend == "simulator":
        yield Unused("sampling speculation.draft_model", "to the simulator, which counts tokens")
    if settings.backend != "engine":
        arithmetic = "model.config.rope_theta model.config.rope_scaling model.config.rms_norm_eps"
        yield Unused(f"model.weights {arithmetic}", "without backend=engine")
    if settings.serving.kv.blocks:
        yield Unused("backend.memory_utilization", "beside kv.blocks")
    if settings.backend == "remote":
        why = "to a remote server (only a later `validate` reads it)"
        yield Unused(f"{SERVER} hardware", why)
    if settings.backend == "engine" and not measured_runs(settings.config):
        if not isinstance(settings.hardware, LocalHardware):
            yield Unused("hardware", "to the engine, which runs on this machine")
        if not settings.validate:  # which goes on to simulate
            links = "cluster.link_gb_per_s cluster.link_latency_s"
            keys = f"speculation.acceptance_rate speculation.draft_cost frontend {links}"
            yield Unused(keys, "to the engine, where it is real and not modelled")
    if not settings.sampling.temperature:
        yield Unused("sampling.top_k sampling.top_p sampling.seed", "at a temperature of 0")


def _by_model(settings: Settings) -> Iterator[Unused]:
    model = settings.model
    if model.path:
        yield Unused("model.name model.hub model.config", "beside model.path")
    elif settings.backend == "engine" and model.weights != "random":
        yield Unused("model.config", "to pretrained weights, which bring their own")


def _by_policy(settings: Settings, label: str) -> Iterator[Unused]:
    policy = settings.policy.example
    yield Unused(" ".join(f"policy.{key}" for key in policy.ignores), f"to {label}")
    if policy.padded:
        yield Unused("speculation kv.host_cache_blocks", "to padded batches")
    kv = settings.serving.kv
    if not kv.prefix_cache:
        yield Unused("kv.host_cache_blocks", "without kv.prefix_cache")
    if not settings.serving.speculation.draft_tokens:
        why = "without speculation.draft_tokens"
        yield Unused("speculation", why, but="speculation.draft_tokens")

    # A user's policy may come to swap, or ask what swapping costs, whatever it starts as.
    plugins = [plugin for plugin in (settings.policy, settings.prefill_policy) if plugin]
    built_in = all(is_built_in(plugin.cls) for plugin in plugins)
    swaps = any(plugin.example.preemption in ("swap", "auto") for plugin in plugins)
    if built_in and not swaps:
        link = "" if kv.used_host_cache_blocks else "hardware.host_gb_per_s"
        yield Unused(f"kv.swap_blocks {link}", "to a policy that does not swap")


def _by_plan(plan: PlanSettings, own_gpu: str) -> Iterator[Unused]:
    fleet = "hardware.tensor_parallel cluster.replicas cluster.prefill_replicas"
    batches = "policy.token_budget policy.max_batch_size"
    yield Unused(f"{fleet} {batches}", "to `plan`, which chooses that by the plan.* keys")
    others = ", ".join(gpu for gpu in plan.prices if gpu != own_gpu)
    if others:
        why = f"to {others}, but only to {own_gpu}, which hardware= names"
        yield Unused("hardware", why, but="hardware.expert_parallel")


def _by_fleet(settings: Settings) -> Iterator[Unused]:
    cluster = settings.cluster
    if not cluster.prefill_replicas:
        keys = "cluster.prefill_policy cluster.link_gb_per_s cluster.link_latency_s"
        yield Unused(keys, "without cluster.prefill_replicas")
    if cluster.replicas == 1 and cluster.prefill_replicas <= 1:
        yield Unused("cluster.router", "with one replica to choose from")


def _by_hardware(settings: Settings) -> Iterator[Unused]:
    gpu = settings.hardware
    if isinstance(gpu, ConstantHardware):
        yield Unused("speculation.draft_cost", "to hardware=constant")
    if not isinstance(gpu, GPU) or settings.backend != "simulator":
        return
    if measured_runs(settings.config):  # each of which has its own GPUs
        return
    links = "hardware.link_gb_per_s hardware.link_latency_s"
    if gpu.profile:
        profile = Profile.load(gpu.profile)
        if profile.device:
            why = "beside a profile of the engine, which brings its own device"
            yield Unused("hardware", why, but="hardware.profile")
        if f"all_reduce_{gpu.tensor_parallel}" in profile.curves:
            yield Unused(links, f"beside profile {profile.name}, whose all-reduces were measured")
    if gpu.tensor_parallel == 1:
        yield Unused(f"{links} hardware.expert_parallel", "without hardware.tensor_parallel")
    if settings.serving.kv.blocks:
        yield Unused("hardware.memory_utilization", "beside kv.blocks")


def _by_arrivals(settings: Settings) -> Iterator[Unused]:
    traffic = settings.traffic
    rates = "workload.rate workload.end_rate workload.speedup"
    if traffic.concurrency:
        keys = f"{rates} workload.arrivals workload.burstiness"
        yield Unused(keys, "beside workload.concurrency")
    if traffic.arrivals == "all_at_once":
        yield Unused(rates, "with workload.arrivals=all_at_once")
    if traffic.arrivals != "gamma":
        yield Unused("workload.burstiness", "without workload.arrivals=gamma")
    if traffic.rate:
        yield Unused("workload.speedup", "beside workload.rate")


def _by_lengths(settings: Settings) -> Iterator[Unused]:
    traffic = settings.traffic
    if not isinstance(traffic, Synthetic):
        return
    yield Unused("sampling.stop", "to outputs of a fixed length")
    sends_text = settings.remote and settings.remote.prompts != "token_ids"
    if settings.backend != "engine" and not sends_text:
        yield Unused("model.tokenizer", "to a synthetic workload, which has no text")
    if not traffic.long_share:
        yield Unused("workload.long_scale", "without workload.long_share")
    if not traffic.system_prompt_tokens:
        yield Unused("workload.system_prompts", "without workload.system_prompt_tokens")
    if not traffic.prompt_sigma:
        yield Unused("workload.max_prompt_tokens", "without workload.prompt_sigma")
    if not traffic.output_sigma:
        yield Unused("workload.max_output_tokens", "without workload.output_sigma")


def _by_sessions(settings: Settings) -> Iterator[Unused]:
    traffic = settings.traffic
    if isinstance(traffic, Synthetic):
        if not traffic.has_sessions:
            first = "workload.first_prompt_tokens workload.first_prompt_sigma"
            keys = f"{PAUSES} {TOOLS} {first} workload.tool_share workload.max_session_tokens"
            yield Unused(keys, "with one turn")
        if not traffic.first_prompt_tokens:
            yield Unused("workload.first_prompt_sigma", "without workload.first_prompt_tokens")
        if not traffic.tool_share:
            yield Unused(TOOLS, "without workload.tool_share")
        if not traffic.tool_s:
            yield Unused("workload.tool_sigma", "without workload.tool_s")
        if traffic.tool_share == 1:
            yield Unused("workload.think_s workload.think_sigma", "when every turn calls a tool")
    if not traffic.think_s:
        yield Unused("workload.think_sigma", "without workload.think_s")


def _by_slo(settings: Settings) -> Iterator[Unused]:
    as_written = settings.config["tiers"].values()
    for limit in LIMITED_LATENCIES:
        if as_written and all(limit in tier for tier in as_written):
            yield Unused(f"slo.{limit}", "when every tier has its own")
        if not any(getattr(tier, limit) for tier in settings.tiers.values()):
            yield Unused(f"slo.{percentile_key(limit)}", f"without slo.{limit}")
