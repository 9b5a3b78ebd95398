"""Readers for the two published layouts of operator timings."""

import json
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from research.costs import Shape
from research.errors import InputError
from research.models.shape import ModelShape
from simulator.cost.hardware import shard
from simulator.cost.profile import Profile
from simulator.cost.step import Kernels
from simulator.fitting.operators import Timings

# Only the heads matter to an attention kernel.
_HEADS = ModelShape(
    family="llama",
    layers=1,
    hidden=1,
    mlp=1,
    heads=1,
    kv_heads=1,
    head_dim=1,
    vocab=1,
    context_tokens=1,
)
_SKEW_ITERATIONS = (
    3  # skew.csv holds sums: where the two tables overlap, it is 3.0 times attention.csv
)
_MATRICES = {"qkv_proj": "qkv", "o_proj": "out", "gate_up_proj": "up", "down_proj": "down"}
_ELEMENTWISE = {
    "layernorm": "norm",
    "rotary_emb": "rotary",
    "act_fn": "activation",
    "qk_norm": "qk_norm",
}


def read_timings(folder: Path) -> Timings:
    """`folder` holds one GPU's tables, at any depth."""
    try:
        if found := sorted(folder.rglob("gemm_perf.parquet")):
            if len(found) > 1:
                raise InputError(
                    f"{folder} holds {len(found)} sets of tables; name one, such as {found[0].parent}"
                )
            return _read_aiconfigurator(found[0].parent)
        if found := sorted(folder.resolve().rglob("dense.csv")):
            return _read_llmservingsim([path.parent for path in found])
    except (OSError, KeyError) as error:
        raise InputError(f"the operator tables in {folder} are incomplete: {error}") from error
    raise InputError(
        f"{folder} has neither AIConfigurator's gemm_perf.parquet nor LLMServingSim's dense.csv"
    )


def _rows(path: Path) -> list[dict[str, Any]]:
    from pyarrow import csv, parquet

    rows: list[dict[str, Any]] = (
        parquet.read_table if path.suffix == ".parquet" else csv.read_csv
    )(path).to_pylist()
    return rows


def _read_aiconfigurator(folder: Path) -> Timings:
    gemms = _rows(folder / "gemm_perf.parquet")
    device, version = gemms[0]["device"], gemms[0]["version"]
    timings = Timings(
        source=f"ai-dynamo/aiconfigurator (Apache-2.0): {device}, vLLM {version}",
        packs_decodes=True,
    )
    for row in gemms:
        if (
            row["gemm_dtype"] == "bfloat16" and min(row["n"], row["k"]) >= 512
        ):  # no model has smaller matrices
            timings.gemm.append((row["m"], row["n"], row["k"], row["latency"] / 1e3))
    for kind in ("context", "generation"):
        for row in _rows(folder / f"{kind}_attention_perf.parquet"):
            if row["kv_cache_dtype"] != "bfloat16" or row.get("window_size", 0):
                continue
            part = replace(
                _HEADS,
                heads=row["num_heads"],
                kv_heads=row["num_key_value_heads"],
                head_dim=row["head_dim"],
            )
            batch, context = row["batch_size"], row["step"]
            decode = kind == "generation" or row["isl"] == 1
            if decode and batch > 16 and context < 63:
                continue  # large batches of tiny contexts: a regime of their own, which serving never meets
            shape = (
                Shape((), batch, batch * context, context)
                if decode
                else Shape([(row["isl"], 0)] * batch)
            )
            timings.attention.append((part, shape, row["latency"] / 1e3))
    for row in _rows(folder / "custom_allreduce_perf.parquet"):
        if row["backend"] == "vllm_graph":
            timings.by_size[f"all_reduce_{row['num_gpus']}"].append(
                (row["message_size"], row["latency"] / 1e3)
            )
    return timings


def _read_llmservingsim(folders: list[Path]) -> Timings:
    """Each folder is GPU/ORG/MODEL/DTYPE/tpN, and the model's shape is in `configs/model/` further up."""
    devices = sorted({folder.parents[3].name for folder in folders})
    if len(devices) > 1:
        raise InputError(
            f"these tables are from several GPUs ({', '.join(devices)}); name the folder of one"
        )
    timings = Timings(
        f"casys-kaist/LLMServingSim (MIT): {devices[0]}", packs_decodes=False, of_real_models=True
    )
    for folder in folders:
        name = Path("configs/model", folder.parents[2].name, f"{folder.parents[1].name}.json")
        config = next((root / name for root in folder.parents if (root / name).is_file()), None)
        if config is None:
            raise InputError(f"no {name} in any folder above {folder}")
        ways = int(folder.name.removeprefix("tp"))
        part = shard(ModelShape.from_config(json.loads(config.read_text())), ways)
        values = Kernels(Profile(name="", source="", curves={}), part).elementwise_values()

        for row in _rows(folder / "dense.csv"):
            layer, tokens, seconds = row["layer"], row["tokens"], row["time_us"] / 1e6
            if layer in _MATRICES:
                timings.gemm.append((tokens, *part.matrices[_MATRICES[layer]], seconds))
            elif layer in _ELEMENTWISE:
                timings.by_size["elementwise"].append(
                    (tokens * values[_ELEMENTWISE[layer]], seconds)
                )
        for row in _rows(folder / "per_sequence.csv"):
            if row["layer"] == "lm_head":
                timings.gemm.append(
                    (row["sequences"], part.vocab, part.hidden, row["time_us"] / 1e6)
                )
            elif ways == 1:
                timings.by_size["sampler"].append(
                    (row["sequences"] * part.vocab, row["time_us"] / 1e6)
                )
        for row in _rows(folder / "attention.csv"):
            chunks = [(row["prefill_chunk"], row["kv_prefill"])] if row["prefill_chunk"] else []
            shape = Shape(
                chunks, row["n_decode"], row["n_decode"] * row["kv_decode"], row["kv_decode"]
            )
            timings.attention.append((part, shape, row["time_us"] / 1e6))
        for row in _rows(folder / "skew.csv") if (folder / "skew.csv").is_file() else ():
            context = row["nb"] * row["kv_big"] + (row["n"] - row["nb"]) * row["kvs"]
            shape = Shape(
                [(row["pc"], row["kp"])] if row["pc"] else [], row["n"], context, row["kv_big"]
            )
            timings.attention.append((part, shape, row["t_skew_us"] / 1e6 / _SKEW_ITERATIONS))
    # A weight that was timed while it lay in the L2 cache beats the memory's speed. In a whole model it never does.
    usual = median(
        outputs * inputs / seconds for rows, outputs, inputs, seconds in timings.gemm if rows <= 16
    )
    timings.gemm = [row for row in timings.gemm if row[1] * row[2] / row[3] < 1.5 * usual]
    return timings
