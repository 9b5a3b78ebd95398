"""Generated cases, through the fake model with real paging and against the step-by-step reference."""

import random
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from research.checking.harness import run_case
from research.checking.search import random_case
from research.core.limits import Limits
from research.core.scheduler import Scheduler
from research.core.sequence import Sequence
from research.results.metrics import distribution, summarize
from research.results.tables import LATENCY_PARTS, Results
from research.workloads.client import Workload
from research.workloads.job import Job, Tier
from simulator.actors import simulate
from simulator.cost.step import ConstantCost
from tests.simulator.support import h100
from tests.support import PREEMPTIONS, PRESETS

cases = st.integers(0, 2**32).map(lambda seed: random_case(random.Random(seed)))
EXTRAS = {
    "length_bucketed": {"bucket_tokens": [6, 12]},
    "edf": {"min_chunk_tokens": 2},
    "mlfq": {"starvation_s": 0.05},
}


def make(preset, case, **more):
    return PRESETS[preset](**case.settings | EXTRAS.get(preset, {}) | more)


@pytest.mark.parametrize("preemption", PREEMPTIONS)
@pytest.mark.parametrize("preset", PRESETS)
def test_invariants_hold_and_output_is_the_same_under_every_schedule(preset, preemption):
    seen = Counter()

    @settings(max_examples=150)
    @given(cases)
    @example(
        random_case(random.Random(71173066))
    )  # where mlfq's promotions could go round in circles
    def check(case):
        record = run_case(make(preset, case, preemption=preemption), case).record
        seen.update(absence.how for absence in record.absences)
        seen.update(sequence.status for sequence in record.sequences)
        seen.update(
            {"hits": sum(s.cached_tokens for s in record.sequences), case.limits.block_size: 1}
        )

    check()
    expected = ["finished", "aborted", "rejected", 1, 2, 3, 16] + ["hits"] * (
        not PRESETS[preset].padded
    )
    if preset not in ("sequential", "static", "dynamic", "orca"):
        expected.append(
            {"recompute": "evicted", "swap": "swapped", "auto": "swapped", "drop": "failed"}[
                preemption
            ]
        )
    assert [event for event in expected if not seen[event]] == []


def tables(results):
    parts = {
        "requests": results.requests,
        "steps": next(results.steps()),
        "timeline": next(results.timeline()),
    }
    return {
        f"{part}.{name}": str(values.tolist())
        for part, table in parts.items()
        for name, values in table.items()
    }


@pytest.mark.parametrize("preset", PRESETS)
@settings(max_examples=120)
@given(
    case=cases,
    concurrency=st.sampled_from([None, None, 2]),
    timing=st.sampled_from([ConstantCost(seconds=0.01), h100()]),
    rerank=st.sampled_from([None, 0.03]),
)
def test_the_shortcuts_change_nothing(preset, case, concurrency, timing, rerank):
    workload = Workload(case.jobs, concurrency)
    fast, naive = (
        simulate(
            workload, make(preset, case, rerank_every_s=rerank), case.limits, timing, shortcuts=on
        )
        for on in (True, False)
    )
    assert tables(Results(fast, workload)) == tables(Results(naive, workload))


@pytest.mark.parametrize("preset", ["fcfs", "vllm", "priority", "srpt", "orca", "prefill_first"])
def test_the_shortcuts_change_nothing_over_long_outputs_in_a_tight_pool(preset):
    rng = random.Random(0)
    jobs = [
        Job(str(n), rng.randint(1, 900), rng.randint(1, 700), n * 300_000_000, rng.randint(0, 2))
        for n in range(80)
    ]
    fast, naive = (
        simulate(
            Workload(jobs),
            PRESETS[preset](preemption="auto"),
            Limits(blocks=300, swap_blocks=60),
            h100(),
            shortcuts=on,
        )
        for on in (True, False)
    )
    assert tables(Results(fast, Workload(jobs))) == tables(Results(naive, Workload(jobs)))
    assert len(fast.plans) < len(naive.plans) or preset == "prefill_first"


@pytest.mark.parametrize("preset", ["chunked_prefill", "static", "srpt", "prefill_first"])
@settings(max_examples=60)
@given(cases)
def test_metrics_match_token_times_kept_the_obvious_way(preset, case):
    outcome = run_case(make(preset, case), case)
    results = Results(outcome.record, Workload(case.jobs))
    gaps = []
    for sequence in outcome.record.sequences:
        # A row's next grant starts after all that it emitted, so the grants alone give every token's time.
        emitting = [
            (grant.start + grant.tokens, step.start_ns + 10**7)
            for step in outcome.steps
            if (grant := step.grants.get(sequence)) and grant.samples
        ]
        counts = np.diff([known for known, _ in emitting] + [sequence.known]).astype(int)
        if sequence.status == "finished":
            gaps += np.diff(np.repeat([end for _, end in emitting], counts)).tolist()
    assert summarize(results)["itl_s"] == pytest.approx(distribution(np.array(gaps) / 1e9))
    table = results.requests
    assert sum(table[part] for part in LATENCY_PARTS) == pytest.approx(
        table["ended_s"] - table["arrival_s"]
    )
    assert min(table[part].min() for part in LATENCY_PARTS) >= 0


@pytest.mark.parametrize("preset", PRESETS)
def test_the_cost_of_a_step_does_not_grow_with_the_queue(preset):
    """Counts the lines of Python that 30 steps execute, which does not vary as time does."""

    def lines_executed(waiting):
        scheduler = Scheduler(
            PRESETS[preset](max_batch_size=4),
            Limits(blocks=12, block_size=4),
            ConstantCost(seconds=0.01),
        )
        job = Job("", 6, 8, tier=Tier(ttft_s=1.0, tpot_s=1.0))
        for n in range(waiting):
            scheduler.add(
                Sequence(job.replace(id=str(n), priority=n % 3, tenant="xy"[n % 2]), n, 0, 6), 0
            )
        scheduler.commit(scheduler.schedule(0), 10**7)
        count = 0

        def trace(frame, event, arg):
            nonlocal count
            count += 1
            return trace

        sys.settrace(trace)
        try:
            for step in range(1, 31):
                scheduler.commit(scheduler.schedule(step * 10**7), (step + 1) * 10**7)
        finally:
            sys.settrace(None)
        return count

    assert lines_executed(50_000) <= 1.1 * lines_executed(500)
