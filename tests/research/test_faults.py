"""Kinds of fault that schedulers have shipped, each kept as a case."""

from types import SimpleNamespace

import pytest

from research import InputError, Policy
from research.checking.harness import STEP_NS
from research.cluster.cluster import Cluster, Fleet
from research.core import Limits, Scheduler, Sequence
from research.policies import FCFS, MLFQ, SJF, SRPT, ChunkedPrefill, Priority, Sequential, Static
from research.results.tables import Results
from research.workloads.client import Workload
from research.workloads.job import Job
from simulator.actors import simulate
from simulator.cost.step import ConstantCost
from tests.support import PRESETS, by_id, jobs, run


def prompts(*token_lists, output=1):
    return [
        Job(chr(65 + n), len(ids), output, 10 * n * STEP_NS, token_ids=tuple(ids))
        for n, ids in enumerate(token_lists)
    ]


def test_what_can_never_fit_is_rejected_on_arrival():
    outcome = run(FCFS(), "A(9,1) C(2,1)", N=2)
    rejected = by_id(outcome.record)["A"]
    assert (rejected.status, rejected.ended_ns, outcome.schedule) == ("rejected", 0, "C2")
    assert rejected.reason == "it needs 3 KV blocks of 4 tokens and kv.blocks is 2"


@pytest.mark.parametrize("drafts", [0, 3])
@pytest.mark.parametrize("preset", PRESETS)
def test_capacity_is_exact(preset, drafts):
    for output, status in [(2, "finished"), (3, "finished"), (4, "rejected")]:
        (sequence,) = run(
            PRESETS[preset](), f"A(6,{output})", N=2, draft_tokens=drafts
        ).record.sequences
        assert (sequence.status, sequence.preemptions) == (status, 0)


def test_admission_needs_room_for_the_whole_prompt():
    outcome = run(ChunkedPrefill(token_budget=5), "A(8,8) C(16,1)@2", N=6)
    assert "!" not in outcome.schedule
    assert sum(grant.tokens for step in outcome.steps for grant in step.grants.values()) == 31


def test_a_hit_block_is_not_also_free():
    workload = jobs(
        "A(8,1) B(5,4)@1 C(12,1)@2",
        A={"token_ids": tuple(range(8))},
        C={"token_ids": tuple(range(12))},
    )
    assert run(FCFS(), workload, N=4, cache=True).schedule == "A8 | B5 | B1 | B1 | B1 | C4"


