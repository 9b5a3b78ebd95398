"""The engine beside transformers, llama.cpp and the roofline of this device."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from engines.clients.prompts import prompt_ids
from engines.executor.deployment import Deployment
from experiments.benchmarks.host import host_us
from experiments.benchmarks.peers import llama_server, transformers_batching, transformers_model
from experiments.benchmarks.precision import Precision, measure_precision
from experiments.benchmarks.race import BASELINE, Contender, Ours, race
from experiments.config import Setup
from experiments.config.commands import BenchSettings, BenchWorkload
from experiments.reports import terminal, wording
from research.errors import InputError
from research.workloads.job import Job
from research.workloads.settings import Trace
from research.workloads.synthetic import generate
from research.workloads.traces.reader import read_trace

GPU_MEMORY_SHARE = 2 / 3  # of the usual, which leaves room for transformers' copy of the model


def bench_engine(setup: Setup, options: BenchSettings) -> dict[str, Any]:
    """Checks the engine's logits, and then races it on each workload.

    Only one contender is alive at a time, and the main thread does no tensor work. Once there are
    more OpenMP threads than cores, they sleep between kernels and do not spin, which slows all.
    """
    llama_cpp = _llama_cpp_contenders(options)
    precision = _check_precision(setup)
    with closing(_deploy(setup)) as first:
        peak = first.peak
        device = first.model.kernels.device
        dtype = first.model.kernels.dtype
        reference = first.call(transformers_model, setup.checkpoint, device, dtype)
        result: dict[str, Any] = first.about | {
            "model": setup.labels.model,
            "peak": asdict(peak),
            "logit_error": precision.ours.worst,
            "precision": asdict(precision),
            "host_us": {f"{n} running": first.call(host_us, first, n) for n in (16, 256)},
        }
    del first  # and its memory, before the next one loads
    terminal.say(f"{result['model']} on {wording.engine(result)}")
    terminal.say(f"Error of its logits, against transformers in float32: {precision.ours}")
    if precision.transformers:
        terminal.say(f"Transformers' own in {result['dtype']}: {precision.transformers}")
    terminal.say(
        f"Measured peaks: {peak.flops_per_s / 1e9:,.0f} GFLOP/s, {peak.bytes_per_s / 1e9:,.1f} GB/s"
    )

    contenders: dict[str, Contender] = {}
    bits = result["weight_bits"]
    contenders[f"Headway, {bits}-bit weights"] = Ours(setup, partial(_deploy, setup), peak)
    if result["kernels"] == "simd" and bits == 16:
        deploy_wide = partial(_deploy, setup, narrow_weights=False)
        contenders["Headway, 32-bit weights"] = Ours(setup, deploy_wide, peak)
    contenders[BASELINE] = partial(transformers_batching, reference)
    contenders |= llama_cpp

    result["workloads"] = {}
    for name, workload in options.workloads.items():
        jobs = _jobs(workload, setup)
        result["workloads"][name] = race(name, contenders, jobs, workload.batch, options.repeats)
    for running, parts in result["host_us"].items():
        times = ", ".join(f"{part} {us:,.0f} us" for part, us in parts.items())
        terminal.say(f"Host work in a decode step, {running}: {times}")
    return result


def _check_precision(setup: Setup) -> Precision:
    settings = setup.settings
    arguments = (setup.checkpoint, settings.engine, settings.serving.kv.block_size, settings.seed)
    with ThreadPoolExecutor(1) as short_lived:
        precision = short_lived.submit(measure_precision, *arguments).result()
    precision.require_right()
    return precision


def _deploy(setup: Setup, **changes: Any) -> Deployment:
    """Loads the model. `changes` replace `backend.*` keys."""
    gc.collect()  # frees the last deployment's memory
    engine = replace(setup.settings.engine, **changes)
    if torch.cuda.is_available():
        engine = replace(engine, memory_utilization=engine.memory_utilization * GPU_MEMORY_SHARE)
    return Deployment(setup.checkpoint, engine, setup.settings.serving, swaps=False)


def _llama_cpp_contenders(options: BenchSettings) -> dict[str, Contender]:
    ggufs = [options.gguf] if isinstance(options.gguf, str) else options.gguf
    if bool(ggufs) != bool(options.llama_server):
        raise InputError("bench.llama_server and bench.gguf must be set together")
    contenders: dict[str, Contender] = {}
    for gguf in ggufs:
        command = [str(options.llama_server), "--model", gguf, *map(str, options.llama_flags)]
        contenders[f"llama.cpp, {Path(gguf).name}"] = partial(llama_server, command)
    return contenders


def _jobs(workload: BenchWorkload, setup: Setup) -> list[Job]:
    """Returns jobs with token ids, so that every contender is given the very same prompts."""
    seed = setup.settings.seed
    vocab = setup.shape.vocab
    if workload.lengths is None:
        shipped = Trace(path=str(Path(__file__).with_name("engine_benchmark.jsonl")))
        jobs = read_trace(shipped, lambda: setup.tokenizer, {}).jobs
    else:
        jobs = generate(workload.lengths, seed)
    return [
        job.replace(token_ids=tuple(token % vocab for token in prompt_ids(job, vocab, seed)))
        for job in jobs
    ]
