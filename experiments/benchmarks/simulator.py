"""The simulator's whole process, with start-up and result files, beside NVIDIA AISimulate's."""

import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from experiments.config import Setup
from experiments.config.commands import BenchSettings
from experiments.folder import read_json
from experiments.reports import terminal, wording
from research.errors import HeadwayError, InputError
from research.workloads.job import Job
from research.workloads.settings import Trace
from research.workloads.traces.reader import read_trace

TOKEN_BUDGET = 512
MAX_BATCH_SIZE = 128
MOONCAKE_BLOCK_TOKENS = 512
# Our name for each latency, and AISimulate's for its mean.
LATENCIES = {"ttft_s": "mean_ttft_ms", "tpot_s": "mean_tpot_ms", "e2e_s": "mean_e2e_latency_ms"}


def bench_simulator(setup: Setup, options: BenchSettings) -> dict[str, Any]:
    """Times a trace on Llama-3.1-8B and one H100. Returns each simulator's entry in bench.json."""
    if options.trace is None:
        raise InputError("bench.trace must name a trace file for the simulator suite")
    trace = Path(options.trace).resolve()
    ours = setup.invocation.folder / "headway"
    theirs = setup.invocation.folder / "aisimulate"
    commands = {"Headway": _our_command(trace, ours)}
    if options.aisimulate:
        config = _write_aisimulate_inputs(setup, trace)
        flags = ["-c", str(config), "--overwrite", "--output-dir", str(theirs)]
        commands["AISimulate"] = [options.aisimulate, "predict", *flags]

    entries: dict[str, dict[str, Any]] = {name: {"process_s": []} for name in commands}
    for _ in range(options.repeats):  # in turns, since a shared machine's speed drifts
        for name, command in commands.items():
            entries[name]["process_s"].append(_time_process(name, command))

    summary = read_json(ours / "summary.json")
    entries["Headway"] |= {metric: summary[metric]["mean"] for metric in LATENCIES}
    if options.aisimulate:
        prediction = json.loads((theirs / "prediction.json").read_text(encoding="utf-8"))
        entries["AISimulate"] |= {name: prediction[key] / 1e3 for name, key in LATENCIES.items()}

    submitted = summary["requests"]["submitted"]
    terminal.say(f"{trace.name}: {submitted:,} requests; the latencies are simulated means")
    our_best_s = min(entries["Headway"]["process_s"])
    rows = [_row(name, entry, our_best_s) for name, entry in entries.items()]
    terminal.table(["", "Process", "Slowest", "To Headway", "TTFT", "TPOT", "E2E"], rows)
    return entries


def _our_command(trace: Path, out: Path) -> list[str]:
    overrides = [
        f"policy.token_budget={TOKEN_BUDGET}",
        f"policy.max_batch_size={MAX_BATCH_SIZE}",
        "report=false",
        "wandb.mode=disabled",
        "workload=trace",
        f"workload.path='{trace}'",
        f"hydra.run.dir='{out}'",
    ]
    return [sys.executable, "-m", "experiments.run", *overrides]


def _time_process(name: str, command: list[str]) -> float:
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    began = time.perf_counter()
    process = subprocess.run(command, capture_output=True, text=True, env=offline)
    seconds = time.perf_counter() - began
    if process.returncode:
        last_words = process.stderr.strip()[-500:]
        raise HeadwayError(f"{name} failed: {last_words}")
    return seconds


def _row(name: str, entry: dict[str, Any], our_best_s: float) -> list[str]:
    best_s = min(entry["process_s"])
    return [
        name,
        wording.seconds(best_s),
        wording.seconds(max(entry["process_s"])),
        f"{best_s / our_best_s:.2f}x",
        *(wording.seconds(entry[metric]) for metric in LATENCIES),
    ]


def _write_aisimulate_inputs(setup: Setup, trace: Path) -> Path:
    """Writes the trace in a format that AISimulate reads. Returns the path of its config."""
    folder = setup.invocation.folder
    converted = folder / "mooncake.jsonl"
    _write_mooncake(converted, read_trace(Trace(path=str(trace)), lambda: setup.tokenizer, {}).jobs)
    scheduler = {"max_batched_tokens": TOKEN_BUDGET, "max_sequences": MAX_BATCH_SIZE}
    config = {
        "traffic": {
            "source": {"type": "trace", "paths": [str(converted)]},
            "load": {"type": "trace_timestamps"},
        },
        "engine": {
            "mode": "aggregated",
            "model": "meta-llama/Meta-Llama-3.1-8B",
            "hardware": "h100_sxm",
            "backend": "vllm",
            "workers": {"aggregated": {"scheduler": scheduler}},
        },
    }
    path = folder / "aisimulate.yaml"
    path.write_text(json.dumps(config), encoding="utf-8")  # JSON is YAML too
    return path


def _write_mooncake(path: Path, jobs: list[Job]) -> None:
    """Every block gets a hash of its own, so that neither simulator has cache hits."""
    lines = []
    next_hash = 0
    for job in jobs:
        blocks = math.ceil(job.prompt_tokens / MOONCAKE_BLOCK_TOKENS)
        row = {
            "timestamp": job.arrival_ns / 1e6,
            "input_length": job.prompt_tokens,
            "output_length": job.output_tokens,
            "hash_ids": list(range(next_hash, next_hash + blocks)),
        }
        lines.append(json.dumps(row))
        next_hash += blocks
    path.write_text("\n".join(lines), encoding="utf-8")
