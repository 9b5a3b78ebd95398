import random
from contextlib import closing
from importlib.util import find_spec

import pytest
import torch

from engines.executor.deployment import Deployment
from engines.models.checkpoint import Checkpoint
from engines.settings import EngineSettings
from research.cluster.settings import KV, Admission, ServingSettings, Speculation
from research.workloads.job import Job

GPU = torch.cuda.is_available()
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
ALL_KERNELS = ["reference", "simd", pytest.param("triton", marks=needs_triton)]


def settings(kernels="auto", **more):
    return EngineSettings(
        **{"kernels": kernels, "dtype": "float32", "device": "cpu" if kernels == "simd" else "auto"}
        | more
    )


def deploy(path, kernels="auto", speculation=None, backend=None, admission=None, **kv):
    serving = ServingSettings(
        KV(**{"block_size": 4, "blocks": 200, "swap_blocks": 64} | kv),
        Admission(**admission or {}),
        Speculation(**speculation or {}),
    )
    return closing(
        Deployment(Checkpoint.open(path), settings(kernels, **backend or {}), serving, swaps=True)
    )


def mixed_jobs(count=8, vocab=101, gap_ns=2_000_000, **fields):
    """Prompts of many lengths that begin alike, with priorities and tenants."""
    rng = random.Random(0)
    stem = [rng.randrange(vocab) for _ in range(9)]
    made = []
    for index in range(count):
        ids = (
            *stem[: rng.choice([0, 5, 9, 9])],
            *(rng.randrange(vocab) for _ in range(rng.randint(1, 14))),
        )
        made.append(
            Job(
                str(index),
                len(ids),
                rng.randint(8, 20),
                index * gap_ns,
                -(index % 3),
                "xy"[index % 2],
                token_ids=ids,
                **fields,
            )
        )
    return made


def generated_by_transformers(model, jobs):
    outputs = []
    for job in jobs:
        prompt = torch.tensor([job.token_ids])
        options = {
            "do_sample": False,
            "max_new_tokens": job.output_tokens,
            "eos_token_id": None,
            "pad_token_id": 0,
        }
        outputs.append(
            model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[
                0, job.prompt_tokens :
            ].tolist()
        )
    return outputs


def outputs(record):
    return [
        sequence.output_ids
        for sequence in sorted(record.sequences, key=lambda sequence: int(sequence.job.id))
    ]
