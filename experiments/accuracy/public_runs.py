"""Reads the runs of real servers that LLMServingSim and AIConfigurator publish."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from experiments.accuracy.measurements import Measurement, latencies, mean_latencies
from experiments.backends.simulator import SimulatorBackend
from experiments.config import Setup
from experiments.config.compose import compose_setup, path_override
from research.clock import to_ns
from research.errors import InputError
from research.models.layers import DoesNotFit
from research.workloads.client import Workload
from research.workloads.job import Job

# Their names, and our presets.
GPUS = {
    "RTX4090": "rtx4090",
    "RTXPRO6000": "rtx_pro_6000",
    "h100_sxm": "h100",
    "h200_sxm": "h200",
    "b200_sxm": "b200",
    "l40s": "l40s",
    "a100_sxm": "a100",
}
MODELS = {"Llama-3.1-8B": "llama3_8b", "Llama-3.1-70B": "llama3_70b", "Qwen3-32B": "qwen3_32b"}
# LLMServingSim's record of vLLM's arguments, and our keys.
ENGINE_FLAGS = {
    "max_num_seqs": "policy.max_batch_size",
    "max_num_batched_tokens": "policy.token_budget",
    "max_model_len": "model.max_context_tokens",
    "kv_cache_dtype": "kv.dtype",
    "enable_expert_parallel": "hardware.expert_parallel",
}

REQUESTS_PER_CLIENT = 10  # in the simulation of a closed-loop run


def from_llmservingsim(folder: Path, hardware_overrides: list[str]) -> Measurement:
    """Reads a folder `examples/GPU/MODEL/vllm`, which times each request from inside vLLM."""
    meta = json.loads((folder / "meta.json").read_text(encoding="utf-8"))
    engine = meta["engine_kwargs"]
    model_folder = folder.parent
    gpu = model_folder.parent.name

    if engine.get("data_parallel_size", 1) > 1:
        raise InputError(f"{folder} is a run of data-parallel ranks, which Headway cannot model")
    overrides = _vllm_overrides(
        gpu, meta["model"], engine["tensor_parallel_size"], hardware_overrides
    )
    overrides += [f"{key}={engine[flag]}" for flag, key in ENGINE_FLAGS.items() if engine.get(flag)]
    blocks = meta.get("kv_cache", {}).get("num_gpu_blocks")
    if blocks:
        overrides.append(f"kv.blocks={blocks - 1}")  # vLLM reserves one
    setup = compose_setup([*overrides, *hardware_overrides])

    rows = sorted(_json_lines(folder / "requests.jsonl"), key=_request_number)
    prompts = _prompts(folder, meta["dataset_path"])
    if len(prompts) < len(rows):
        setup.notice(
            f"no {meta['dataset_path']} in any folder above {folder} has the run's prompts, "
            "so they are simulated as sharing no prefix"
        )
        prompts = [None] * len(rows)
    start_s = min(row["queued_ts"] for row in rows)
    jobs = []
    for row, token_ids in zip(rows, prompts, strict=False):
        job = Job(
            row["request_id"],
            prompt_tokens=row["input_toks"],
            output_tokens=row["output_toks"],
            arrival_ns=to_ns(row["queued_ts"] - start_s),
            token_ids=token_ids,
        )
        jobs.append(job)
    measured = latencies(
        ttft_s=np.array([row["first_token_ts"] - row["queued_ts"] for row in rows]),
        e2e_s=np.array([row["last_token_ts"] - row["queued_ts"] for row in rows]),
        output_tokens=np.array([row["output_toks"] for row in rows]),
    )
    name = f"vLLM {meta['vllm_version']}, {gpu}, {model_folder.name}"
    return Measurement(name, setup, Workload(jobs), measured, from_queue=True)


def _json_lines(path: Path) -> list[dict[str, Any]]:
    lines = path.read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines if line.strip()]


def _request_number(row: dict[str, Any]) -> int:
    _, _, number = row["request_id"].rpartition("-")
    return int(number)


def _prompts(folder: Path, dataset_path: str) -> list[tuple[int, ...] | None]:
    """Returns the workload's token ids, if its file is under some folder further up."""
    for root in folder.parents:
        if (root / dataset_path).is_file():
            return [tuple(row["input_tok_ids"]) for row in _json_lines(root / dataset_path)]
    return []


def from_aiconfigurator(
    path: Path, rows: list[dict[str, str]], hardware_overrides: list[str]
) -> list[Measurement]:
    """Reads silicon_sample.csv, where each row has the mean latencies of one closed-loop run.

    The server's flags are unknown, so these are vLLM's defaults of the time. A row whose weights
    or clients do not fit in memory is left out.
    """
    setups: dict[str, Setup] = {}
    measurements = []
    for row in rows:
        ways = int(row["tp_size"])
        _, _, model = row["model_path"].rpartition("/")
        group = f"{row['backend']} {row['backend_version']}, {model}, {ways} x {row['system']}"
        if group not in setups:
            overrides = _vllm_overrides(row["system"], row["model_path"], ways, hardware_overrides)
            overrides += ["workload=fixed", "workload.length_spread=0.1"]
            # vLLM 0.12 did not yet plan ahead by default. TensorRT-LLM 1.0 did.
            overrides.append(f"policy.plan_ahead={row['backend'] != 'vllm'}")
            setups[group] = compose_setup([*overrides, *hardware_overrides])
        measurement = _closed_loop_run(row, setups[group], group)
        if measurement:
            measurements.append(measurement)
    if not measurements:
        raise InputError(f"no run in {path} fits in this hardware's memory")
    return measurements


def _closed_loop_run(row: dict[str, str], setup: Setup, group: str) -> Measurement | None:
    clients = int(row["batch_size"])
    prompt_tokens = int(row["isl"])
    output_tokens = int(row["osl"])
    try:
        limits = SimulatorBackend(setup).limits
    except DoesNotFit:
        return None
    if clients * limits.bytes_for(prompt_tokens + output_tokens) > limits.pool_bytes:
        return None
    workload = setup.workload(
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        concurrency=clients,
        requests=REQUESTS_PER_CLIENT * clients,
    )
    means = mean_latencies(row["silicon_ttft_ms"], row["silicon_tpot_ms"], output_tokens)
    name = f"{clients} clients, {prompt_tokens} in, {output_tokens} out"
    return Measurement(name, setup, workload, means, group)


def _vllm_overrides(gpu: str, model: str, ways: int, hardware_overrides: list[str]) -> list[str]:
    """Returns the overrides that describe a vLLM server. The user's are to follow, and so win."""
    overrides = ["policy=vllm"]
    preset = next((preset for name, preset in MODELS.items() if name in model), None)
    overrides.append(f"model={preset}" if preset else path_override("model.path", model))
    overrides += gpu_override(gpu, hardware_overrides)
    return [*overrides, f"hardware.tensor_parallel={ways}"]


def gpu_override(gpu: str, hardware_overrides: list[str]) -> list[str]:
    """Returns the override that picks our preset for it, or none if the user must pick one."""
    if gpu in GPUS:
        return [f"hardware={GPUS[gpu]}"]
    if not any(text.startswith("hardware=") for text in hardware_overrides):
        raise InputError(f"there is no preset for a GPU called {gpu}; give hardware=")
    return []
