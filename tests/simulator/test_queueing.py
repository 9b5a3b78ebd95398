"""The simulator against queueing theory and published results."""

import random

import numpy as np
import pytest

from research import HeadwayError
from research.core import Limits
from research.policies import FCFS, SRPT, ChunkedPrefill, Fair, Sequential, Static
from research.results.metrics import summarize
from research.results.tables import Results
from research.workloads.client import Client, Workload
from research.workloads.job import Job
from research.workloads.settings import Synthetic
from research.workloads.synthetic import generate
from simulator.actors import simulate
from simulator.cost.step import ConstantCost
from simulator.speculation import Acceptance
from tests.simulator.support import h100

STEP = 10_000_000
AMPLE = Limits(blocks=10**6)


def run(jobs, policy, limits=AMPLE, concurrency=None, timing=None, **options):
    workload = Workload(jobs, concurrency)
    return Results(
        simulate(workload, policy, limits, timing or ConstantCost(seconds=0.01), **options),
        workload,
    )


def poisson(count, rate, grid=1):
    rng = random.Random(0)
    times = np.cumsum(
        [0] + [round(rng.expovariate(rate) * 1e9 / grid) * grid for _ in range(count - 1)]
    ).tolist()
    return [Job(str(n), rng.randint(1, 500), rng.randint(1, 40), at) for n, at in enumerate(times)]


def test_one_seat_follows_lindleys_recursion_exactly():
    jobs = poisson(3000, 4.4)
    waits = [0]
    for before, job in zip(jobs, jobs[1:], strict=False):  # noqa: RUF007
        waits.append(
            max(0, waits[-1] + before.output_tokens * STEP - (job.arrival_ns - before.arrival_ns))
        )
    assert (run(jobs, Sequential()).requests["queue_s"] == np.array(waits) / 1e9).all()


def test_one_seat_under_srpt_is_the_textbook_queue():
    jobs = poisson(300, 4.4, grid=STEP)
    jobs = [job.replace(prompt_tokens=1) for job in jobs]
    left, finished, now = {n: job.output_tokens for n, job in enumerate(jobs)}, {}, 0
    while left:
        if ready := [n for n in left if jobs[n].arrival_ns <= now]:
            left[shortest := min(ready, key=left.get)] -= 1
            if not left[shortest]:
                finished[shortest] = now + STEP
                del left[shortest]
        now += STEP
    ours = run(jobs, SRPT(predictor="oracle", max_batch_size=1)).requests["finished_s"]
    assert sorted(ours) == sorted(np.array(list(finished.values())) / 1e9)


@pytest.mark.parametrize("policy", [ChunkedPrefill(max_batch_size=6), FCFS(preemption="swap")])
def test_littles_law(policy):
    """Requests in the system, summed over steps, equal their times in it."""
    results = run(poisson(500, 20, grid=STEP), policy, Limits(blocks=120, swap_blocks=50))
    steps = next(results.steps())
    assert (steps["running"] + steps["waiting"]) @ (
        steps["end_s"] - steps["start_s"]
    ) == pytest.approx(results.requests["e2e_s"].sum())
    assert steps["waiting"].max() > 3


def test_an_idle_replica_starts_at_the_arrival_and_a_busy_one_sees_an_arrival_at_a_steps_start():
    jobs = [Job("a", 1, 9, 5), Job("on_time", 1, 1, 5 + 3 * STEP), Job("late", 1, 1, 6 + 3 * STEP)]
    assert (run(jobs, FCFS()).requests["scheduled_s"] * 1e9).round().tolist() == [
        0,
        3 * STEP,
        4 * STEP,
    ]


@pytest.mark.parametrize("policy", [FCFS(), Static(max_batch_size=8)])
def test_closed_loop_clients_send_again_at_once(policy):
    table = run([Job(str(n), 5, 4) for n in range(9)], policy, concurrency=3).requests
    assert table["arrival_s"].tolist() == [0.0] * 3 + [0.04] * 3 + [0.08] * 3
    assert not table["queue_s"].any()


