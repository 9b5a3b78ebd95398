"""The schedule must never change the tokens, and the simulator must make the engine's decisions."""

import json
import shutil

import numpy as np
import pytest
import torch

from engines.clients.local import play
from engines.clients.prompts import prompt_ids
from engines.executor import paged_model, probe, request_state
from research import Policy
from research.core import Limits
from research.policies import FCFS, VLLM, ChunkedPrefill, Sequential, Static
from research.results.tables import Results
from research.workloads.client import Workload
from research.workloads.job import BlockHashes, Job, Sampling, Tier
from research.workloads.settings import Synthetic
from research.workloads.shaping import shape_workload
from research.workloads.synthetic import generate
from simulator.actors import simulate
from simulator.cost.step import ConstantCost
from simulator.replay import Recording, replay
from tests.engines.support import (
    deploy,
    generated_by_transformers,
    mixed_jobs,
    needs_triton,
    outputs,
)
from tests.research.support import NEVER_PREEMPT, both_pipelines
from tests.support import PRESETS

JOBS = [job.replace(max_tokens=job.output_tokens) for job in mixed_jobs()]
SMALL_SETTINGS = {
    "length_bucketed": {"bucket_tokens": [20]},
    "dynamic": {"window_s": 0.003},
    "sglang": {"conservativeness": 0.0},
    "past_future": {"first_guess_tokens": 2},
}


@pytest.fixture(scope="module")
def want(tiny):
    return generated_by_transformers(tiny()[0], JOBS)


@pytest.fixture(scope="module", params=[False, True], ids=["no_cache", "cache"])
def squeezed(request, tiny):
    with deploy(tiny()[1], blocks=14, prefix_cache=request.param) as deployment:
        yield deployment


