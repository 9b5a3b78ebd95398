"""The simulator's whole process, start-up and result files included, beside NVIDIA AISimulate's."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from experiments import terminal, wording
from experiments.benchmarks.settings import BenchSettings
from experiments.config import Setup
from experiments.folder import read_json
from research.errors import HeadwayError, InputError
from research.workloads.settings import Trace
from research.workloads.traces.reader import read_trace

BUDGET, CAP = 512, 128
LATENCIES = ("ttft_s", "tpot_s", "e2e_s")


def bench_simulator(setup: Setup, settings: BenchSettings) -> dict[str, Any]:
    """Llama-3.1-8B on one H100."""
    if settings.trace is None:
        raise InputError("bench.trace must name a trace file for the simulator suite")
    folder, trace = setup.invocation.folder, Path(settings.trace).resolve()
    ours = f"policy.token_budget={BUDGET} policy.max_batch_size={CAP} report=false wandb.mode=disabled workload=trace"
    paths = [f"workload.path='{trace}'", f"hydra.run.dir='{folder / 'headway'}'"]
    commands = {"Headway": [sys.executable, "-m", "experiments.run", *ours.split(), *paths]}
    if settings.aisimulate:
        config = _write_aisimulate_inputs(setup, trace)
        commands["AISimulate"] = [
            settings.aisimulate,
            "predict",
            "-c",
            str(config),
            "--overwrite",
            "--output-dir",
            str(folder / "aisimulate"),
        ]

    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for name, command in [*commands.items()] * settings.repeats:
        began = time.perf_counter()
        process = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"}
        )
        seconds[name].append(time.perf_counter() - began)
        if process.returncode:
            raise HeadwayError(f"{name} failed: {process.stderr.strip()[-500:]}")

    summary = read_json(folder / "headway" / "summary.json")
    means = {"Headway": [summary[name]["mean"] for name in LATENCIES]}
    if settings.aisimulate:
        theirs = json.loads((folder / "aisimulate" / "prediction.json").read_text(encoding="utf-8"))
        means["AISimulate"] = [
            theirs[f"mean_{name}_ms"] / 1e3 for name in ("ttft", "tpot", "e2e_latency")
        ]
    rows = [
        [
            name,
            *map(wording.seconds, (min(times), max(times))),
            f"{min(times) / min(seconds['Headway']):.2f}x",
            *map(wording.seconds, means[name]),
        ]
        for name, times in seconds.items()
    ]
    terminal.say(
        f"{trace.name}: {summary['requests']['submitted']:,} requests; the latencies are simulated means"
    )
    terminal.table(["", "Process", "Slowest", "To Headway", "TTFT", "TPOT", "E2E"], rows)
    return {
        name: {"process_s": seconds[name], **dict(zip(LATENCIES, means[name], strict=True))}
        for name in seconds
    }


def _write_aisimulate_inputs(setup: Setup, trace: Path) -> Path:
    """It reads Mooncake's format. Every block gets a hash of its own, so that neither simulator has cache hits."""
    folder, lines, hashes = setup.invocation.folder, [], range(0)
    for job in read_trace(Trace(path=str(trace)), lambda: setup.tokenizer, {}).jobs:
        hashes = range(hashes.stop, hashes.stop - (-job.prompt_tokens // 512))
        lengths = {"input_length": job.prompt_tokens, "output_length": job.output_tokens}
        lines.append(
            json.dumps({"timestamp": job.arrival_ns / 1e6, **lengths, "hash_ids": list(hashes)})
        )
    (converted := folder / "mooncake.jsonl").write_text("\n".join(lines), encoding="utf-8")
    workers = {"aggregated": {"scheduler": {"max_batched_tokens": BUDGET, "max_sequences": CAP}}}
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
            "workers": workers,
        },
    }
    (path := folder / "aisimulate.yaml").write_text(json.dumps(config), encoding="utf-8")
    return path
