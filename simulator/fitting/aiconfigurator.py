"""Reads AIConfigurator's tables of operator timings.

It publishes them as `GPU/OPERATOR/FRAMEWORK/VERSION/NAME_perf.parquet`. Each table also says what
it was measured on, so the folders' names are not read, and older layouts work too.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from msgspec.structs import replace

from research.costs import Shape
from research.errors import InputError
from research.models.layers import MLP, Attention, DoesNotFit, Experts, LatentAttention
from research.models.precision import BF16, KV_BYTES, PRECISIONS, KVType, Precision
from simulator.cost.attention import MAX_HEAD_DIM, attention_curves, within
from simulator.fitting.timings import (
    AttentionTiming,
    ExpertsTiming,
    GemmTiming,
    OperatorTimings,
    SizeTiming,
)

Row = dict[str, Any]

MS_PER_S = 1e3
MIN_MATRIX_SIDE = 512  # no model has smaller matrices
MIN_EXPERT_WIDTH = 128  # on one GPU
MOST_GPUS = 8  # in a replica
ROUTING = "power_law_1.01"  # the milder of its two skews

# What the name of each table that we read starts with. The first three are needed.
NAMES = (
    "gemm",
    "context_attention",
    "generation_attention",
    "custom_allreduce",
    "moe",
    "mla_context_module",
    "mla_generation_module",
    "gdn",
)
NEEDED = NAMES[:3]
# Its names for formats. Its `w4a8_mxfp4_mxfp8` also narrows the activations.
FORMATS = {
    "bfloat16": BF16,
    "fp8": PRECISIONS["fp8"],
    "fp8_block": PRECISIONS["fp8_block"],
    "int4_wo": PRECISIONS["int4"],
    "nvfp4": PRECISIONS["nvfp4"],
    "w4a16_mxfp4": PRECISIONS["mxfp4"],
}
KV_TYPES: dict[str, KVType] = {"bfloat16": "bf16", "fp8": "fp8"}
# Latent attention was timed as DeepSeek-V3's whole block.
DEEPSEEK_V3 = LatentAttention(
    count=1,
    hidden=7168,
    heads=128,
    query_rank=1536,
    kv_rank=512,
    plain_dim=128,
    rotary_dim=64,
    value_dim=128,
)


class Table(NamedTuple):
    name: str  # one of `NAMES`
    path: Path
    device: str
    framework: str
    version: str

    @property
    def is_vllm(self) -> bool:
        return self.framework.lower() == "vllm"

    @property
    def release(self) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", self.version)]

    def rows(self) -> list[Row]:
        from pyarrow import parquet

        return parquet.read_table(self.path).to_pylist()  # type: ignore[no-any-return]


def find_tables(folder: Path) -> list[Table]:
    """Returns those that we can use, the newest first. They must all be of one GPU."""
    from pyarrow import parquet

    tables = []
    for name in NAMES:
        for path in sorted(folder.rglob(f"{name}*_perf.parquet")):
            # A GPU may have GEMM tables of several releases side by side, as `gemm_v25_perf`.
            if name == "gemm" or path.name == f"{name}_perf.parquet":
                columns = ["device", "framework", "version"]
                for first in parquet.read_table(path, columns=columns).slice(0, 1).to_pylist():
                    tables.append(Table(name, path, **first))
    devices = sorted({table.device for table in tables if table.name == "gemm"})
    if len(devices) > 1:
        raise InputError(
            f"{folder} has tables from several GPUs ({', '.join(devices)}); name the folder of one"
        )
    return sorted(tables, key=lambda table: table.release, reverse=True)


def read_aiconfigurator(tables: list[Table]) -> OperatorTimings:
    """Takes each operator's timings from the first of vLLM's tables that has them."""
    chosen: dict[str, Table] = {}
    for table in tables:
        if table.is_vllm:
            chosen.setdefault(table.name, table)
    for name in NEEDED:
        if name not in chosen:
            raise InputError(
                f"there is no {name}_perf.parquet of vLLM's beside {tables[0].path}; "
                "name the folder that has all of one GPU's tables"
            )

    def rows(*names: str) -> list[Row]:
        return [row for name in names if name in chosen for row in chosen[name].rows()]

    versions = ", ".join(sorted({table.version for table in chosen.values()}))
    source = f"ai-dynamo/aiconfigurator (Apache-2.0): {chosen['gemm'].device}, vLLM {versions}"
    timings = OperatorTimings(source=source, packs_decodes=True)
    _add_gemms(timings, rows("gemm"))
    _add_int4_gemms(timings, [each for each in tables if each.name == "gemm" and not each.is_vllm])
    _add_experts(timings, [each for each in tables if each.name == "moe" and each.is_vllm])
    _add_attention(timings, rows("context_attention", "generation_attention"))
    _add_attention(timings, rows("mla_context_module", "mla_generation_module"))
    _add_recurrences(timings, rows("gdn"))
    for row in rows("custom_allreduce"):
        if row["backend"] == "vllm_graph":
            point = SizeTiming(row["message_size"], _seconds(row))
            timings.by_size[f"all_reduce_{row['num_gpus']}"].append(point)
    return timings


def _seconds(row: Row) -> float:
    return float(row["latency"] / MS_PER_S)


def _add_gemms(timings: OperatorTimings, rows: list[Row]) -> None:
    for row in rows:
        precision = FORMATS.get(row["gemm_dtype"])
        if precision is None or min(row["n"], row["k"]) < MIN_MATRIX_SIDE:
            continue
        timing = GemmTiming(row["m"], row["n"], row["k"], _seconds(row))
        if precision == BF16:
            timings.gemm.append(timing)
        else:
            timings.quantised_gemm.setdefault(precision, []).append(timing)


def _add_int4_gemms(timings: OperatorTimings, of_other_frameworks: list[Table]) -> None:
    """vLLM's were not timed. Another framework's give their ratio to 16-bit GEMMs."""
    int4 = PRECISIONS["int4"]
    for table in of_other_frameworks:
        theirs = OperatorTimings(source="", packs_decodes=True)
        _add_gemms(theirs, table.rows())
        if int4 in timings.quantised_gemm or int4 not in theirs.quantised_gemm:
            continue
        their_plain_s = {gemm.sizes: gemm.seconds for gemm in theirs.gemm}
        plain_s = {gemm.sizes: gemm.seconds for gemm in timings.gemm}
        for gemm in theirs.quantised_gemm[int4]:
            if gemm.sizes in plain_s and gemm.sizes in their_plain_s:
                seconds = plain_s[gemm.sizes] * gemm.seconds / their_plain_s[gemm.sizes]
                timings.quantised_gemm.setdefault(int4, []).append(gemm._replace(seconds=seconds))


def _add_experts(timings: OperatorTimings, tables: list[Table]) -> None:
    """Each format comes from the newest table in which its kernel is a usable one."""
    for table in tables:
        by_format: dict[Precision, list[ExpertsTiming]] = {}
        for layer in _experts(table.rows()):
            by_format.setdefault(layer.part.precision, []).append(layer)
        for precision, layers in by_format.items():
            if not _is_far_slower(layers, by_format.get(BF16, [])):
                timings.experts.setdefault(precision, layers)


def _is_far_slower(layers: list[ExpertsTiming], plain: list[ExpertsTiming]) -> bool:
    """Whether they take twice as long as in 16 bits, as fp8 does on Hopper in vLLM 0.25."""
    plain_s = {each.sizes: each.seconds for each in plain}
    ratios = [each.seconds / plain_s[each.sizes] for each in layers if each.sizes in plain_s]
    return bool(ratios) and median(ratios) > 2


def _experts(rows: list[Row]) -> Iterator[ExpertsTiming]:
    for row in rows:
        precision = FORMATS.get(row["moe_dtype"])
        split = row["moe_tp_size"]
        spread = row["moe_ep_size"]
        if precision is None or row["distribution"] != ROUTING or split * spread > MOST_GPUS:
            continue
        sizes = {"count": 1, "hidden": row["hidden_size"], "precision": precision}
        expert = MLP(**sizes, width=row["inter_size"])
        whole = Experts(**sizes, routed=row["num_experts"], chosen=row["topk"], expert=expert)
        try:
            part = whole.spread_over(spread) if spread > 1 else whole.shard(split)
        except DoesNotFit:
            continue
        if part.expert.width >= MIN_EXPERT_WIDTH:
            yield ExpertsTiming(row["num_tokens"], part, _seconds(row))


def _add_attention(timings: OperatorTimings, rows: list[Row]) -> None:
    for row in rows:
        layer = _attention_layer(row)
        shape = _attention_shape(row)
        kv_type = KV_TYPES.get(row["kv_cache_dtype"])
        if layer is None or shape is None or kv_type is None:
            continue
        timing = AttentionTiming(
            heads=layer.kernel_heads,
            shape=within(shape, layer.window) if layer.window else shape,
            seconds=_seconds(row),
            kv_bytes=layer.kv_values * KV_BYTES[kv_type],
            block=layer if isinstance(layer, LatentAttention) else None,
        )
        if kind := attention_curves(layer, kv_type):
            timings.other_attention.setdefault(kind, []).append(timing)
        else:
            timings.attention.append(timing)


def _attention_layer(row: Row) -> Attention | LatentAttention | None:
    if "mla_dtype" in row:
        in_16_bits = row["mla_dtype"] == "bfloat16" and row["gemm_type"] == "bfloat16"
        return replace(DEEPSEEK_V3, heads=row["num_heads"]) if in_16_bits else None
    if row["head_dim"] > MAX_HEAD_DIM:
        return None
    return Attention(
        count=1,
        hidden=row["num_heads"] * row["head_dim"],
        heads=row["num_heads"],
        kv_heads=row["num_key_value_heads"],
        head_dim=row["head_dim"],
        window=row.get("window_size"),
    )


def _attention_shape(row: Row) -> Shape | None:
    batch = row["batch_size"]
    context = row["step"]
    if row["isl"] > 1:
        return Shape(chunks=[(row["isl"], context)] * batch)
    if batch > 16 and context < 63:
        return None  # large batches of tiny contexts: a regime of their own, unseen in serving
    return Shape(decodes=batch, decode_context=batch * context, longest_context=context)


def _add_recurrences(timings: OperatorTimings, rows: list[Row]) -> None:
    for row in rows:
        if "conv1d" in row["kernel_source"]:
            continue  # it is priced as the element-wise kernel that it is
        if row["phase"] == "generation":
            state = row["num_v_heads"] * row["head_v_dim"] * row["head_k_dim"]
            point = SizeTiming(row["batch_size"] * state, _seconds(row))
            timings.by_size["state_update"].append(point)
        elif row["batch_size"] == 1:
            timings.by_size["state_scan"].append(SizeTiming(row["seq_len"], _seconds(row)))
