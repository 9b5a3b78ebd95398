"""Reads the operator timings that LLMServingSim's profiler writes."""

import json
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from research.costs import Shape
from research.errors import InputError
from research.models.layers import Heads
from research.models.reading import read_model
from research.models.shape import ModelShape
from simulator.fitting.timings import AttentionTiming, GemmTiming, OperatorTimings, SizeTiming

US_PER_S = 1e6
# skew.csv holds sums: where the two tables overlap, it is 3.0 times attention.csv.
_SKEW_ITERATIONS = 3
# LLMServingSim's names for layers, and ours.
_MATRICES = {"qkv_proj": "qkv", "o_proj": "out", "gate_up_proj": "up", "down_proj": "down"}
_ELEMENTWISE = {
    "layernorm": "norm",
    "rotary_emb": "rotary",
    "act_fn": "activation",
    "qk_norm": "qk_norm",
}


def read_llmservingsim(folders: list[Path]) -> OperatorTimings:
    """Each folder is GPU/ORG/MODEL/DTYPE/tpN."""
    devices = set()
    for folder in folders:
        *_, device, _org, _model, _dtype, _ways = folder.parts
        devices.add(device)
    names = ", ".join(sorted(devices))
    if len(devices) > 1:
        raise InputError(f"these tables are from several GPUs ({names}); name the folder of one")
    source = f"casys-kaist/LLMServingSim (MIT): {names}"
    timings = OperatorTimings(source=source, packs_decodes=False, of_real_models=True)
    for folder in folders:
        ways = int(folder.name.removeprefix("tp"))
        part = _read_config(folder).shard(ways)
        _add_dense(timings, folder, part, ways)
        timings.attention += _attention(folder, part.attention[0].kernel_heads)
    timings.gemm = _without_cached_weights(timings.gemm)
    return timings


def _rows(path: Path) -> list[dict[str, Any]]:
    from pyarrow import csv

    return csv.read_csv(path).to_pylist()  # type: ignore[no-any-return]


def _read_config(folder: Path) -> ModelShape:
    """The model's config is in `configs/model/`, somewhere further up."""
    *_, org, model, _dtype, _ways = folder.parts
    name = Path("configs/model", org, f"{model}.json")
    for root in folder.parents:
        if (root / name).is_file():
            return read_model(json.loads((root / name).read_text(encoding="utf-8")))
    raise InputError(f"no {name} in any folder above {folder}")


def _add_dense(timings: OperatorTimings, folder: Path, part: ModelShape, ways: int) -> None:
    """Adds LLMServingSim's timings of everything but attention."""
    attention, mlp = part.groups
    matrices = attention.matrices | mlp.matrices
    values = attention.elementwise_values | mlp.elementwise_values
    for row in _rows(folder / "dense.csv"):
        seconds = row["time_us"] / US_PER_S
        if row["layer"] in _MATRICES:
            outputs, inputs, _ = matrices[_MATRICES[row["layer"]]]
            timings.gemm.append(GemmTiming(row["tokens"], outputs, inputs, seconds))
        elif row["layer"] in _ELEMENTWISE:
            moved = row["tokens"] * values[_ELEMENTWISE[row["layer"]]]
            timings.by_size["elementwise"].append(SizeTiming(moved, seconds))
    for row in _rows(folder / "per_sequence.csv"):
        seconds = row["time_us"] / US_PER_S
        if row["layer"] == "lm_head":
            timings.gemm.append(GemmTiming(row["sequences"], part.vocab, part.hidden, seconds))
        elif ways == 1:
            timings.by_size["sampler"].append(SizeTiming(row["sequences"] * part.vocab, seconds))


def _attention(folder: Path, heads: Heads) -> Iterator[AttentionTiming]:
    for row in _rows(folder / "attention.csv"):
        shape = Shape(
            chunks=_chunks(row["prefill_chunk"], row["kv_prefill"]),
            decodes=row["n_decode"],
            decode_context=row["n_decode"] * row["kv_decode"],
            longest_context=row["kv_decode"],
        )
        yield AttentionTiming(heads, shape, row["time_us"] / US_PER_S)
    if not (folder / "skew.csv").is_file():
        return
    # Of these batches' `n` decodes, `nb` have a big context and the rest a small one.
    for row in _rows(folder / "skew.csv"):
        shape = Shape(
            chunks=_chunks(row["pc"], row["kp"]),
            decodes=row["n"],
            decode_context=row["nb"] * row["kv_big"] + (row["n"] - row["nb"]) * row["kvs"],
            longest_context=row["kv_big"],
        )
        yield AttentionTiming(heads, shape, row["t_skew_us"] / US_PER_S / _SKEW_ITERATIONS)


def _chunks(tokens: int, context: int) -> list[tuple[int, int]]:
    return [(tokens, context)] if tokens else []


def _without_cached_weights(gemms: list[GemmTiming]) -> list[GemmTiming]:
    """A weight timed in the L2 cache beats the memory's speed. In a whole model it never does."""

    def weights_per_s(gemm: GemmTiming) -> float:
        return gemm.outputs * gemm.inputs / gemm.seconds

    memory_bound = [gemm for gemm in gemms if gemm.rows <= 16]
    usual = median(map(weights_per_s, memory_bound))
    return [gemm for gemm in gemms if weights_per_s(gemm) < 1.5 * usual]
