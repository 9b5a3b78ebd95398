"""The engine's work on the host in a decode step, beside that of another checkout of Headway."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from engines.executor.deployment import Deployment
from engines.kernels.batch import Batch
from engines.runtime.output import Output
from engines.runtime.step_writer import StepWriter
from experiments.benchmarks.checkouts import THIS_CHECKOUT, baseline_checkout, run_command
from experiments.config import Setup
from experiments.config.commands import BenchSettings
from experiments.config.compose import path_override
from experiments.folder import read_json, write_json
from experiments.reports import terminal
from research.core import Scheduler, Sequence
from research.policies import ChunkedPrefill
from research.workloads.job import Job

RUNNING = 256
CONTEXT_TOKENS = 512
STEPS = 50
AMPLE = 1 << 20
# So small that its step is nearly all the host's work.
HOLLOW_MODEL = {
    "model_type": "llama",
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "vocab_size": 16,
    "max_position_embeddings": 2048,
    "eos_token_id": 1,
}
PARTS = ("scheduling", "batch preparation")


def host_us(deployment: Deployment, running: int) -> dict[str, float]:
    """The median time of each of `PARTS` in a decode step. Call it on the model's thread."""
    model = deployment.model
    limits = replace(deployment.limits, blocks=AMPLE, draft_tokens=0)
    steps = min(STEPS, limits.context_tokens // 4)
    context = min(CONTEXT_TOKENS, limits.context_tokens // 4)
    policy = ChunkedPrefill(max_batch_size=running, token_budget=AMPLE)
    scheduler = Scheduler(policy, limits, deployment.roofline, shortcut=True)
    outputs = {}
    for order in range(running):
        # Of many lengths, so that some need a new block in every step.
        job = Job(str(order), prompt_tokens=context + order % steps, output_tokens=2 * steps)
        sequence = Sequence(job, order, received_ns=0, known=job.prompt_tokens)
        scheduler.add(sequence, now=0)
        outputs[sequence] = Output(job, [0] * job.prompt_tokens, eos=())
    writer = StepWriter(limits, outputs)

    spent_s = []
    for now in range(steps):
        began_s = time.perf_counter()
        step = scheduler.schedule(now).step
        assert step
        in_lockstep = scheduler.decodes_in_lockstep()
        planned_s = time.perf_counter()
        step_input = writer.write(step, in_lockstep)
        model.requests.apply(step_input.changes)
        batch = Batch.pack(step_input.rows, model.requests.table_width, step_input.decodes)
        model.requests.inputs(model.kernels.load(batch))
        prepared_s = time.perf_counter()
        scheduler.commit(now + 1)
        committed_s = time.perf_counter()
        spent_s.append(((planned_s - began_s) + (committed_s - prepared_s), prepared_s - planned_s))
    return dict(zip(PARTS, (1e6 * np.median(spent_s, axis=0)).tolist(), strict=True))


def bench_host(setup: Setup, options: BenchSettings) -> dict[str, Any]:
    """Returns each checkout's best time for each measure, in microseconds."""
    checkouts = {"this checkout": THIS_CHECKOUT}
    if baseline := baseline_checkout(options):
        checkouts["baseline"] = baseline
    folder = setup.invocation.folder.resolve() / "host"
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", HOLLOW_MODEL)

    best: dict[str, dict[str, float]] = {name: {} for name in checkouts}
    for turn in range(options.repeats):  # in turns, since a shared machine's speed drifts
        for number, (name, checkout) in enumerate(checkouts.items()):
            for measure, us in _measure(checkout, folder, folder / f"{turn}-{number}").items():
                best[name][measure] = min(us, best[name].get(measure, us))

    ours, *others = best.values()
    rows = []
    for measure, us in ours.items():
        rows.append([measure, f"{us:,.0f} us"])
        for other in others:
            rows[-1] += [f"{other[measure]:,.0f} us", f"{us / other[measure]:.2f}"]
    terminal.say(f"Host work in a decode step, {RUNNING} running:")
    terminal.table(["", *checkouts, *["Ratio"] * len(others)], rows)
    return best


def _measure(checkout: Path, model: Path, out: Path) -> dict[str, float]:
    """Uses only commands and files, which every release has in common."""
    import pyarrow.parquet

    hollow = [path_override("model.path", model), "model.weights=random"]
    hollow += ["backend.device=cpu", "backend.threads=1", "kv.blocks=16384"]
    no_workloads = "bench.workloads={benchmark:null,long_prompts:null}"
    run_command(checkout, "bench", [no_workloads, *hollow], out / "bench")
    results = read_json(out / "bench/bench.json")["engine"]
    parts: dict[str, float] = results["host_us"][f"{RUNNING} running"]

    one_batch = [
        "backend=engine",
        "report=false",
        f"policy.max_batch_size={RUNNING}",
        f"policy.token_budget={AMPLE}",
        f"workload.requests={RUNNING}",
        f"workload.concurrency={RUNNING}",
        f"workload.prompt_tokens={CONTEXT_TOKENS}",
        f"workload.output_tokens={4 * STEPS}",
        "workload.prompt_sigma=0",
        "workload.output_sigma=0",
    ]
    run_command(checkout, "run", [*one_batch, *hollow], out / "run")
    all_decode = [("decode_tokens", "==", RUNNING)]
    steps = pyarrow.parquet.read_table(out / "run/steps.parquet", filters=all_decode)
    ends_s = steps["end_s"].to_numpy()
    whole_us = 1e6 * float(np.median(np.diff(ends_s)))
    return parts | {"both": sum(parts.values()), "a whole step of a hollow model": whole_us}
