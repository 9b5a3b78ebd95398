"""Our forward passes against transformers'."""

import json
from itertools import pairwise

import pytest
import torch
import transformers

from engines.clients.local import play
from engines.executor.kv_cache import PoolSizes
from engines.executor.paged_model import PagedModel
from engines.kernels.batch import Row
from engines.models.checkpoint import Checkpoint
from research import InputError
from research.models.reading import read_model
from research.policies import ChunkedPrefill
from research.workloads.client import Workload
from tests.engines.conftest import CONFIGS
from tests.engines.support import (
    ALL_KERNELS,
    SMOLLM2,
    deploy,
    generated_by_transformers,
    mixed_jobs,
    outputs,
    settings,
)
from tests.support import PRESETS


@pytest.mark.parametrize("kernels", ALL_KERNELS)
@pytest.mark.parametrize("name", CONFIGS)
def test_logits_match_transformers(tiny, name, kernels):
    """Two requests in ragged batches, in a pool of NaN that shows any read of an unwritten slot.

    Triton runs through the graphs' padded buffers.
    """
    model, folder = tiny(name)
    paged = PagedModel(Checkpoint.open(folder), settings(kernels), 4)
    paged.allocate(PoolSizes(24))
    paged.cache.on_device.fill_(torch.nan)
    ids = torch.randint(101, (2, 40), generator=torch.Generator().manual_seed(0))
    handles = paged.requests.hold([list(range(0, 24, 2)), list(range(23, 0, -2))])
    cuts = [[0, 33, 38, 39], [0, 1, 2, 3]]  # where each request's steps begin and end
    want = model(ids).logits.detach()
    for spans in zip(*map(pairwise, cuts), strict=True):
        rows = []
        expected = []
        for request, (start, stop) in enumerate(spans):
            token_ids = ids[request, start:stop].tolist()
            rows.append(Row(token_ids, start, handles[request], range(stop - start)))
            expected.append(want[request, start:stop])
        got = paged.logits(rows).cpu()
        torch.testing.assert_close(got, torch.cat(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_weight_count_matches_transformers(tiny, name):
    model, folder = tiny(name)
    matrices = sum(parameter.numel() for parameter in model.parameters() if parameter.ndim == 2)
    assert read_model(Checkpoint.open(folder).config).weights == matrices


@pytest.mark.downloads
@pytest.mark.parametrize(
    "path, presets",
    [
        (SMOLLM2, ["fcfs", "priority", "sjf", "chunked_prefill"]),
        ("openai-community/gpt2", ["chunked_prefill"]),
    ],
    ids=["smollm2", "gpt2"],
)
def test_real_weights_give_transformers_tokens_through_preemption_and_swap(path, presets):
    jobs = [job.replace(output_tokens=20) for job in mixed_jobs(count=4, vocab=40_000, gap_ns=0)]
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    want = generated_by_transformers(model, jobs)
    with deploy(path, blocks=14, prefix_cache=False) as deployment:
        for preset in presets:
            for preemption, how in (("recompute", "evicted"), ("swap", "swapped")):
                policy = PRESETS[preset](preemption=preemption, token_budget=16)
                record, _ = play(deployment, Workload(jobs), policy)
                assert outputs(record) == want
                assert {absence.how for absence in record.absences} == {how}


@pytest.mark.parametrize(
    "change, named",
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4}}, "yarn"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be"),
        ({"intermediate_size": 10**12}, "not enough memory for the model's weights"),
        ({"num_hidden_layers": 3}, "have no layers.2"),
        ({"intermediate_size": 71}, "the config implies"),
    ],
)
def test_what_would_run_wrongly_is_refused_by_name(tiny, change, named):
    _, folder = tiny()
    good = Checkpoint.open(folder)
    with pytest.raises(InputError, match=named):
        PagedModel(Checkpoint(good.path, {**good.config, **change}), settings(), 4)


def test_a_request_past_the_sliding_window_is_rejected_by_name(tiny):
    jobs = mixed_jobs(count=2)
    jobs[0] = jobs[0].replace(output_tokens=100)
    _, folder = tiny("mistral")
    with deploy(folder) as deployment:
        record, _ = play(deployment, Workload(jobs), ChunkedPrefill())
    assert [sequence.status for sequence in record.sequences] == ["rejected", "finished"]
    assert "sliding window of 100" in record.sequences[0].reason


def test_random_weights_need_only_a_config(tiny, tmp_path):
    _, folder = tiny()
    (tmp_path / "config.json").write_text(json.dumps(Checkpoint.open(folder).config))
    with pytest.raises(InputError, match=r"model\.weights=random"):
        PagedModel(Checkpoint.open(str(tmp_path)), settings(), 4)
    paged = PagedModel(Checkpoint.open(str(tmp_path), random_weights=True), settings(), 4)
    paged.allocate(PoolSizes(1))
    (handle,) = paged.requests.hold([[0]])
    assert paged.logits([Row([1, 2], 0, handle, range(2))]).std() > 0