@pytest.fixture
def stopping(squeezed, want, monkeypatch):
    """Jobs of which every other one stops at an end token, and what transformers gives for them."""
    end_tokens = frozenset(tokens[len(tokens) // 2] for tokens in want[::2])
    monkeypatch.setattr(squeezed, "eos", end_tokens)
    jobs = []
    expected = []
    for index, (job, tokens) in enumerate(zip(JOBS, want, strict=True)):
        jobs.append(job.replace(stop_at_eos=index % 2 == 0))
        if jobs[-1].stop_at_eos:
            first_end = next(at for at, token in enumerate(tokens) if token in end_tokens)
            tokens = tokens[: first_end + 1]
        expected.append(tokens)
    assert expected != want
    return jobs, expected


def make(preset, preemption, plan_ahead=False):
    settings = {"token_budget": 12, "max_batch_size": 4, **SMALL_SETTINGS.get(preset, {})}
    return PRESETS[preset](preemption=preemption, plan_ahead=plan_ahead, **settings)


def decisions(record, workload):
    """Who ran, how much, and who was preempted in every step."""
    results = Results(record, workload)
    tables = (next(results.timeline()), next(results.steps()))
    return {name: values.tolist() for table in tables for name, values in table.items()}


def recording_of(record, workload):
    results = Results(record, workload)
    steps = next(results.steps())
    closed_loop = bool(workload.concurrency)
    return Recording.of(
        workload.jobs, results.requests, steps, outputs(record), closed_loop=closed_loop
    )


@both_pipelines
@pytest.mark.parametrize("preemption", ["recompute", "swap"])
@pytest.mark.parametrize("preset", PRESETS)
def test_greedy_tokens_are_transformers_under_every_preset(
    squeezed, want, preset, preemption, plan_ahead
):
    """Prompts are chunked beside decodes, and every row must go to its own request."""
    workload = Workload([job.replace(arrival_ns=0) for job in JOBS])
    record, _ = play(squeezed, workload, make(preset, preemption, plan_ahead))
    assert outputs(record) == want
    is_too_cautious = preset == "sglang" and not squeezed.limits.prefix_cache
    if preset not in NEVER_PREEMPT and not is_too_cautious:
        preempted_as = {"recompute": "evicted", "swap": "swapped"}[preemption]
        assert preempted_as in {absence.how for absence in record.absences}
    hits = sum(sequence.cached_tokens for sequence in record.sequences)
    assert (hits > 0) == (squeezed.limits.prefix_cache and not PRESETS[preset].padded)


@pytest.mark.parametrize("preemption", ["recompute", "swap"])
@pytest.mark.parametrize("preset", ["chunked_prefill", "vllm", "srpt", "static"])
def test_an_early_stop_wastes_a_grant_planned_ahead_and_changes_no_token(
    squeezed, stopping, preset, preemption
):
    jobs, expected = stopping
    workload = Workload([job.replace(arrival_ns=0) for job in jobs])
    record, _ = play(squeezed, workload, make(preset, preemption, plan_ahead=True))
    assert outputs(record) == expected
    assert record.absences or preset == "static"
    sampled = next(Results(record, workload).steps())["logits"].sum()
    assert sampled > sum(map(len, expected))


@both_pipelines
@pytest.mark.parametrize(
    "preemption, concurrency", [("recompute", None), ("swap", 5), ("auto", None)]
)
@pytest.mark.parametrize("preset", PRESETS)
def test_the_simulator_makes_the_same_decisions(
    squeezed, stopping, preset, preemption, concurrency, plan_ahead
):
    jobs, _ = stopping
    jobs[3] = jobs[3].replace(cancel_after_ns=6_000_000)
    workload = Workload(jobs, concurrency)
    record, _ = play(squeezed, workload, make(preset, preemption, plan_ahead))
    policy = make(preset, preemption, plan_ahead)
    replayed = replay(recording_of(record, workload), policy, squeezed.limits, squeezed.roofline)
    assert decisions(replayed, workload) == decisions(record, workload)


@both_pipelines
@pytest.mark.parametrize("preemption", ["recompute", "swap"])
def test_shedding_retaining_and_the_host_tier_change_no_token_and_are_replayed(
    tiny, want, preemption, plan_ahead
):
    """Each prompt is sent twice, the second time when the first has long been evicted."""

    class Picky(Policy):
        max_batch_size = 3

        def shed(self, now):
            return [request for request in self.replica.queue if request.id == "11"]

        def rank(self, request, now):
            return request.turn, -self.replica.cached_tokens(request)

        def retain(self, request, now):
            return [0, 0.002, 9][int(request.id) % 3]

    again = [job.replace(id=str(8 + int(job.id)), turn=1) for job in JOBS]
    workload = Workload([job.replace(arrival_ns=0) for job in JOBS + again])
    settings = {"preemption": preemption, "plan_ahead": plan_ahead}
    with deploy(tiny()[1], blocks=14, host_cache_blocks=60) as deployment:
        record, _ = play(deployment, workload, Picky(**settings))
    assert outputs(record) == [*want, *want[:3], [], *want[4:]]
    assert sum(sequence.host_cached_tokens for sequence in record.sequences) > 20

    recording = recording_of(record, workload)
    replayed = replay(recording, Picky(**settings), deployment.limits, deployment.roofline)
    assert decisions(replayed, workload) == decisions(record, workload)


def test_the_replay_can_tell_a_different_policy(squeezed):
    workload = Workload(JOBS)
    record, _ = play(squeezed, workload, make("fcfs", "swap"))
    recording = recording_of(record, workload)
    other = make("chunked_prefill", "swap")
    replayed = replay(recording, other, squeezed.limits, squeezed.roofline)
    assert decisions(replayed, workload)["tokens"] != decisions(record, workload)["tokens"]


def test_padding_goes_through_the_model(tiny, monkeypatch):
    widths = []
    with deploy(tiny()[1]) as deployment:
        sample = deployment.model.sample

        def measured(rows, decodes):
            widths.append([len(row.token_ids) for row in rows])
            return sample(rows, decodes)

        monkeypatch.setattr(deployment.model, "sample", measured)
        play(deployment, Workload([Job("0", 2, 3), Job("1", 7, 1)]), Static())
    assert widths == [[7, 7], [1, 1], [1, 1]]


@both_pipelines
def test_a_step_in_several_passes_and_a_shortage_of_handles_change_no_token(
    tiny, want, monkeypatch, plan_ahead
):
    monkeypatch.setattr(paged_model, "MAX_PASS_TOKENS", 3)
    monkeypatch.setattr(request_state, "INITIAL_HANDLES", 2)
    with deploy(tiny()[1]) as deployment:
        workload = Workload(JOBS, concurrency=3)
        record, _ = play(deployment, workload, FCFS(plan_ahead=plan_ahead))
        assert deployment.model.requests.capacity < len(JOBS) + 1  # they are used again
    assert outputs(record) == want


@pytest.mark.parametrize("draft_tokens", [0, 3])
def test_min_tokens_holds_the_end_token_back_as_in_transformers(
    tiny, want, monkeypatch, draft_tokens
):
    model, folder = tiny()
    end_tokens = [want[0][2], want[0][4]]
    monkeypatch.setattr("engines.executor.deployment.end_token_ids", lambda *_: set(end_tokens))
    jobs = [
        JOBS[0].replace(id=str(least), min_tokens=least, stop_at_eos=True) for least in range(6)
    ]
    speculation = {"draft_tokens": draft_tokens, "draft_model": folder}
    with deploy(folder, speculation=speculation) as deployment:
        record, _ = play(deployment, Workload(jobs), VLLM())
    prompt = torch.tensor([JOBS[0].token_ids])
    for job, output in zip(jobs, outputs(record), strict=True):
        (tokens,) = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            max_new_tokens=job.output_tokens,
            min_new_tokens=job.min_tokens,
            eos_token_id=end_tokens,
            pad_token_id=0,
        )
        assert output == tokens[job.prompt_tokens :].tolist()
    assert len(set(map(tuple, outputs(record)))) > 1


def test_a_draft_model_with_a_shorter_context_drafts_only_within_it(tiny, want, tmp_path):
    folder = shutil.copytree(tiny()[1], tmp_path / "draft")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 20}))
    speculation = {"draft_tokens": 3, "draft_model": str(folder)}
    with deploy(tiny()[1], "reference", speculation) as deployment:
        record, _ = play(deployment, Workload(JOBS), FCFS())
    assert outputs(record) == want


