"""Two steps in flight: what the scheduler returns, and when seats and blocks come back."""

import pytest

from research.checking.harness import STEP_NS
from research.core import Limits, Sample, Scheduler, Sequence
from research.policies import FCFS, VLLM, Priority, Static
from research.results.tables import Results
from research.workloads.client import Workload
from research.workloads.job import Job
from tests.research.support import TEN_MS
from tests.support import PREEMPTIONS, by_id, jobs, run

BLOCK = 4


def started(*lengths, blocks=8, **settings):
    """A scheduler with two steps in flight, those steps, and its requests of (prompt, output)."""
    limits = Limits(blocks=blocks, block_size=BLOCK)
    scheduler = Scheduler(FCFS(plan_ahead=True, **settings), limits, TEN_MS)
    sequences = []
    for order, (prompt, output) in enumerate(lengths):
        sequences.append(Sequence(Job(str(order), prompt, output), order, 0, known=prompt))
        scheduler.add(sequences[-1], 0)
    steps = [scheduler.schedule(0).step, scheduler.schedule(0).step]
    return scheduler, steps, sequences


def free_blocks(scheduler):
    return scheduler.load().free_kv_tokens // BLOCK


def test_the_second_step_computes_the_token_that_the_first_will_sample():
    scheduler, (first, second), (a,) = started((4, 3))
    assert scheduler.steps_in_flight == scheduler.max_in_flight == 2
    assert (first.grants[a].tokens, first.grants[a].from_placeholder) == (4, False)
    assert (second.grants[a].start, second.grants[a].from_placeholder) == (4, True)
    assert a.emitted == 0

    scheduler.commit(1)
    assert scheduler.steps_in_flight == 1
    assert (a.emitted, second.start_ns) == (1, 1)


def test_an_early_stop_ends_at_once_and_frees_its_blocks_after_the_wasted_step():
    scheduler, _, (a,) = started((4, 9))
    assert scheduler.commit(1, {a: Sample(stopped=True)}).ended == [a]
    assert (scheduler.load().running, free_blocks(scheduler)) == (0, 6)
    assert scheduler.schedule(1).step is None

    assert scheduler.commit(2).ended == []
    assert (a.status, a.emitted) == ("finished", 1)
    assert free_blocks(scheduler) == 8


def test_an_abort_frees_its_blocks_after_the_step_in_flight():
    scheduler, _, (a,) = started((4, 9))
    scheduler.abort(a, 0)
    scheduler.commit(1)
    assert scheduler.schedule(1).ended == [a]
    assert free_blocks(scheduler) == 6
    scheduler.commit(2)
    assert (a.status, a.emitted, free_blocks(scheduler)) == ("aborted", 1, 8)


def test_a_failure_abandons_the_steps_in_flight_and_holds_nothing():
    scheduler, _, sequences = started((4, 9), (4, 9), max_batch_size=1)
    assert scheduler.fail_all("the device is gone", 1).ended == sequences
    assert (scheduler.steps_in_flight, free_blocks(scheduler)) == (0, 8)


def test_a_seat_is_free_one_step_later():
    workload = "A(1,2) B(1,1) C(1,6)"
    assert run(FCFS(max_batch_size=2), workload).schedule.startswith("A1 B1 | A1 C1")
    ahead = run(FCFS(max_batch_size=2, plan_ahead=True), workload)
    assert ahead.schedule.startswith("A1 B1 | A1 | C1")


@pytest.mark.parametrize("preemption", PREEMPTIONS)
def test_a_victim_still_gets_its_token_in_flight_and_finishes_if_that_was_the_last(preemption):
    policy = FCFS(plan_ahead=True, preemption=preemption)
    outcome = run(policy, "A(4,2) B(4,1)", N=2, swap_blocks=2)
    victim = by_id(outcome.record)["B"]
    assert outcome.schedule == "A4 B4 | A1 !B"
    assert (victim.status, victim.ended_ns) == ("finished", STEP_NS)
    assert outcome.record.absences == []
    assert not any(step.copies for step in outcome.steps)


def test_a_move_that_was_planned_ahead_is_timed_from_the_start_of_its_step():
    workload = jobs("L(2,5) H(1,1)@1", L={"priority": 1})
    outcome = run(Priority(max_batch_size=1, plan_ahead=True), workload)
    assert outcome.schedule == "L2 | L1 | H1 !L | L4 | L1 | L1"
    results = Results(outcome.record, Workload(workload))
    assert results.requests["scheduled_s"].tolist() == [0, 0.02]
    assert [(each.from_ns, each.to_ns) for each in outcome.record.absences] == [
        (2 * STEP_NS, 3 * STEP_NS)
    ]
    assert next(results.steps())["planned_s"].tolist() == [0, 0, 0.01, 0.03, 0.03, 0.04]


def test_a_padded_batch_plans_ahead_but_the_next_waits_for_its_end():
    outcome = run(Static(max_batch_size=2, plan_ahead=True), "A(1,3) B(1,1) C(1,1)")
    assert outcome.schedule == "A1 B1 | A1 B0 | A1 B0 | C1"
    assert [step.planned_ns // STEP_NS for step in outcome.steps] == [0, 0, 1, 3]


def test_drafts_are_planned_one_step_at_a_time():
    steps = run(VLLM(), "A(4,12)", draft_tokens=2).steps
    assert any(grant.drafts for step in steps for grant in step.grants.values())
    assert all(step.planned_ns == step.start_ns for step in steps)
