"""Generated cases, through the fake model with real paging and against step-by-step mode.

`HEADWAY_CASES` multiplies how many are tried, for a longer search.
"""

import random
from collections import Counter

import numpy as np
import pytest

from research.checking.cases import random_case
from research.checking.harness import STEP_NS, run_case
from research.core import Limits, Scheduler, Sequence
from research.policies import ChunkedPrefill
from research.results.distributions import distribution
from research.results.metrics import summarize
from research.results.tables import Results
from research.results.work import Peak
from research.workloads.client import Workload
from research.workloads.job import BlockHashes, Job, Tier
from simulator.actors import simulate
from simulator.cost.step import ConstantCost
from tests.research.support import (
    NEVER_PREEMPT,
    TEN_MS,
    VARIANTS,
    assert_latency_parts_add_up,
    both_pipelines,
    count_lines,
    make,
    seeded_cases,
    tables,
)
from tests.simulator.support import h100, model
from tests.support import PREEMPTIONS, PRESETS

PREEMPTED_AS = {"recompute": "evicted", "swap": "swapped", "auto": "swapped", "drop": "failed"}


def count_events(run, seen):
    seen.update(absence.how for absence in run.record.absences)
    for sequence in run.record.sequences:
        seen[sequence.status] += 1
        seen["shed"] += "shed" in sequence.reason
        seen["hits"] += sequence.cached_tokens
        seen["early stops"] += sequence.complete and sequence.remaining > 0
    for step in run.steps:
        seen["deferred frees"] += len(step.deferred_frees)
        seen["placeholders"] += sum(grant.from_placeholder for grant in step.grants.values())


@both_pipelines
@pytest.mark.parametrize("variant", VARIANTS)
def test_invariants_hold_and_output_is_the_same_under_every_schedule(variant, plan_ahead):
    for preemption in PREEMPTIONS:
        seen = Counter()
        for case, _ in seeded_cases(f"{variant} {preemption}", 150):
            policy = make(variant, case, preemption=preemption, plan_ahead=plan_ahead)
            count_events(run_case(policy, case), seen)
            seen[f"blocks of {case.limits.block_size}"] += 1

        expected = ["finished", "aborted", "rejected", "early stops"]
        expected += [f"blocks of {size}" for size in (1, 2, 3, 16)]
        if not policy.padded:
            expected.append("hits")
        if variant == "choosy":
            expected.append("shed")
        if variant not in NEVER_PREEMPT:
            expected.append(PREEMPTED_AS[preemption])
        if plan_ahead:
            expected += ["placeholders", "deferred frees"]
        assert [event for event in expected if not seen[event]] == []


@both_pipelines
@pytest.mark.parametrize("variant", VARIANTS)
def test_real_tokens_and_early_stops_in_lockstep_change_nothing(variant, plan_ahead):
    for case, rng in seeded_cases(f"{variant} lockstep", 30):
        settings = {"preemption": rng.choice(PREEMPTIONS), "plan_ahead": plan_ahead}
        fast, naive = (
            run_case(make(variant, case, **settings), case, shortcut=shortcut).record
            for shortcut in (True, False)
        )
        workload = Workload(case.jobs)
        assert tables(Results(fast, workload)) == tables(Results(naive, workload)), str(case)


@both_pipelines
@pytest.mark.parametrize("preemption", PREEMPTIONS)
def test_promotions_do_not_go_round_in_circles(preemption, plan_ahead):
    case = random_case(random.Random(71173066))
    run = run_case(make("mlfq", case, preemption=preemption, plan_ahead=plan_ahead), case)
    assert all(sequence.ended_ns is not None for sequence in run.record.sequences)


@both_pipelines
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_shortcut_changes_nothing(variant, plan_ahead):
    timings = [TEN_MS, h100()]
    for case, rng in seeded_cases(variant, 120):
        workload = Workload(case.jobs, concurrency=rng.choice([None, None, 2]))
        timing = rng.choice(timings)
        settings = {"plan_ahead": plan_ahead, "rerank_every_s": rng.choice([None, 0.03])}
        results = []
        for shortcut in (True, False):
            policy = make(variant, case, **settings)
            record = simulate(workload, policy, case.limits, timing, shortcut=shortcut)
            results.append(Results(record, workload))
        fast, naive = results
        assert tables(fast) == tables(naive), str(case)
        assert_latency_parts_add_up(fast.requests)


