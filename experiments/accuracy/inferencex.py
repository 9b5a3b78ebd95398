"""Reads SemiAnalysis InferenceX's closed-loop runs, each a row with its server's flags."""

import math
from pathlib import Path
from typing import Any

from experiments.accuracy.measurements import Measurement, mean_latencies
from experiments.accuracy.public_runs import gpu_override
from experiments.config import Setup
from experiments.config.compose import compose_setup, path_override
from research.errors import InputError

Row = dict[str, str]

# The columns that hold a number above 0, and its type.
NUMBERS = {
    **dict.fromkeys(("tp", "isl", "osl", "concurrency", "requests"), int),
    **dict.fromkeys(("min_length_ratio", "ttft_ms", "tpot_ms"), float),
}
OPTIONAL_NUMBERS = {"token_budget": int, "max_num_seqs": int, "memory_utilization": float}

# Its columns for vLLM's flags, and our keys. An empty cell leaves the default.
FLAGS = {
    "kv_dtype": "kv.dtype",
    "token_budget": "policy.token_budget",
    "memory_utilization": "hardware.memory_utilization",
    "tp": "hardware.tensor_parallel",
}


def is_inferencex(rows: list[Row]) -> bool:
    return "min_length_ratio" in rows[0]


def from_inferencex(
    path: Path, rows: list[Row], hardware_overrides: list[str]
) -> list[Measurement]:
    """Leaves out the rows that have a `flag`. Each model's config is in `models/`, further up."""
    servers: dict[tuple[str, ...], Setup] = {}
    measurements = []
    for number, cells in enumerate(rows, start=1):
        row = {column: (cell or "").strip() for column, cell in cells.items() if column}
        if row["flag"] or not any(row.values()):
            continue
        try:
            _check_cells(row)
            overrides = (*_server_overrides(path, row, hardware_overrides), *hardware_overrides)
            if overrides not in servers:
                servers[overrides] = compose_setup(list(overrides))
            measurements.append(_closed_loop_run(row, servers[overrides]))
        except InputError as error:
            raise InputError(f"{path}, run {number}: {error}") from error
    if not measurements:
        raise InputError(f"every run in {path} has a flag, so all are left out")
    return measurements


def _check_cells(row: Row) -> None:
    given = {column: kind for column, kind in OPTIONAL_NUMBERS.items() if row[column]}
    for column, kind in (NUMBERS | given).items():
        try:
            is_valid = 0 < kind(row[column]) < math.inf
        except ValueError:
            is_valid = False
        if not is_valid:
            noun = "a whole number" if kind is int else "a number"
            raise InputError(f"{column} must be {noun} above 0, not {row[column]!r}")
    if row["expert_parallel"] not in ("", "0", "1"):
        raise InputError(f"expert_parallel must be 0 or 1, not {row['expert_parallel']!r}")


def _server_overrides(path: Path, row: Row, hardware_overrides: list[str]) -> list[str]:
    overrides = ["policy=vllm", "workload=fixed", "kv.prefix_cache=false"]
    overrides += gpu_override(row["system"], hardware_overrides)
    overrides.append(path_override("model.path", _model_folder(path, row["model"])))
    quantization = "none" if row["weights"] == "bf16" else row["weights"]
    overrides.append(f"model.quantization={quantization}")
    overrides.append(f"hardware.expert_parallel={row['expert_parallel'] == '1'}")
    return overrides + [f"{key}={row[column]}" for column, key in FLAGS.items() if row[column]]


def _model_folder(path: Path, name: str) -> Path:
    for root in path.resolve().parents:
        if (root / "models" / name).is_dir():
            return root / "models" / name
    raise InputError(f"no models/{name} in any folder above {path}")


def _closed_loop_run(row: Row, server: Setup) -> Measurement:
    """Both lengths are uniform, from `min_length_ratio` of the stated one up to all of it."""
    if row["max_num_seqs"]:
        server = server.with_keys(policy={"max_batch_size": int(row["max_num_seqs"])})
    middle = (1 + float(row["min_length_ratio"])) / 2
    lengths: dict[str, Any] = {
        "prompt_tokens": round(int(row["isl"]) * middle),
        "output_tokens": round(int(row["osl"]) * middle),
        "length_spread": 1 / middle - 1,
    }
    clients = int(row["concurrency"])
    workload = server.workload(concurrency=clients, requests=int(row["requests"]), **lengths)
    means = mean_latencies(row["ttft_ms"], row["tpot_ms"], lengths["output_tokens"])
    name = (
        f"{row['weights']} on {row['tp']} GPUs, {clients} clients, "
        f"{row['isl']} in, {row['osl']} out"
    )
    model = row["model"].removesuffix("-NVFP4").removesuffix("-FP8")
    group = f"{row['backend']}, {model}, {row['system']}"
    return Measurement(name, server, workload, means, group)
