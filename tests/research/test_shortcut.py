"""A policy cannot tell the shortcut from step-by-step mode, and the work follows what changes."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from research import Policy
from research.checking.harness import STEP_NS, Case
from research.cluster.cluster import Fleet
from research.core import Limits
from research.policies import EDF, FCFS, ChunkedPrefill, Fair, Priority
from research.results.tables import Results
from research.routers import Prefix
from research.workloads.client import Workload
from research.workloads.job import BlockHashes, Job, Tier
from simulator.actors import simulate
from simulator.link import Links
from tests.research.support import (
    CASES_FACTOR,
    TEN_MS,
    both_pipelines,
    count_lines,
    readers,
    tables,
    with_windows_and_states,
)
from tests.simulator.support import h100


class Diarist(Policy):
    """Writes down all that each hook is asked and can see. Its answers depend on all before."""

    diary = None  # one for all replicas, so that it shows the order of their calls too
    whim = 0.0  # the chance of an unusual answer

    def start(self):
        self._random = random.Random(0)

    def write(self, hook, now, *told):
        replica = self.replica
        running = [(each.id, each.known_tokens, each.owed_tokens) for each in replica.running]
        queue = [
            (replica.cached_tokens(each), replica.has_room_for(each)) for each in replica.queue
        ]
        seen = (running, queue, replica.free_kv_tokens, replica.expects_arrivals)
        self.diary.append((hook, now, told, seen))
        return self._random.random() < self.whim

    def rank(self, request, now):
        return self._random.randrange(3)

    def retain(self, request, now):
        return 0.05 * request.priority


def on_step(self, batch, duration_s, now):
    rows = [(request.id, computed, emitted) for request, computed, emitted in batch]
    if self.write("on_step", now, rows, duration_s):
        self.token_budget = self._random.choice([2, 6, 40])
        self.max_batch_size = self._random.choice([2, 8])
        for request in self.replica.queue:
            self.replica.rerank(request)
    self.log("rows", len(batch))
    batch.clear()  # which must not change the next step's


def budget(self, now):
    if self.write("budget", now):
        return self._random.randint(1, self.token_budget)
    return self.token_budget


def chunk(self, request, left, now):
    if self.write("chunk", now, request.id, left):
        self.token_budget = self._random.choice([2, 6, 40])
        return self._random.randint(1, 9)
    return [2, request.owed_tokens][request.prompt_tokens % 2]


def sit_out(self, now):
    return self.replica.running[1:2] if self.write("sit_out", now) else []


def shed(self, now):
    return self.replica.queue[3:4] if self.write("shed", now) else []


def admit(self, heads, now):
    return None if self.write("admit", now) and self.replica.running else heads[0]


HOOKS = [on_step, budget, chunk, sit_out, shed]


def long_case(rng):
    """Prompts and outputs that are long enough for steps to repeat, in a pool that is too small."""
    documents = [[rng.randrange(3) for _ in range(60)] for _ in range(3)]
    jobs = readers(
        rng, documents, count=10, most_output=40, last_half_step=200, cancel_after_steps=20
    )
    size = rng.choice([1, 2, 4])
    limits = Limits(
        blocks=rng.randint(100, 200) // size,
        block_size=size,
        swap_blocks=100,
        host_cache_blocks=rng.choice([0, 10, 200]),
        draft_tokens=rng.choice([0] * 7 + [2]),
    )
    settings = {
        "token_budget": 40,
        "chunk_prefill": rng.random() < 0.8,
        "preemption": rng.choice(["swap", "recompute"]),
    }
    case = Case(jobs, limits, settings)
    if rng.random() < 0.25:
        case = with_windows_and_states(case, rng)
    return replace(case, settings=settings | {"token_budget": rng.choice([6, 40])})


@both_pipelines
@pytest.mark.parametrize("hook", HOOKS, ids=lambda hook: hook.__name__)
def test_hooks_are_called_as_in_step_by_step_mode_and_see_the_same(hook, plan_ahead):
    seen = Counter()
    for index in range(50 * CASES_FACTOR):
        rng = random.Random(f"{hook.__name__} {index}")
        case = long_case(rng)
        hooks = {each.__name__: each for each in [hook, *rng.sample(HOOKS, rng.choice([0, 0, 2]))]}
        if index % 3 == 0:
            hooks["admit"] = admit
        hooks["whim"] = rng.choice([0.0, 0.03, 0.3])
        replicas, prefill = rng.choice([(1, 0), (1, 0), (2, 0), (2, 1)])
        timing = rng.choice([TEN_MS, h100()])
        workload = Workload(case.jobs, concurrency=rng.choice([None, None, 3]))

        runs = []
        for shortcut in (True, False):
            cls = type("Hooked", (Diarist,), hooks | {"diary": []})
            policies = [cls(**case.settings, plan_ahead=plan_ahead) for _ in range(replicas)]
            fleet = Fleet(policies, prefill, Prefix())
            options = {"links": Links(0.001, 0.002), "shortcut": shortcut}
            record = simulate(workload, fleet, case.limits, timing, **options)
            runs.append((cls.diary, record.custom_ns, tables(Results(record, workload))))
            if shortcut:
                seen.update(absence.how for absence in record.absences)
                results = Results(record, workload)
                seen["host hits"] += results.requests["host_cached_tokens"].sum()
                repeated = results.plans["steps"] > 1
                seen["repeated decodes"] += repeated.sum()
                seen["repeated chunks"] += (repeated & (results.plans["prefill_tokens"] > 0)).sum()
        fast, naive = runs
        assert fast == naive, f"{index}\n{case}"

    expected = [
        "swapped",
        "evicted",
        "transfer",
        "host hits",
        "repeated decodes",
        "repeated chunks",
    ]
    assert [event for event in expected if not seen[event]] == []


def test_a_prompt_that_computes_what_is_being_evicted_leaves_the_host_as_single_steps_do():
    """B overtakes A with the same prompt. A's chunks then meet B's blocks as D evicts them."""
    document = (1,) * 70
    jobs = [
        Job("old", 20, 1, token_ids=(5,) * 20),
        Job("D", 2, 73, 10 * STEP_NS),
        Job("A", 70, 1, 12 * STEP_NS, priority=2, token_ids=document),
        Job("B", 70, 1, 15 * STEP_NS, priority=1, token_ids=document),
        Job("again", 20, 1, 500 * STEP_NS, token_ids=(5,) * 20),
    ]
    workload = Workload(jobs)
    policy = Priority(chunk_prefill=True, token_budget=5, pause_displaced=True, max_batch_size=2)
    limits = Limits(blocks=152, block_size=1, host_cache_blocks=26)
    fast, naive = (
        Results(simulate(workload, policy, limits, TEN_MS, shortcut=shortcut), workload)
        for shortcut in (True, False)
    )
    assert tables(fast) == tables(naive)


def test_a_prompt_that_is_denied_one_chunk_is_offered_the_next():
    class Pauses(Policy):
        def chunk(self, request, left, now):
            return 0 if now == 0.05 else 2

    workload = Workload([Job("A", 1, 30), Job("B", 20, 1)])
    record = simulate(workload, Pauses(), Limits(blocks=99), TEN_MS)
    assert Results(record, workload).requests["ttft_s"].tolist() == [0.01, 0.11]


def lines_executed(policy, jobs, limits):
    return count_lines(lambda: simulate(Workload(jobs), policy, limits, TEN_MS))


@pytest.mark.parametrize("host_cache_blocks", [0, 1], ids=["one tier", "two tiers"])
def test_the_work_does_not_grow_with_the_length_of_shared_prompts(host_cache_blocks):
    """Each of three conversations pushes the others out of the cache, in chunks of 512 tokens."""

    def lines(scale):
        jobs = []
        for n in range(12):
            tokens = (4 + n // 3) * 256 * scale
            hashes = BlockHashes([n % 3] * (tokens // 64), 64, tokens)
            jobs.append(Job(str(n), tokens, 4, n * 1000 * STEP_NS, hashes=hashes))
        limits = Limits(blocks=200 * scale, host_cache_blocks=host_cache_blocks * 400 * scale)
        return lines_executed(ChunkedPrefill(token_budget=512), jobs, limits)

    assert lines(scale=16) < 1.5 * lines(scale=2)


@pytest.mark.parametrize("preset", [Fair, EDF])
def test_a_hook_in_every_step_does_not_visit_everyone_who_decodes(preset):
    def lines_for_more_output(policy, requests):
        def lines(output_tokens):
            tier = Tier(ttft_s=1.0, tpot_s=1.0)
            jobs = [Job(str(n), 8, output_tokens, tier=tier) for n in range(requests)]
            return lines_executed(policy(), jobs, Limits(blocks=9000))

        return lines(1000) - lines(700)

    assert lines_for_more_output(preset, 32) < 1.25 * lines_for_more_output(preset, 2)
    assert lines_for_more_output(preset, 2) > 2 * lines_for_more_output(FCFS, 2)