@both_pipelines
@pytest.mark.parametrize("preset", ["fcfs", "vllm", "priority", "srpt", "orca", "prefill_first"])
def test_the_shortcut_changes_nothing_over_long_outputs_in_a_tight_pool(preset, plan_ahead):
    rng = random.Random(0)
    jobs = [
        Job(str(n), rng.randint(1, 900), rng.randint(1, 700), n * 300_000_000, rng.randint(0, 2))
        for n in range(80)
    ]
    workload = Workload(jobs)
    limits = Limits(blocks=300, swap_blocks=60)

    def record(shortcut):
        policy = PRESETS[preset](preemption="auto", plan_ahead=plan_ahead)
        return simulate(workload, policy, limits, h100(), shortcut=shortcut)

    fast = record(shortcut=True)
    naive = record(shortcut=False)
    assert tables(Results(fast, workload)) == tables(Results(naive, workload))
    assert len(fast.plans) < len(naive.plans) or preset == "prefill_first"


@both_pipelines
@pytest.mark.parametrize("reserve_prompt", [True, False])
def test_the_shortcut_changes_no_figure_over_long_chunked_prompts(reserve_prompt, plan_ahead):
    rng = random.Random(0)
    jobs = []
    for n in range(60):
        prompt = rng.randint(1, 6000)
        hashes = BlockHashes((rng.randint(0, 3), n), 1024, min(prompt, 2048))
        jobs.append(Job(str(n), prompt, rng.randint(1, 60), n * 150_000_000, hashes=hashes))
    workload = Workload(jobs)

    def results(shortcut):
        settings = {"reserve_prompt": reserve_prompt, "plan_ahead": plan_ahead}
        policy = ChunkedPrefill(token_budget=256, **settings)
        record = simulate(workload, policy, Limits(blocks=700), h100(), shortcut=shortcut)
        return Results(record, workload)

    fast = results(shortcut=True)
    naive = results(shortcut=False)
    assert tables(fast) == tables(naive)
    repeated_chunks = (fast.plans["steps"] > 1) & (fast.plans["prefill_tokens"] > 0)
    assert repeated_chunks.any() == reserve_prompt

    longest = next(naive.steps())["longest_context"]
    assert fast.steps_past_context(3000).sum() == (longest > 3000).sum()
    peak = Peak(1e15, 3e12)
    utilization = summarize(naive, model(), peak)["utilization"]
    assert summarize(fast, model(), peak)["utilization"] == pytest.approx(utilization, rel=1e-12)


def token_times_ns(run, sequence):
    """From the grants alone: each starts after all that the one before it emitted."""
    known = []
    end_ns = []
    for step in run.steps:
        grant = step.grants.get(sequence)
        if grant and grant.samples and grant.start + grant.tokens < sequence.known:
            known.append(grant.start + grant.tokens)
            end_ns.append(step.start_ns + STEP_NS)
    return np.repeat(end_ns, np.diff([*known, sequence.known]))


@both_pipelines
@pytest.mark.parametrize("preset", ["chunked_prefill", "static", "srpt", "prefill_first"])
def test_metrics_match_token_times_kept_the_obvious_way(preset, plan_ahead):
    for case, _ in seeded_cases(preset, 60):
        run = run_case(make(preset, case, plan_ahead=plan_ahead), case)
        results = Results(run.record, Workload(case.jobs))
        gaps_ns = []
        for sequence in run.record.sequences:
            if sequence.status == "finished":
                gaps_ns += np.diff(token_times_ns(run, sequence)).tolist()
        assert summarize(results)["itl_s"] == pytest.approx(distribution(np.array(gaps_ns) / 1e9))
        assert_latency_parts_add_up(results.requests)


@pytest.mark.parametrize("preset", PRESETS)
def test_the_cost_of_a_step_does_not_grow_with_the_queue(preset):
    def lines_executed(waiting):
        limits = Limits(blocks=12, block_size=4)
        scheduler = Scheduler(PRESETS[preset](max_batch_size=4), limits, ConstantCost(seconds=0.01))
        tier = Tier(ttft_s=1.0, tpot_s=1.0)
        for n in range(waiting):
            job = Job(str(n), 6, 8, priority=n % 3, tenant="xy"[n % 2], tier=tier)
            scheduler.add(Sequence(job, n, received_ns=0, known=6), now=0)

        def take_step(step):
            assert scheduler.schedule(step * STEP_NS).step
            scheduler.commit((step + 1) * STEP_NS)

        take_step(0)
        return count_lines(lambda: [take_step(step) for step in range(1, 31)])

    assert lines_executed(50_000) <= 1.1 * lines_executed(500)
