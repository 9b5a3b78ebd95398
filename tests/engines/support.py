import random
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from engines.executor.deployment import Deployment
from engines.executor.request_state import RequestState
from engines.kernels.batch import Batch, Row
from engines.models.checkpoint import Checkpoint
from engines.settings import EngineSettings
from research.cluster.settings import KV, Admission, ServingSettings, Speculation
from research.workloads.job import Job

GPU = torch.cuda.is_available()
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
ALL_KERNELS = ["reference", "simd", pytest.param("triton", marks=needs_triton)]


def settings(kernels="auto", **changes):
    device = "cpu" if kernels == "simd" else "auto"
    return replace(EngineSettings(kernels=kernels, dtype="float32", device=device), **changes)


def deploy(path, kernels="auto", speculation=None, backend=None, admission=None, **kv):
    """A context manager for a `Deployment` with small pools of small blocks."""
    serving = ServingSettings(
        kv=replace(KV(block_size=4, blocks=200, swap_blocks=64), **kv),
        admission=Admission(**admission or {}),
        speculation=Speculation(**speculation or {}),
    )
    engine_settings = settings(kernels, **backend or {})
    return closing(Deployment(Checkpoint.open(path), engine_settings, serving, swaps=True))


def inputs_of(kernels, counts, starts, tables):
    """What attention reads, for requests that compute so many tokens from these positions."""
    requests = RequestState(kernels)
    rows = [
        Row([0] * count, start, handle, range(0))
        for count, start, handle in zip(counts, starts, requests.hold(tables), strict=True)
    ]
    return requests.inputs(kernels.load(Batch.pack(rows, requests.table_width)))


def mixed_jobs(count=8, vocab=101, gap_ns=2_000_000, **fields):
    """Prompts of many lengths that begin alike, with priorities and tenants."""
    rng = random.Random(0)
    stem = [rng.randrange(vocab) for _ in range(9)]
    jobs = []
    for index in range(count):
        shared = stem[: rng.choice([0, 5, 9, 9])]
        own = [rng.randrange(vocab) for _ in range(rng.randint(1, 14))]
        job = Job(
            id=str(index),
            prompt_tokens=len(shared + own),
            output_tokens=rng.randint(8, 20),
            arrival_ns=index * gap_ns,
            priority=-(index % 3),
            tenant="xy"[index % 2],
            token_ids=tuple(shared + own),
            **fields,
        )
        jobs.append(job)
    return jobs


def generated_by_transformers(model, jobs):
    """Each job's greedy output."""
    generated = []
    for job in jobs:
        prompt = torch.tensor([job.token_ids])
        (tokens,) = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            max_new_tokens=job.output_tokens,
            eos_token_id=None,
            pad_token_id=0,
        )
        generated.append(tokens[job.prompt_tokens :].tolist())
    return generated


def outputs(record):
    """Each request's output, in the order of `mixed_jobs`."""
    sequences = sorted(record.sequences, key=lambda sequence: int(sequence.job.id))
    return [sequence.output_ids for sequence in sequences]