@needs_triton
@both_pipelines
def test_triton_end_to_end_with_swap(tiny, want, monkeypatch, plan_ahead):
    # The interpreter takes its time for each token, so the start's own steps are kept short.
    monkeypatch.setattr(probe, "WARM_UP_TOKENS", 2)
    monkeypatch.setitem(probe.PREFILL_TOKENS, "cpu", 2)
    jobs = [job.replace(arrival_ns=0, output_tokens=6) for job in JOBS[:3]]
    blocks = sum(-(-job.prompt_tokens // 4) for job in jobs[:2])
    with deploy(tiny()[1], "triton", blocks=blocks + 1, prefix_cache=False) as deployment:
        record, _ = play(
            deployment,
            Workload(jobs),
            ChunkedPrefill(token_budget=13, preemption="swap", plan_ahead=plan_ahead),
        )
    assert outputs(record) == [tokens[:6] for tokens in want[:3]]
    assert record.absences


def test_seeded_sampling_does_not_depend_on_the_schedule(squeezed, want):
    """Alone, chunked, in the squeeze, and planned ahead."""
    jobs = [
        job.replace(arrival_ns=0, sampling=Sampling(temperature=1.0, top_p=0.9, seed=int(job.id)))
        for job in JOBS
    ]
    alone, *others = (
        outputs(play(squeezed, Workload(jobs), policy)[0])
        for policy in (Sequential(), ChunkedPrefill(token_budget=3), FCFS(), VLLM())
    )
    assert others == [alone] * 3
    assert all(sampled != greedy for sampled, greedy in zip(alone, want, strict=True))


@pytest.mark.parametrize("temperature", [0.0, 0.7])
@pytest.mark.parametrize("draft", [None, "llama", "qwen2"], ids=["ngram", "itself", "another"])
def test_speculation_changes_no_token(tiny, draft, temperature):
    jobs = [
        job.replace(
            arrival_ns=0, output_tokens=30, sampling=Sampling(temperature=temperature, top_k=2)
        )
        for job in JOBS
    ]
    policy = ChunkedPrefill(token_budget=12, preemption="swap")
    with deploy(tiny()[1], blocks=22) as deployment:
        plain, _ = play(deployment, workload := Workload(jobs), policy)
    with deploy(
        tiny()[1],
        blocks=22,
        speculation={"draft_tokens": 3, "draft_model": draft and tiny(draft)[1]},
    ) as deployment:
        record, _ = play(deployment, workload, policy)
    assert outputs(record) == outputs(plain)
    assert record.absences
    timeline = next(Results(record, workload).timeline())
    drafted = (timeline["activity"] == "decode") & (timeline["tokens"] > 1)
    accepted = timeline["emitted"][drafted] == timeline["tokens"][drafted]
    assert drafted.any()
    # A model always agrees with itself, through swaps and cache hits.
    assert accepted.all() == (draft == "llama")


def test_seeded_ids_share_exactly_the_prefixes_that_the_hashes_describe():
    def ids(name, values, length):
        return np.array(
            prompt_ids(Job(name, length, 1, hashes=BlockHashes(values, 4, length)), 50_000, seed=0)
        )

    first, second, third = ids("a", (1, 2, 3), 10), ids("b", (1, 2, 4), 10), ids("c", (9, 2, 3), 10)
    assert (first == second).tolist() == [True] * 8 + [False] * 2
    assert not (first == third).any()


def test_a_later_turn_reuses_the_real_output_of_the_one_before(tiny):
    jobs = generate(
        Synthetic(requests=3, prompt_tokens=9, output_tokens=20, turns=3, system_prompt_tokens=16),
        0,
    )
    records = []
    for cache in (True, False):
        with deploy(tiny()[1], prefix_cache=cache) as deployment:
            records.append(play(deployment, Workload(jobs), FCFS())[0])
    assert outputs(records[0]) == outputs(records[1])
    assert [sequence.cached_tokens for sequence in records[0].sequences] == [0, 44, 72]


@pytest.mark.parametrize("scale", [0.1, 0.03])
def test_scaled_conversations_hit_only_what_they_really_share(tiny, scale):
    traffic = Synthetic(
        requests=12,
        prompt_tokens=30,
        output_tokens=99,
        turns=3,
        system_prompt_tokens=512,
        length_scale=scale,
        concurrency=2,
    )
    options = {"seed": 0, "tiers": [Tier()], "context_tokens": 256, "timed": False, "source": ""}
    workload, records = shape_workload(generate(traffic, 0), traffic, **options), []
    for cache in (True, False):
        with deploy(tiny()[1], prefix_cache=cache, block_size=1, blocks=2000) as deployment:
            records.append(play(deployment, workload, FCFS())[0])
    assert outputs(records[0]) == outputs(records[1])
    simulated = simulate(
        workload, FCFS(), Limits(blocks=2000, block_size=1), ConstantCost(seconds=1)
    )
    assert (
        Results(simulated, workload).requests["cached_tokens"][[6, 9]].tolist()
        == [int(512 * scale)] * 2
    )
