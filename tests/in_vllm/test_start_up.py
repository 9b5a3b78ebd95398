"""What is refused as vLLM starts, and what gets a warning."""

import json
from pathlib import Path

import pytest
from vllm.v1.core.sched.scheduler import Scheduler as Stock

from engines.vllm.options import Options
from experiments.config.compose import compose_setup
from experiments.config.gpus import build_gpu, gpu_section
from research import Policy, Shape
from research.errors import HeadwayError, InputError
from research.models.reading import read_model
from simulator.cost.profile import SHIPPED, Profile
from simulator.cost.step import CostModel
from tests.in_vllm.rig import MODEL, Server, preset


class FailsToStart(Policy):
    def start(self):
        raise KeyError("table")


@pytest.mark.parametrize(
    ("policy", "keywords", "message"),
    [
        (preset("Static"), {}, "policy.padded"),
        (preset("Dynamic"), {}, "policy.padded"),
        (preset("Continuum"), {}, r"retain\(\)"),
        (preset("MLFQ"), {}, "policy.preemption is swap"),
        (preset("FCFS", preemption="auto"), {}, "policy.preemption is auto"),
        (preset("FCFS", preemption="drop"), {}, "policy.preemption is drop"),
        (preset("EDF"), {}, "add a profile"),
        (preset("FCFS"), {"max_num_batched_tokens": 2048}, "token_budget is 8192.*only 2048"),
        (preset("FCFS"), {"max_num_seqs": 64}, "max_batch_size is 128.*--max-num-seqs"),
        (preset("SRPT"), {"max_num_seqs": 128}, "pause_displaced.*--max-num-seqs"),
        (preset("VLLM"), {"enable_chunked_prefill": False}, "--enable-chunked-prefill"),
        (preset("FCFS", plan_ahead=True), {}, "needs --async-scheduling"),
        (preset("FCFS", plan_ahead=False), {"async_scheduling": True}, "--no-async-scheduling"),
        (preset("Static", preemption="swap"), {}, "policy.padded.*; policy.preemption"),
        (preset("FCFS", token_bugdet=9), {}, "did you mean policy.token_budget"),
        (preset("FCFS", token_budget="9"), {}, "policy.token_budget must be a whole number"),
        (preset("Nothing"), {}, "cannot load research.policies.Nothing"),
        ({"max_batch_size": 4}, {}, "policy._target_ must be module.Class"),
        ("sjf", {}, "must be a mapping that names a class"),
        ({"_target_": FailsToStart}, {}, r"start\(\) raised KeyError"),
        (preset("FCFS"), {"options": {"profile": "h1000"}}, "^profile: h1000 is neither"),
        (preset("FCFS"), {"options": {"slo": {"ttft_s": -1}}}, "slo.ttft_s must be"),
        (preset("FCFS"), {"options": {"tiers": {"a": {"tft_s": 1}}}}, "tiers.a.ttft_s?"),
        (None, {"scheduler_cls": "engines.vllm.Scheduler"}, "needs a policy"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(policy, keywords, message):
    with pytest.raises(HeadwayError, match=message):
        Server(policy, **keywords)


@pytest.mark.parametrize("name", ["pause_state", "_preempt_request"])
def test_a_vllm_that_lacks_something_is_refused(name, monkeypatch):
    for base in Stock.__mro__:
        if name in vars(base):
            monkeypatch.delattr(base, name)
    with pytest.raises(InputError, match=f"vLLM 0.* has no {name}"):
        Server(preset("FCFS"))


def test_a_vllm_that_would_ignore_the_grants_is_refused(monkeypatch):
    monkeypatch.setattr(Stock, "schedule", lambda self: None)
    with pytest.raises(InputError, match="no use of _mamba_block_aligned_split in schedule"):
        Server(preset("FCFS"))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"options": {"profle": "h100"}}, "profle is not one of its keys"),
        ({"async_scheduling": True}, "set policy.plan_ahead=True"),
        ({"max_model_len": 9000}, "vLLM cuts any that is longer"),
        ({"scheduling_policy": "priority"}, "--scheduling-policy"),
        ({"long_prefill_token_threshold": 64}, "--long-prefill-token-threshold"),
        ({"options": {"tiers": {"gold": {"priority": -1}}}}, "tiers.gold.priority has no effect"),
        ({"options": {"slo": {"ttft": 1}}}, "and in slo, ttft_s"),
    ],
)
def test_what_differs_from_a_simulation_gets_a_warning(keywords, message, log):
    Server(preset("FCFS"), **keywords)
    (warning,) = log()
    assert message in warning


def test_the_defaults_are_a_simulations():
    options = Options.read({"policy": preset("FCFS")})
    simulated = compose_setup([]).settings
    assert (options.tiers, options.seed) == (simulated.tiers, simulated.seed)


def test_a_stored_runs_policy_section_starts_without_a_warning(log):
    Server(preset("VLLM", plan_ahead=None, order=None), async_scheduling=True)
    assert log() == []


def test_a_setting_that_the_policy_ignores_gets_a_warning_unless_it_is_the_default(log):
    Server(preset("SJF", predictor_noise=0.5))
    assert log() == []
    Server(preset("SJF", predictor_noise=2))
    assert log() == ["Headway: policy.predictor_noise has no effect on SJF"]


@pytest.mark.parametrize("profile", ["h100", str(SHIPPED / "h100.json")])
@pytest.mark.parametrize("gpus", [1, 4])
def test_a_profile_gives_the_simulators_costs(profile, gpus):
    server = Server(preset("EDF"), options={"profile": profile}, tensor_parallel_size=gpus)
    gpu = build_gpu(gpu_section("h100") | {"tensor_parallel": gpus})
    model = read_model(json.loads(Path(MODEL, "config.json").read_text()))
    simulated = CostModel(Profile.load("h100"), gpu, model)
    costs = server.scheduler._bridge._options.policy.replica.costs
    for shape in [Shape([(2000, 0)], logits=1), Shape([], 64, 64_000, 1000, 64)]:
        assert costs.step_s(shape) == simulated.step_s(shape)