@pytest.mark.parametrize(
    "policy",
    [
        ChunkedPrefill(token_budget=5),
        ChunkedPrefill(token_budget=5, preemption="swap"),
        SRPT(predictor="oracle", max_batch_size=1),
    ],
)
def test_abort_at_every_moment(policy):
    """Queued, mid-prompt, decoding, preempted, swapped, paused, in a step, and after the end."""
    statuses = set()
    for half_steps in range(50):
        workload = jobs(
            "A(4,8) B(6,8) C(1,1)@3",
            B={"cancel_after_ns": half_steps * STEP_NS // 2},
            A={"cancel_after_ns": 20 * STEP_NS - half_steps * STEP_NS // 3},
        )
        ended = by_id(run(policy, workload, N=4, swap_blocks=4).record)
        statuses.add(ended["B"].status)
        assert ended["C"].status == "finished"
    assert statuses == {"aborted", "finished"}


def test_an_aborted_id_is_free_at_once_and_its_blocks_only_after_the_step():
    driver = SimpleNamespace(
        wake=lambda *_: None, catch_up=lambda *_: None, frontend_ns=lambda job: 0
    )
    limits = Limits(blocks=4, block_size=4)
    cluster = Cluster(Fleet([FCFS()]), limits, ConstantCost(seconds=1), driver)
    (scheduler,) = cluster.schedulers
    first = cluster.add(Job("x", 8, 5), 0)
    with pytest.raises(InputError, match="already in use"):
        cluster.add(Job("x", 1, 1), 0)
    scheduler.schedule(0)
    cluster.abort("x", 1)
    cluster.abort("x", 1)
    second = cluster.add(Job("x", 1, 1), 1)
    assert scheduler.load().free_kv_tokens == 8
    cluster.dispatch(scheduler.commit(2), 2)
    cluster.dispatch(scheduler.schedule(2), 2)
    cluster.dispatch(scheduler.commit(3), 3)
    assert cluster.take_ended() == [first, second]
    assert (first.status, second.status) == ("aborted", "finished")
    assert scheduler.load().free_kv_tokens == 16


@pytest.mark.parametrize("length, hit, computed", [(8, 4, 4), (9, 8, 1), (4, 0, 4)])
def test_the_last_token_is_always_computed(length, hit, computed):
    outcome = run(FCFS(), prompts(range(length), range(length)), cache=True)
    assert (by_id(outcome.record)["B"].cached_tokens, outcome.schedule) == (
        hit,
        f"A{length} | B{computed}",
    )


def test_a_grant_taken_back_returns_its_budget_and_publishes_nothing():
    same = tuple(range(16))
    workload = jobs(
        "L(16,1) H(16,1)@1", L={"priority": 1, "token_ids": same}, H={"token_ids": same}
    )
    outcome = run(
        Priority(max_batch_size=1, token_budget=8, chunk_prefill=True), workload, cache=True
    )
    assert outcome.schedule == "L8 | H8 !L | L4"
    assert by_id(outcome.record)["H"].cached_tokens == 8  # not the 16 that L was about to have


def test_hashes_are_chained_and_an_overwritten_block_hits_nothing():
    chained = prompts([1, 2, 5, 6, 9], [3, 4, 7, 8, 9], [3, 4, 5, 6, 9])
    assert by_id(run(FCFS(), chained, K=2, cache=True).record)["C"].cached_tokens == 2
    overwritten = prompts([1, 2, 5, 6, 9], [3, 4, 7, 8, 9], [1, 2, 5, 6, 9])
    assert by_id(run(FCFS(), overwritten, K=2, N=3, cache=True).record)["C"].cached_tokens == 0


def test_a_prefix_is_evicted_tail_first():
    workload = prompts([1, 2, 3, 4, 5, 6], [7, 8], [1, 2, 3, 4, 5, 6])
    assert by_id(run(FCFS(), workload, K=2, N=3, cache=True).record)["C"].cached_tokens == 4


def test_a_resumed_requests_own_blocks_are_not_cache_hits():
    resumed = by_id(run(FCFS(token_budget=16), "A(4,8) B(4,8)", N=4, cache=True).record)["B"]
    assert (resumed.cached_tokens, resumed.reused_tokens) == (0, 4)


@pytest.mark.parametrize("ageing", [0.0, 50.0])
def test_equal_priorities_never_displace_each_other(ageing):
    assert (
        "!"
        not in run(
            Priority(max_batch_size=1, ageing_per_s=ageing), "A(2,5) B(2,5)@1 C(2,5)@2"
        ).schedule
    )


@pytest.mark.parametrize(
    "starving, ageing, bound_steps",
    [
        (
            SJF(predictor="oracle"),
            {"ageing_per_s": 100.0},
            20,
        ),  # 19 steps longer, at one step for each step waited
        (Priority(), {"ageing_per_s": 10.0}, 11),  # one level, at a tenth of a level for each step
        (
            MLFQ(starvation_s=None),
            {"starvation_s": 0.1},
            16,
        ),  # promoted after 10 steps, at the next of the checks every 5
    ],
)
def test_ageing_bounds_the_wait(starving, ageing, bound_steps):
    shorts = [Job(f"s{step}", 1, 1, step * STEP_NS, token_ids=(0,)) for step in range(60)]
    workload = [shorts[0], jobs("L(30,20)")[0].replace(priority=1), *shorts[1:]]

    def wait_steps(**settings):
        vars(starving).update(max_batch_size=1, **settings)
        return by_id(run(starving, workload, N=50).record)["L"].scheduled_ns // STEP_NS

    assert wait_steps() == 60
    assert wait_steps(**ageing) <= bound_steps


def test_a_request_aborted_in_the_front_end_no_longer_fills_the_queue():
    scheduler = Scheduler(FCFS(), Limits(blocks=4, max_queue=1), ConstantCost(seconds=1))
    first = Sequence(Job("A", 1, 1), order=0, received_ns=0, known=1)
    scheduler.add(first, now=0, frontend_ns=100)
    scheduler.abort(first, now=1)
    assert scheduler.schedule(now=1).ended == [first]
    assert scheduler.load().waiting == 0
    assert scheduler.add(Sequence(Job("B", 1, 1), 1, received_ns=2, known=1), now=2).ended == []


def test_an_empty_request_is_an_error():
    with pytest.raises(InputError, match="at least one token"):
        run(Sequential(), [Job("A", 1, 0)])


def test_a_block_can_be_hit_in_the_step_that_writes_it():
    burst = [Job(name, 9, 1, token_ids=(*range(8), n)) for n, name in enumerate("ABC")]
    assert run(FCFS(), burst, cache=True).schedule == "A9 B1 C1"


@pytest.mark.parametrize("preemption", ["recompute", "swap"])
def test_neither_side_of_a_hit_on_unwritten_kv_is_displaced(preemption):
    class LastInLine(Policy):
        def displace(self, request, now):
            return self.replica.running if request.id == "C" and now == 0 else []

    workload = [Job(name, 9, 1, token_ids=(*range(8), n)) for n, name in enumerate("ABC")]
    policy = LastInLine(max_batch_size=2, preemption=preemption)
    assert run(policy, workload, cache=True, swap_blocks=9).schedule == "A9 B1 | C1"


def test_a_block_that_was_written_twice_is_found_while_either_copy_lasts():
    """B must run its last token, so it writes its second block again, over the first copy."""
    workload = prompts(range(32), range(32), range(40), output=2)
    record = run(FCFS(), workload, K=16, N=3, cache=True).record
    assert [sequence.cached_tokens for sequence in record.sequences] == [0, 16, 32]


@pytest.mark.parametrize("shortcut", [True, False])
def test_a_head_that_lacks_budget_starts_once_its_cached_prefix_is_evicted(shortcut):
    """H owes the whole budget, so it waits for D. Owing more, it may run as the only prefill."""
    workload = jobs(
        "A(16,1) J(16,1)@1 D(1,20)@2 H(20,1)@3",
        A={"token_ids": tuple(range(16))},
        H={"token_ids": tuple(range(20))},
    )
    limits = Limits(blocks=9, block_size=4)
    timing = ConstantCost(seconds=0.01)
    record = simulate(Workload(workload), FCFS(token_budget=4), limits, timing, shortcut=shortcut)
    table = Results(record, Workload(workload)).requests
    assert (table["scheduled_s"][-1], table["cached_tokens"][-1]) == (0.06, 12)


def test_a_block_that_caches_nothing_is_reused_before_one_that_does():
    """B's half-full block was freed after A's full one, and C still takes B's."""
    workload = prompts([1, 2], [3], [4], [1, 2, 5])
    assert by_id(run(FCFS(), workload, K=2, N=2, cache=True).record)["D"].cached_tokens == 2


@pytest.mark.parametrize("output, blocks, schedule", [(5, 6, "A2 B2"), (20, 6, "A2")])
def test_a_padded_batch_that_is_sized_by_true_lengths_says_so(output, blocks, schedule):
    outcome = run(Static(), f"A(2,3) B(2,{output})", N=blocks, context_tokens=24)
    assert outcome.schedule.split(" | ")[0] == schedule
    assert outcome.record.used_oracle


def test_a_padded_batch_that_fits_whatever_the_lengths_uses_no_oracle():
    assert not run(Static(), "A(2,3) B(2,20)", N=12, context_tokens=24).record.used_oracle


def test_mlfq_swaps_and_promotes_as_fastserve_does():
    assert (MLFQ.preemption, MLFQ.starvation_s) == ("swap", 3.0)
    outcome = run(MLFQ(), "A(4,8) B(4,8)", N=4, swap_blocks=4)
    assert {absence.how for absence in outcome.record.absences} == {"swapped"}
