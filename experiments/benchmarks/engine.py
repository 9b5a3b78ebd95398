"""The engine beside transformers, llama.cpp and the roofline of this device."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from engines.clients.local import play
from engines.clients.prompts import prompt_ids
from engines.executor.batch import Batch, Row
from engines.executor.deployment import Deployment
from engines.executor.runner import step_rows
from engines.executor.work import works_of
from experiments import terminal, wording
from experiments.backends.engine import engine_settings
from experiments.benchmarks.peers import (
    Generate,
    llama_server,
    transformers_batching,
    transformers_model,
)
from experiments.benchmarks.settings import BenchSettings, BenchWorkload
from experiments.config import Setup
from research.core.scheduler import Scheduler
from research.core.sequence import Sequence
from research.errors import HeadwayError, InputError
from research.policies import ChunkedPrefill
from research.results.metrics import Peak, useful_work
from research.results.tables import Results
from research.settings import build
from research.workloads.client import Workload
from research.workloads.job import Job
from research.workloads.settings import Synthetic, Trace
from research.workloads.synthetic import generate
from research.workloads.traces.reader import read_trace

PEER = "transformers, continuous batching"
# Of the logits, by norm. Rounding in 16 bits adds up over the layers; a wrong kernel gives an error near 1.
MAX_LOGIT_ERROR = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.15}


class Ours:
    def __init__(self, setup: Setup, deploy: Callable[[], Deployment], peak: Peak) -> None:
        self._setup, self._deploy, self._peak = setup, deploy, peak
        self.steps, self.roofline_s = 0, 0.0

    @contextmanager
    def open(self, batch: int, kv_tokens: int) -> Iterator[Generate]:
        def run(jobs: list[Job]) -> list[list[int]]:
            policy, workload = self._setup.policy(), Workload(jobs)
            policy.max_batch_size = batch
            self._last = play(deployment, workload, policy)[0], workload
            return [sequence.output_ids for sequence in self._last[0].sequences]

        with closing(self._deploy()) as deployment:
            yield run
            peak = replace(self._peak, weight_bytes=deployment.model.weight_bytes)
        work = [
            useful_work(steps, self._setup.shape, peak) for steps in Results(*self._last).steps()
        ]
        self.roofline_s = sum(
            np.maximum(flops / peak.flops_per_s, moved / peak.bytes_per_s).sum()
            for flops, moved in work
        )
        self.steps = self._last[0].steps


def bench_engine(setup: Setup, settings: BenchSettings) -> dict[str, Any]:
    """Only one contender is alive at a time, and the main thread does no tensor work.

    Once there are more OpenMP threads than cores, they sleep between kernels instead of spinning, which slows everyone.
    """
    ggufs = [settings.gguf] if isinstance(settings.gguf, str) else settings.gguf
    if bool(ggufs) != bool(settings.llama_server):
        raise InputError("bench.llama_server and bench.gguf must be set together")
    backend = engine_settings(setup)
    if torch.cuda.is_available():  # leave room for transformers' copy of the model
        backend = replace(backend, memory_utilization=backend.memory_utilization * 2 / 3)

    def deploy(**changes: Any) -> Deployment:
        gc.collect()  # the last one's memory
        return Deployment(setup.checkpoint, replace(backend, **changes), setup.serving, swaps=False)

    with closing(deploy()) as first:
        peak = first.peak
        result: dict[str, Any] = first.about | {"model": setup.labels["model"]}
        model = first.call(transformers_model, setup.checkpoint, first.model.kernels)
        result |= {"peak": vars(peak), "logit_error": first.call(_logit_error, first, model)}
        result["host_us"] = {
            f"{running} running": first.call(_host_us, first, running) for running in (16, 256)
        }
    del first
    terminal.say(
        "{model} on {device} ({kernels}, {dtype}); logits differ from transformers' by {logit_error:.1e}".format(
            **result
        )
    )
    terminal.say(
        f"Measured peaks: {peak.flops_per_s / 1e9:,.0f} GFLOP/s, {peak.bytes_per_s / 1e9:,.1f} GB/s"
    )

    ours = {f"Headway, {result['weight_bits']}-bit weights": Ours(setup, deploy, peak)}
    if result["kernels"] == "simd" and result["weight_bits"] == 16:
        ours["Headway, 32-bit weights"] = Ours(setup, partial(deploy, narrow_weights=False), peak)
    contenders: dict[str, Callable[[int, int], AbstractContextManager[Generate]]] = {
        name: each.open for name, each in ours.items()
    }
    contenders[PEER] = partial(transformers_batching, model)
    for gguf in ggufs:
        command = [str(settings.llama_server), "--model", gguf, *map(str, settings.llama_flags)]
        contenders[f"llama.cpp, {Path(gguf).name}"] = partial(llama_server, command)
    result["workloads"] = {
        name: _race(
            name,
            build(BenchWorkload, values, f"bench.workloads.{name}"),
            setup,
            settings.repeats,
            contenders,
            ours,
        )
        for name, values in settings.workloads.items()
        if values
    }
    for running, parts in result["host_us"].items():
        terminal.say(
            f"Host work in a decode step, {running}: "
            + ", ".join(f"{part} {us:,.0f} us" for part, us in parts.items())
        )
    return result


def _jobs(workload: BenchWorkload, setup: Setup) -> list[Job]:
    vocab = setup.shape.vocab
    if workload.lengths is None:
        jobs = read_trace(
            Trace(path=str(Path(__file__).with_name("engine_benchmark.jsonl"))),
            lambda: setup.tokenizer,
            {},
        ).jobs
    else:
        jobs = generate(build(Synthetic, workload.lengths, "bench.workloads.lengths"), setup.seed)
    return [
        job.replace(token_ids=tuple(token % vocab for token in prompt_ids(job, vocab, setup.seed)))
        for job in jobs
    ]


def _race(
    title: str,
    workload: BenchWorkload,
    setup: Setup,
    repeats: int,
    contenders: dict[str, Any],
    ours: dict[str, Ours],
) -> dict[str, Any]:
    """Contenders take turns, since a shared machine's speed drifts. Loading and warm-up are not timed."""
    jobs = _jobs(workload, setup)
    tokens, kv_tokens = (
        sum(job.output_tokens for job in jobs),
        sum(sorted(job.kv_tokens for job in jobs)[-workload.batch :]),
    )
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    outputs = {}
    with terminal.progress(title, repeats * len(contenders)) as advance:
        for name, start in [*contenders.items()] * repeats:
            with start(workload.batch, kv_tokens) as run:
                run([Job("warm-up", 8, 4, token_ids=tuple(range(8)))])
                began = time.perf_counter()
                outputs[name] = run(jobs)
                seconds[name].append(time.perf_counter() - began)
            if (made := sum(map(len, outputs[name]))) != tokens:
                raise HeadwayError(
                    f"{name} generated {made} tokens and not {tokens}, so its time does not compare"
                )
            advance(1)

    rows, result = [], {}
    for name, times in seconds.items():
        result[name] = entry = {
            "tokens_per_s": [tokens / each for each in times],
            "times_transformers": min(seconds[PEER]) / min(times),
            "roofline_share": ours[name].roofline_s / min(times) if name in ours else None,
            "mean_step_s": min(times) / ours[name].steps if name in ours else None,
            "same_tokens": sum(a == b for a, b in zip(outputs[name], outputs[PEER], strict=True)),
        }
        speeds = [wording.amount(tokens / pick(times)) for pick in (min, max)]
        shares = wording.percent(entry["roofline_share"]), wording.seconds(entry["mean_step_s"])  # type: ignore[arg-type]
        rows.append(
            [
                name,
                *speeds,
                f"{entry['times_transformers']:.2f}x",
                *shares,
                f"{entry['same_tokens']}/{len(jobs)}",
            ]
        )
    terminal.say(
        f"\n{title}: {len(jobs)} requests, {workload.batch} at a time, {tokens:,} output tokens"
    )
    terminal.table(
        ["", "Tokens/s", "Slowest", "To transformers", "Of roofline", "Mean step", "Same tokens"],
        rows,
    )
    return result


