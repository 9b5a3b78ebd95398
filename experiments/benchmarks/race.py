"""Times several engines on the same jobs."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from engines.clients.local import play
from engines.executor.deployment import Deployment
from experiments.benchmarks.peers import Generate
from experiments.config import Setup
from experiments.reports import terminal, wording
from research.core import Record
from research.errors import HeadwayError
from research.results.tables import Results
from research.results.work import Peak, useful_work
from research.workloads.client import Workload
from research.workloads.job import Job

# Starts an engine, given the batch size and the KV tokens that the largest batch needs.
Contender = Callable[[int, int], AbstractContextManager[Generate]]

BASELINE = "transformers, continuous batching"  # the contender that the others are compared with
WARM_UP = Job("warm-up", prompt_tokens=8, output_tokens=4, token_ids=tuple(range(8)))


class Ours:
    """Our engine as a contender. It also knows its last run's steps, and their least time."""

    def __init__(self, setup: Setup, deploy: Callable[[], Deployment], peak: Peak) -> None:
        self.steps = 0
        self.roofline_s = 0.0
        self._setup = setup
        self._deploy = deploy
        self._peak = peak

    @contextmanager
    def __call__(self, batch: int, kv_tokens: int) -> Iterator[Generate]:
        runs: list[tuple[Record, Workload]] = []

        def generate(jobs: list[Job]) -> list[list[int]]:
            policy = self._setup.policy()
            policy.max_batch_size = batch
            workload = Workload(jobs)
            record, _ = play(deployment, workload, policy)
            runs.append((record, workload))
            return [sequence.output_ids for sequence in record.sequences]

        with closing(self._deploy()) as deployment:
            yield generate
            peak = replace(self._peak, weight_bytes=deployment.model.weight_bytes)
        record, workload = runs.pop()
        self.steps = record.steps
        self.roofline_s = self._roofline_s(Results(record, workload), peak)

    def _roofline_s(self, results: Results, peak: Peak) -> float:
        total_s = 0.0
        for steps in results.steps():
            flops, moved_bytes = useful_work(steps, self._setup.shape, peak)
            total_s += np.maximum(flops / peak.flops_per_s, moved_bytes / peak.bytes_per_s).sum()
        return total_s


@dataclass
class _Laps:
    """One contender's time in each round, and the tokens of its last."""

    seconds: list[float] = field(default_factory=list)
    outputs: list[list[int]] = field(default_factory=list)


def race(
    title: str, contenders: dict[str, Contender], jobs: list[Job], batch: int, repeats: int
) -> dict[str, Any]:
    """Prints a table, and returns each contender's entry in bench.json. Its best round counts.

    Contenders take turns, since a shared machine's speed drifts.
    """
    laps = {name: _Laps() for name in contenders}
    with terminal.progress(title, repeats * len(contenders)) as advance:
        for _ in range(repeats):
            for name, contender in contenders.items():
                seconds, laps[name].outputs = _run_once(name, contender, jobs, batch)
                laps[name].seconds.append(seconds)
                advance(1)

    tokens = sum(job.output_tokens for job in jobs)
    entries = {name: _entry(contenders[name], laps[name], laps[BASELINE], tokens) for name in laps}
    terminal.say(f"\n{title}: {len(jobs)} requests, {batch} at a time, {tokens:,} output tokens")
    terminal.table(
        ["", "Tokens/s", "Slowest", "To transformers", "Of roofline", "Mean step", "Same tokens"],
        [_row(name, entry, len(jobs)) for name, entry in entries.items()],
    )
    return entries


def _run_once(
    name: str, contender: Contender, jobs: list[Job], batch: int
) -> tuple[float, list[list[int]]]:
    """Returns the time, without loading and warm-up, and the generated tokens."""
    largest = sorted((job.kv_tokens for job in jobs), reverse=True)[:batch]
    with contender(batch, sum(largest)) as generate:
        generate([WARM_UP])
        began = time.perf_counter()
        outputs = generate(jobs)
        seconds = time.perf_counter() - began
    made = sum(map(len, outputs))
    wanted = sum(job.output_tokens for job in jobs)
    if made != wanted:
        raise HeadwayError(
            f"{name} generated {made} tokens and not {wanted}, so its time does not compare"
        )
    return seconds, outputs


def _entry(contender: Contender, laps: _Laps, baseline: _Laps, tokens: int) -> dict[str, Any]:
    best_s = min(laps.seconds)
    pairs = zip(laps.outputs, baseline.outputs, strict=True)
    entry: dict[str, Any] = {
        "tokens_per_s": [tokens / seconds for seconds in laps.seconds],
        "times_transformers": min(baseline.seconds) / best_s,
        "roofline_share": None,
        "mean_step_s": None,
        "same_tokens": sum(1 for output, expected in pairs if output == expected),
    }
    if isinstance(contender, Ours):
        entry["roofline_share"] = contender.roofline_s / best_s
        entry["mean_step_s"] = best_s / contender.steps
    return entry


def _row(name: str, entry: dict[str, Any], requests: int) -> list[str]:
    return [
        name,
        wording.amount(max(entry["tokens_per_s"])),
        wording.amount(min(entry["tokens_per_s"])),
        f"{entry['times_transformers']:.2f}x",
        wording.percent(entry["roofline_share"]),
        wording.seconds(entry["mean_step_s"]),
        f"{entry['same_tokens']}/{requests}",
    ]
