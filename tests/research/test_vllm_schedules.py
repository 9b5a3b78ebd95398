"""`policy=vllm` against the recorded decisions of vLLM 0.35's own scheduler.

Each file of `vllm_schedules/` is one run of its `Scheduler` or `AsyncScheduler` over a fake model.
Times count steps. `steps` lists `[start, {id: tokens}, [preempted ids]]`. A prompt is a list of
`[name, length]`, and segments of one name hold the same tokens.
"""

import json
from collections import defaultdict
from pathlib import Path

import pytest

from research.checking.harness import STEP_NS, Case, run_case
from research.core import Limits
from research.policies import VLLM
from research.results.tables import Results
from research.workloads.client import Workload
from research.workloads.job import Job
from simulator.actors import simulate
from simulator.cost.step import ConstantCost

FILES = sorted((Path(__file__).parent / "vllm_schedules").glob("*.json"))
SEGMENT_SPACING = 100_000  # between the token ids of two names


@pytest.fixture(params=FILES, ids=lambda path: path.stem)
def recorded(request):
    return json.loads(request.param.read_text())


def policy_of(recorded):
    settings = recorded["settings"]
    options = settings["options"]
    return VLLM(
        max_batch_size=settings["cap"],
        token_budget=settings["budget"],
        plan_ahead=settings["async"],
        order=options.get("policy", "fcfs"),
        long_prefill_token_threshold=options.get("long_prefill_token_threshold", 0),
    )


def case_of(recorded):
    first_ids = {}
    jobs = []
    for request in recorded["requests"]:
        token_ids = []
        for name, length in request["prompt"]:
            first = first_ids.setdefault(name, SEGMENT_SPACING * (len(first_ids) + 1))
            token_ids += range(first, first + length)
        job = Job(
            id=request["id"],
            prompt_tokens=len(token_ids),
            output_tokens=request["output"],
            arrival_ns=request["arrival"] * STEP_NS,
            priority=request["priority"],
            token_ids=tuple(token_ids),
        )
        jobs.append(job)
    settings = recorded["settings"]
    return Case(jobs, Limits(blocks=settings["blocks"], block_size=settings["block_size"]))


def in_steps(seconds, results):
    return round((seconds * 1e9 + results.origin_ns) / STEP_NS)


def outcomes(results):
    table = results.requests
    return {
        request_id: {
            "first_token": in_steps(table["first_token_s"][row], results),
            "finish": in_steps(table["finished_s"][row], results),
            "cached": table["cached_tokens"][row],
        }
        for row, request_id in enumerate(table["id"])
    }


def grants_by_start(results):
    grants = defaultdict(dict)
    timeline = next(results.timeline())
    for row, request in enumerate(timeline["request"]):
        start = in_steps(timeline["start_s"][row], results)
        for step in range(start, start + timeline["steps"][row]):
            grants[step][results.requests["id"][request]] = timeline["tokens"][row]
    return grants


def test_every_recording_is_here():
    assert len(FILES) == 24


def test_the_core_makes_vllms_decisions_at_every_step(recorded):
    case = case_of(recorded)
    run = run_case(policy_of(recorded), case)
    for step, (start, grants, preempted) in zip(run.steps, recorded["steps"], strict=True):
        ours = {sequence.job.id: grant.tokens for sequence, grant in step.grants.items()}
        victims = {sequence.job.id for sequence in step.preempted}  # vLLM reports a set
        assert (step.start_ns // STEP_NS, ours, victims) == (start, grants, set(preempted))
    assert outcomes(Results(run.record, Workload(case.jobs))) == recorded["results"]


def test_the_simulator_makes_them_too(recorded):
    case = case_of(recorded)
    workload = Workload(case.jobs)
    timing = ConstantCost(seconds=STEP_NS / 1e9)
    results = Results(simulate(workload, policy_of(recorded), case.limits, timing), workload)
    assert grants_by_start(results) == {start: grants for start, grants, _ in recorded["steps"]}
    assert outcomes(results) == recorded["results"]
