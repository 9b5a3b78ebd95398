"""Readers for the two published layouts of operator timings."""

import json
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from research.costs import Shape
from research.errors import InputError
from research.models.layers import MLP, DoesNotFit, Experts, Heads
from research.models.precision import BF16, PRECISIONS
from research.models.reading import read_model
from research.models.shape import ModelShape
from simulator.fitting.operators import (
    AttentionTiming,
    ExpertsTiming,
    GemmTiming,
    OperatorTimings,
    SizeTiming,
)

MS_PER_S = 1e3
US_PER_S = 1e6
MAX_HEAD_DIM = 256  # larger heads get another, slower kernel
MIN_MATRIX_SIDE = 512  # no model has smaller matrices

_ANY_GEMMS = "gemm_v*_perf.parquet"
# AIConfigurator's names for formats. Its `w4a8_mxfp4_mxfp8` also narrows the activations.
_PRECISIONS = {
    "bfloat16": BF16,
    "fp8": PRECISIONS["fp8"],
    "fp8_block": PRECISIONS["fp8_block"],
    "int4_wo": PRECISIONS["int4"],
    "nvfp4": PRECISIONS["nvfp4"],
    "w4a16_mxfp4": PRECISIONS["mxfp4"],
}
_ROUTING = "power_law_1.01"  # the milder of its two skews
_MOST_GPUS = 8  # in a replica
_MIN_EXPERT_WIDTH = 128  # on one GPU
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


def read_timings(folder: Path) -> OperatorTimings:
    """Reads one GPU's tables, which may lie at any depth in the folder."""
    try:
        if found := sorted(folder.rglob("gemm_perf.parquet")) or sorted(folder.glob(_ANY_GEMMS)):
            if len(found) > 1:
                raise InputError(
                    f"{folder} holds {len(found)} sets of tables; "
                    f"name one, such as {found[0].parent}"
                )
            return _read_aiconfigurator(found[0])
        if found := sorted(folder.resolve().rglob("dense.csv")):
            return _read_llmservingsim([path.parent for path in found])
    except (OSError, KeyError) as error:
        raise InputError(f"the operator tables in {folder} are incomplete: {error}") from error
    raise InputError(
        f"{folder} has neither AIConfigurator's gemm_perf.parquet nor LLMServingSim's dense.csv"
    )


def _rows(path: Path) -> list[dict[str, Any]]:
    from pyarrow import csv, parquet

    read = parquet.read_table if path.suffix == ".parquet" else csv.read_csv
    return read(path).to_pylist()  # type: ignore[no-any-return]


def _read_aiconfigurator(gemm_table: Path) -> OperatorTimings:
    folder = gemm_table.parent
    gemms = _rows(gemm_table)
    source = "ai-dynamo/aiconfigurator (Apache-2.0): {device}, vLLM {version}".format(**gemms[0])
    timings = OperatorTimings(source=source, packs_decodes=True)
    for row in gemms:
        precision = _PRECISIONS.get(row["gemm_dtype"])
        if precision is None or min(row["n"], row["k"]) < MIN_MATRIX_SIDE:
            continue
        timing = GemmTiming(row["m"], row["n"], row["k"], row["latency"] / MS_PER_S)
        if precision == BF16:
            timings.gemm.append(timing)
        else:
            timings.quantised_gemm.setdefault(precision, []).append(timing)
    if (folder / "moe_perf.parquet").is_file():
        for layer in _aiconfigurator_experts(folder / "moe_perf.parquet"):
            timings.experts.setdefault(layer.part.precision, []).append(layer)
    for phase in ("context", "generation"):
        timings.attention += _aiconfigurator_attention(folder, phase)
    for row in _rows(folder / "custom_allreduce_perf.parquet"):
        if row["backend"] == "vllm_graph":
            point = SizeTiming(row["message_size"], row["latency"] / MS_PER_S)
            timings.by_size[f"all_reduce_{row['num_gpus']}"].append(point)
    return timings


def _aiconfigurator_experts(table: Path) -> Iterator[ExpertsTiming]:
    for row in _rows(table):
        precision = _PRECISIONS.get(row["moe_dtype"])
        split = row["moe_tp_size"]
        spread = row["moe_ep_size"]
        if precision is None or row["distribution"] != _ROUTING or split * spread > _MOST_GPUS:
            continue
        sizes = {"count": 1, "hidden": row["hidden_size"], "precision": precision}
        expert = MLP(**sizes, width=row["inter_size"])
        whole = Experts(**sizes, routed=row["num_experts"], chosen=row["topk"], expert=expert)
        try:
            part = whole.spread_over(spread) if spread > 1 else whole.shard(split)
        except DoesNotFit:
            continue
        if part.expert.width >= _MIN_EXPERT_WIDTH:
            yield ExpertsTiming(row["num_tokens"], part, row["latency"] / MS_PER_S)


def _aiconfigurator_attention(folder: Path, phase: str) -> Iterator[AttentionTiming]:
    for row in _rows(folder / f"{phase}_attention_perf.parquet"):
        if (
            row["kv_cache_dtype"] != "bfloat16"
            or row.get("window_size", 0)
            or row["head_dim"] > MAX_HEAD_DIM
        ):
            continue
        batch = row["batch_size"]
        context = row["step"]
        if phase == "context" and row["isl"] != 1:
            shape = Shape(chunks=[(row["isl"], 0)] * batch)
        elif batch > 16 and context < 63:
            continue  # large batches of tiny contexts: a regime of their own, unseen in serving
        else:
            shape = Shape(decodes=batch, decode_context=batch * context, longest_context=context)
        heads = Heads(row["num_heads"], row["num_key_value_heads"], row["head_dim"])
        yield AttentionTiming(heads, shape, row["latency"] / MS_PER_S)


def _read_llmservingsim(folders: list[Path]) -> OperatorTimings:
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
        part = _llmservingsim_model(folder).shard(ways)
        _add_dense(timings, folder, part, ways)
        timings.attention += _llmservingsim_attention(folder, part.attention[0].kernel_heads)
    timings.gemm = _without_cached_weights(timings.gemm)
    return timings


def _llmservingsim_model(folder: Path) -> ModelShape:
    """The model's config is in `configs/model/`, somewhere further up."""
    *_, org, model, _dtype, _ways = folder.parts
    name = Path("configs/model", org, f"{model}.json")
    for root in folder.parents:
        if (root / name).is_file():
            return read_model(json.loads((root / name).read_text()))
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


def _llmservingsim_attention(folder: Path, heads: Heads) -> Iterator[AttentionTiming]:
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