@pytest.mark.parametrize(
    "policy, ratio, fairness",
    [(FCFS(max_batch_size=4), 2.0, 0.9), (Fair(max_batch_size=4), 1.0, 1.0)],
)
def test_two_backlogged_tenants(policy, ratio, fairness):
    jobs = [
        Job(f"{name}{n}", 256, 256, int(n / rate * 1e9), tenant=name)
        for name, rate in (("a", 1.5), ("b", 3.0))
        for n in range(int(200 * rate))
    ]
    results = run(jobs, policy)
    done = results.requests["tenant"][results.requests["finished_s"] < 200]
    assert (done == "b").sum() / (done == "a").sum() == pytest.approx(ratio, rel=0.05)
    assert summarize(results)["fairness"] == pytest.approx(fairness, abs=0.01)


def test_a_returning_tenant_cannot_spend_what_it_saved():
    jobs = [
        Job(f"{name}{n}", 10, 10, start * STEP, tenant=name)
        for name, start in (("a", 0), ("b", 300))
        for n in range(60)
    ]
    table = run(jobs, Fair(max_batch_size=1)).requests
    assert (
        table["tenant"][(table["scheduled_s"] >= 3) & (table["scheduled_s"] < 5)] == "a"
    ).sum() == 10


def test_speculation_yields_the_expected_tokens_a_step():
    results = run(
        [Job("a", 1, 100_000)],
        FCFS(),
        Limits(blocks=10**4, draft_tokens=4),
        acceptance=Acceptance(0.8, seed=0),
    )
    assert 100_000 / results.record.steps == pytest.approx(3.3616, rel=0.01)


def test_padding_and_swapping_cost_time():
    def duration(jobs, policy, limits=AMPLE):
        return run(jobs, policy, limits, timing=h100()).plan_durations_ns().sum()

    uneven, even = ([Job("a", 4000, 1), Job("b", prompt, 1)] for prompt in (4000 - 3000, 4000))
    assert duration(uneven, Static()) == duration(even, Static()) > 1.4 * duration(uneven, FCFS())
    steps = next(
        run(
            [Job(name, 1600, 300) for name in "ab"],
            FCFS(preemption="swap"),
            Limits(blocks=220, swap_blocks=200, prefix_cache=False),
            timing=h100(),
        ).steps()
    )
    (swap,), seconds = (
        np.flatnonzero(steps["swapped_out_blocks"]),
        steps["end_s"] - steps["start_s"],
    )
    assert seconds[swap] - seconds[swap + 1] == pytest.approx(110 * 16 * 131_072 / 64e9, rel=1e-3)


def test_a_turn_arrives_after_the_last_one_and_reuses_it():
    jobs = generate(
        Synthetic(
            requests=4,
            prompt_tokens=20,
            output_tokens=30,
            turns=2,
            think_s=1.0,
            system_prompt_tokens=64,
        ),
        0,
    )
    table = run(jobs, Sequential()).requests
    assert table["arrival_s"][[1, 3]] == pytest.approx(table["finished_s"][[0, 2]] + 1)
    assert table["cached_tokens"].tolist() == [0, 112, 64, 112]


def test_running_out_of_events_is_an_error(monkeypatch):
    monkeypatch.setattr(Client, "next_ns", lambda self: 2**63 - 1)
    with pytest.raises(HeadwayError, match="ran out of events"):
        run([Job("a", 1, 1)], FCFS())


@pytest.mark.parametrize("rate, overloaded", [(3.5, False), (5.5, True)])
def test_overload_is_flagged(rate, overloaded):
    """Capacity is 1 / 0.205 s, or 4.9 requests/s."""
    assert (
        summarize(run(poisson(2000, rate), Sequential()), open_loop=True)["overloaded"]
        == overloaded
    )
