"""A policy makes the same decisions in vLLM as in the simulator."""

import json
from dataclasses import replace

import pytest

from engines.vllm import bridge
from research import policies
from research.checking.harness import STEP_NS
from research.core import Limits
from research.results.tables import Results
from research.workloads.client import Workload
from research.workloads.job import DEFAULT_TIER
from simulator.actors import simulate
from simulator.cost.step import ConstantCost
from tests.in_vllm.rig import BLOCK_SIZE, CONTEXT, Server, expected_output, preset, traffic
from tests.research.test_vllm_schedules import FILES, case_of, outcomes, policy_of

REFUSED = {"Static", "Dynamic", "Continuum"}
ACCEPTED = sorted(set(policies.__all__) - REFUSED)
STEP = ConstantCost(seconds=STEP_NS / 1e9)
SLO = {"ttft_s": 0.2, "tpot_s": 0.012}
TIGHT_BLOCKS = 48


def small(name):
    """Settings under which the cap and the budget both bind."""
    policy = getattr(policies, name)
    cap = min(policy.max_batch_size, 10)
    budget = 96 if policy.chunk_prefill else 256
    return {"max_batch_size": cap, "token_budget": budget, "preemption": "recompute"}


def compare(name, jobs, blocks, is_async):
    """Returns the share of requests whose first and last tokens come in the simulator's steps."""
    settings = small(name)
    options = {"profile": "h100", "slo": SLO}
    server = Server(
        preset(name, **settings), blocks=blocks, options=options, async_scheduling=is_async
    )
    answers = server.run(jobs)
    assert server.scheduler._bridge is not None

    workload = Workload([job.replace(tier=replace(DEFAULT_TIER, **SLO)) for job in jobs])
    policy = getattr(policies, name)(**settings, plan_ahead=is_async)
    limits = Limits(blocks=blocks, block_size=BLOCK_SIZE, context_tokens=CONTEXT)
    simulated = outcomes(Results(simulate(workload, policy, limits, STEP), workload))
    same = 0
    for job in jobs:
        answer = answers[job.id]
        assert answer.tokens == expected_output(job)
        steps = simulated[job.id]
        same += (answer.first_token, answer.finish) == (steps["first_token"], steps["finish"])
    return same / len(jobs)


@pytest.fixture(autouse=True)
def constant_costs(monkeypatch):
    monkeypatch.setattr(bridge, "costs_of", lambda profile, config: STEP)


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("blocks", [4096, TIGHT_BLOCKS], ids=["ample", "tight"])
@pytest.mark.parametrize("name", ACCEPTED)
def test_every_preset_gives_the_simulators_steps(name, blocks, is_async):
    assert compare(name, traffic(seed=1, count=60, shared=0.5), blocks, is_async) == 1


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_policy_vllm_gives_the_recorded_steps_of_vllm_alone(path):
    recorded = json.loads(path.read_text())
    case = case_of(recorded)
    jobs = [job.replace(max_tokens=job.output_tokens) for job in case.jobs]
    policy = policy_of(recorded)
    server = Server(
        preset("VLLM", **vars(policy)),
        blocks=case.limits.blocks,
        block_size=case.limits.block_size,
        max_model_len=min(case.limits.kv_tokens, 2**17),
        max_num_batched_tokens=2**15,
        async_scheduling=policy.plan_ahead,
    )
    server.run(jobs)
    assert server.batches == [[start, grants, set(ids)] for start, grants, ids in recorded["steps"]]
