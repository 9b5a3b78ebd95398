import tracemalloc

import numpy as np
import pytest

from research import InputError
from research.workloads.job import Tier
from research.workloads.settings import Synthetic
from research.workloads.shaping import shape_workload
from research.workloads.synthetic import generate


def make(seed=0, tiers=(Tier(),), context=10**6, **settings):
    defaults = {"requests": 20_000, "prompt_tokens": 100, "output_tokens": 10}
    traffic = Synthetic(**defaults | settings)
    jobs = generate(traffic, seed)
    workload = shape_workload(
        jobs, traffic, seed=seed, tiers=tiers, context_tokens=context, timed=False, source=""
    )
    return workload.jobs


def gaps(jobs):
    return np.diff([job.arrival_ns for job in jobs]) / 1e9


@pytest.mark.parametrize(
    "arrivals, variation", [(None, 1), ("poisson", 1), ("gamma", 2), ("uniform", 0)]
)
def test_arrivals_have_their_rate_and_burstiness(arrivals, variation):
    between = gaps(make(rate=5.0, arrivals=arrivals))
    assert between.mean() == pytest.approx(0.2, rel=0.05)
    assert between.std() / between.mean() == pytest.approx(variation, abs=0.08)


def test_a_job_cannot_be_changed():
    (job,) = make(requests=1)
    with pytest.raises(AttributeError):
        job.prompt_tokens = 1


def test_a_ramp_is_linear_in_time():
    between = gaps(make(rate=2.0, end_rate=10.0, arrivals="uniform"))
    halfway = np.searchsorted(between.cumsum(), between.sum() / 2)
    assert 1 / between[[0, halfway, -1]] == pytest.approx([2, 6, 10], rel=1e-3)


def test_lengths_have_their_shape():
    spread = [job.prompt_tokens for job in make(length_spread=0.1)]
    assert (min(spread), max(spread)) == (90, 110)
    lognormal = np.log([job.prompt_tokens for job in make(prompt_sigma=0.5)])
    assert (lognormal.mean(), lognormal.std()) == pytest.approx((np.log(100), 0.5), abs=0.02)
    is_long = [job.output_tokens == 100 for job in make(long_share=0.2)]
    assert np.mean(is_long) == pytest.approx(0.2, abs=0.01)


def test_changing_one_thing_changes_nothing_else():
    def lengths(**settings):
        return [job.prompt_tokens for job in make(prompt_sigma=1.0, **settings)][:50]

    other_traffic = lengths(requests=99, rate=7.0, tenants={"a": 1, "b": 1})
    assert lengths(requests=50, rate=1.0) == other_traffic
    assert lengths(seed=1) != other_traffic


def test_tiers_and_tenants_get_their_shares():
    jobs = make(
        tiers=[Tier(name="a", share=1), Tier(name="b", share=3, priority=2)],
        tenants={"x": 9, "y": 1},
    )
    assert np.mean([job.priority == 2 for job in jobs]) == pytest.approx(0.75, abs=0.02)
    assert np.mean([job.tenant == "y" for job in jobs]) == pytest.approx(0.1, abs=0.01)


def test_clipping_is_opt_in_and_scaling_keeps_the_ratio():
    def lengths(**settings):
        (job,) = make(requests=1, context=50, **settings)
        return job.prompt_tokens, job.output_tokens

    assert lengths() == (100, 10)
    assert lengths(clip=True) == (40, 10)
    assert lengths(length_scale=0.1) == (10, 1)


def test_a_turns_prompt_is_the_conversation_so_far_and_its_hashes_say_so():
    jobs = make(requests=4, turns=3, system_prompt_tokens=40)
    assert [job.prompt_tokens for job in jobs] == [140, 250, 360, 140]
    first, second, _, other = (list(job.hashes.values) for job in jobs)
    assert second[: len(first)] == first
    assert other[:2] == first[:2]  # the system prompt's whole blocks
    assert other[2] != first[2]


def test_a_long_shared_prefix_takes_no_memory_for_each_request():
    tracemalloc.start()
    jobs = make(requests=500, turns=10, system_prompt_tokens=100_000)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes / len(jobs) < 5_000  # a tuple of one job's hashes would take 50,000


def test_too_many_tenants_are_refused(monkeypatch):
    monkeypatch.setattr("research.workloads.shaping.MAX_TENANTS", 2)
    with pytest.raises(InputError, match="3 tenants, and the limit is 2"):
        make(requests=99, tenants={"a": 1, "b": 1, "c": 1})