def _logit_error(deployment: Deployment, model: Any) -> float:
    """Runs a prompt as a long chunk, a short one and decodes, so that every kind of pass is checked."""
    paged, length = (
        deployment.model,
        min(700, deployment.limits.kv_tokens, deployment.limits.context_tokens),
    )
    ids = np.random.default_rng(0).integers(paged.shape.vocab, size=length).tolist()
    table = list(range(-(-length // deployment.limits.block_size)))[::-1]
    cuts = sorted({0, *(max(length - back, 0) for back in (60, 3, 2, 1, 0))})
    ours = torch.cat(
        [paged.logits([Row(ids[a:b], a, table, range(b - a))]).float() for a, b in pairwise(cuts)]
    )
    theirs = model(torch.tensor([ids], device=model.device)).logits[0].float()
    error = float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max())
    if not error <= MAX_LOGIT_ERROR[paged.kernels.dtype]:
        raise HeadwayError(
            f"the engine's logits differ from transformers' by {error:.1e}: its kernels are wrong here"
        )
    return error


def _host_us(deployment: Deployment, running: int, steps: int = 50) -> dict[str, float]:
    """The median time that a decode step spends outside the model, at a context of 512."""
    limits = replace(deployment.limits, blocks=1 << 20, context_tokens=1 << 20, draft_tokens=0)
    scheduler = Scheduler(
        ChunkedPrefill(max_batch_size=running, token_budget=1 << 20), limits, deployment.roofline
    )
    known = {
        Sequence(Job(str(n), 512, 2 * steps), n, 0, 512): [0] * (512 + steps)
        for n in range(running)
    }
    for sequence in known:
        scheduler.add(sequence, 0)
    spent = []
    for now in range(steps):
        began = time.perf_counter()
        step = scheduler.schedule(now)
        assert step
        planned = time.perf_counter()
        rows, _ = step_rows(works_of(step, known, drafting=False), [[]] * running)
        deployment.model.kernels.load(Batch.pack(rows, limits.block_size))
        prepared = time.perf_counter()
        scheduler.commit(step, now + 1)
        spent.append((time.perf_counter() - prepared + planned - began, prepared - planned))
    return dict(
        zip(
            ("scheduling", "batch preparation"),
            (1e6 * np.median(spent, axis=0)).tolist(),
            strict=True,
        )
    )
