"""The host's work in a step, and how much of it planning ahead hides."""

from dataclasses import replace

import pytest

from research import Shape
from simulator.cost.profile import Overheads, Profile
from simulator.cost.step import CostModel
from tests.experiments.support import simulate
from tests.simulator.support import gpu, kernels_only, model

DECODES = Shape((), 8, 8000, 1000, 8)
LAYER_GROUPS = 64  # Llama-3.1-8B has 32 of attention and 32 MLPs


def profile_with(**constants):
    return replace(Profile.load("h100"), overheads=Overheads(**constants))


def cost_with(**constants):
    return CostModel(profile_with(**constants), gpu(), model())


@pytest.mark.parametrize("host_s", [1e-3, 5e-2])
def test_planning_ahead_takes_the_longer_of_host_and_gpu_and_otherwise_they_add(host_s):
    kernels_s = kernels_only("h100").step_s(DECODES)
    cost = cost_with(host_s=host_s, host_row_s=1e-4)
    preparing_s = host_s + 8e-4
    assert cost.step_s(DECODES) == pytest.approx(kernels_s + preparing_s)
    assert cost.planning_ahead().step_s(DECODES) == pytest.approx(max(kernels_s, preparing_s))


def test_the_released_constants_add_even_when_planning_ahead():
    cost = cost_with(step_s=1e-3, row_s=1e-4).planning_ahead()
    assert cost.step_s(DECODES) == pytest.approx(kernels_only("h100").step_s(DECODES) + 1.8e-3)


def test_only_a_step_with_a_prompt_is_launched_layer_by_layer():
    cost = cost_with(launch_s=2e-3, graph_launch_s=1e-3)
    assert cost.step_s(Shape([(512, 0)], logits=1)) == pytest.approx(LAYER_GROUPS * 1e-3)
    assert cost.step_s(Shape([(513, 0)], logits=1)) == pytest.approx(LAYER_GROUPS * 2e-3)
    for shape in (DECODES, Shape([(16384, 0)], logits=1)):
        assert cost.step_s(shape) == kernels_only("h100").step_s(shape)


def test_full_load_slows_a_large_step_but_not_its_all_reduces():
    prompt = Shape([(4096, 0)], logits=1)
    loaded = profile_with(full_load_scale=1.5)

    def slowdown(ways, shape):
        step_s = CostModel(loaded, gpu(tensor_parallel=ways), model()).step_s(shape)
        return step_s / kernels_only("h100", tensor_parallel=ways).step_s(shape)

    assert slowdown(1, DECODES) == pytest.approx(1, abs=0.01)
    assert slowdown(1, prompt) == pytest.approx(1.5)
    assert 1.1 < slowdown(8, prompt) < 1.4


def test_a_run_of_decodes_that_outgrows_the_host_is_priced_as_its_steps_are():
    first_s = kernels_only("h100").step_s(DECODES)
    cost = cost_with(host_s=first_s * 1.02).planning_ahead()
    shapes = [Shape((), 8, 8000 + 8 * later, 1000 + later, 8) for later in range(2000)]
    expected_ns = [cost.step_s(shape) * 1e9 for shape in shapes]
    assert expected_ns[0] == expected_ns[10] < expected_ns[-1]
    assert list(cost.repeats_ns(DECODES, 2000)) == pytest.approx(expected_ns, abs=2)


def test_a_policy_that_plans_ahead_hides_the_host_in_a_whole_run(tmp_path):
    profile_with(host_s=2e-3).save(tmp_path / "profile.json")
    one_request = ["workload=fixed", "workload.requests=1"]
    tpot_s = {}
    for ahead in (True, False):
        server = [f"hardware.profile={tmp_path / 'profile.json'}", f"policy.plan_ahead={ahead}"]
        tpot_s[ahead] = simulate(*server, *one_request).summary["tpot_s"]["mean"]
    assert tpot_s[False] - tpot_s[True] == pytest.approx(2e-3, rel=1e-3)
