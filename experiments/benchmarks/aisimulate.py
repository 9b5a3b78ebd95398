"""Gives NVIDIA AISimulate the nearest equal of a simulated run, and reads its answer."""

import json
import math
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from experiments.benchmarks.checkouts import run_process
from research.workloads.job import Job

NS_PER_MS = 1e6
MOONCAKE_BLOCK_TOKENS = 512
# Our name for each latency, and AISimulate's for its mean.
LATENCIES = {"ttft_s": "mean_ttft_ms", "tpot_s": "mean_tpot_ms", "e2e_s": "mean_e2e_latency_ms"}


def why_not(jobs: list[Job]) -> str:
    """Says what the jobs have that a trace in Mooncake's format cannot hold, if anything."""
    if any(job.follows and not job.turn for job in jobs):
        return "it is given Mooncake's format, which has no sub-agents"
    return ""


def write_inputs(
    folder: Path, jobs: list[Job], *, replicas: int, token_budget: int, max_batch_size: int
) -> None:
    """Writes the jobs as a trace, and a config for Llama-3.1-8B on H100s."""
    sizes = (int(job.hashes.block_tokens) for job in jobs if job.hashes)
    block_tokens = next(sizes, MOONCAKE_BLOCK_TOKENS)
    trace = folder / "mooncake.jsonl"
    with trace.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in mooncake_rows(jobs, block_tokens))
    worker = {
        "parallelism": {"replicas": replicas},
        "scheduler": {"max_batched_tokens": token_budget, "max_sequences": max_batch_size},
    }
    config = {
        "traffic": {
            "source": {"type": "trace", "paths": [str(trace)], "block_size": block_tokens},
            "load": {"type": "trace_timestamps"},
        },
        "engine": {
            "mode": "aggregated",
            "model": "meta-llama/Meta-Llama-3.1-8B",
            "hardware": "h100_sxm",
            "backend": "vllm",
            "workers": {"aggregated": worker},
        },
    }
    (folder / "aisimulate.yaml").write_text(json.dumps(config), encoding="utf-8")  # JSON is YAML


def mooncake_rows(jobs: list[Job], block_tokens: int) -> Iterator[dict[str, Any]]:
    """Two blocks get the same id only if the prompts are the same up to their end."""
    new_ids = count()
    id_of: dict[tuple[int | None, int], int] = {}  # by the id of the block before, and the hash
    waiting_sessions = {job.session for job in jobs if job.follows}
    for job in jobs:
        blocks = math.ceil(job.prompt_tokens / block_tokens)
        ids = []
        before = None
        for value in job.hashes.values[:blocks] if job.hashes else ():
            if (before, value) not in id_of:
                id_of[before, value] = next(new_ids)
            before = id_of[before, value]
            ids.append(before)
        ids += [next(new_ids) for _ in range(blocks - len(ids))]

        row: dict[str, Any] = {"timestamp": job.arrival_ns / NS_PER_MS}
        if job.follows:
            row = {"delay": job.think_ns / NS_PER_MS}
        if job.session in waiting_sessions:
            row["session_id"] = job.session
        lengths = {"input_length": job.prompt_tokens, "output_length": job.output_tokens}
        yield row | lengths | {"hash_ids": ids}


def predict(command: str, folder: Path) -> None:
    """Runs it on the inputs in this folder."""
    flags = ["-c", str(folder / "aisimulate.yaml"), "--overwrite"]
    flags += ["--output-dir", str(folder / "aisimulate")]
    run_process("AISimulate", [command, "predict", *flags], HF_HUB_OFFLINE="1")


def read_prediction(folder: Path) -> dict[str, Any]:
    """Returns what it simulated, under our names."""
    prediction = json.loads((folder / "aisimulate/prediction.json").read_text(encoding="utf-8"))
    return {
        **{name: prediction[key] / 1e3 for name, key in LATENCIES.items()},
        "finished": prediction["completed_requests"],
        "cache_hit_rate": prediction["first_admission_prefix_cache_reused_ratio"],
    }
