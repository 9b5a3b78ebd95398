"""Generated cases, and the policies that the property tests put through them."""

import math
import os
import random
import sys
from dataclasses import replace

import pytest

from research import Policy
from research.checking.cases import random_case, with_sessions
from research.checking.harness import STEP_NS
from research.core import KVLayout
from research.policies import VLLM, Priority
from research.results.tables import LATENCY_PARTS
from research.workloads.job import Job
from simulator.cost.step import ConstantCost
from tests.support import PRESETS

TEN_MS = ConstantCost(seconds=0.01)
CASES_FACTOR = int(os.environ.get("HEADWAY_CASES", "1"))

both_pipelines = pytest.mark.parametrize("plan_ahead", [False, True], ids=["sync", "ahead"])


class Sliced(Priority):
    """Displaces while several prompts are partial and hold only the blocks of their chunks."""

    reserve_prompt = False
    pause_displaced = True

    def chunk(self, request, left, now):
        return 1 + left // 3


class Choosy(Policy):
    """Sheds, retains and logs, and ranks by what is cached."""

    def shed(self, now):
        return [request for request in self.replica.queue if now - request.arrival_s > 0.12]

    def rank(self, request, now):
        return -self.replica.cached_tokens(request)

    def retain(self, request, now):
        self.log("turn", request.turn, request)
        return 0.03 * request.priority


class Retaining(Policy):
    """Has no hook that is asked at every step, so its steps repeat while retentions end."""

    def retain(self, request, now):
        return [0, 0.035, math.inf][request.prompt_tokens % 3]


# Every preset, and more for the hooks and settings that no preset's defaults use.
VARIANTS: dict[str, type[Policy]] = PRESETS | {
    "vllm_options": VLLM,
    "sliced": Sliced,
    "choosy": Choosy,
    "retaining": Retaining,
}
NEVER_PREEMPT = ("sequential", "static", "dynamic", "orca", "trtllm")
# Settings scaled down to the size of the cases.
SMALL_SETTINGS = {
    "length_bucketed": {"bucket_tokens": [6, 12]},
    "edf": {"min_chunk_tokens": 2},
    "sglang": {"most_expected_tokens": 2},
    "past_future": {"first_guess_tokens": 2},
    "continuum": {"ttl_s": 0.03},
    "mlfq": {"starvation_s": 0.05},
    "vllm_options": {"order": "priority", "long_prefill_token_threshold": 3},
}
# Cases that only a longer search found.
RARE_CASES = {
    "fcfs": [438],  # recomputation turns into prefill between the two steps in flight
    "priority": [135],  # a head that lacks only tokens displaces someone once the pool is fuller
}


def make(variant, case, **more):
    return VARIANTS[variant](**case.settings | SMALL_SETTINGS.get(variant, {}) | more)


def seeded_cases(name, count):
    """Yields each case with a generator for any further choices. `name` picks the seeds."""
    for index in [*range(count * CASES_FACTOR), *RARE_CASES.get(name, ())]:
        rng = random.Random(f"{name} {index}")
        yield random_case(rng), rng
    for index in range(count * CASES_FACTOR // 3):
        rng = random.Random(f"{name} with windows and states {index}")
        yield with_windows_and_states(random_case(rng), rng), rng
    for index in range(count * CASES_FACTOR // 4):
        rng = random.Random(f"{name} with sessions and a host cache {index}")
        case = with_sessions(random_case(rng), rng)
        if index % 3 == 0:
            case = with_windows_and_states(case, rng)
        yield case, rng


def readers(rng, documents, *, count, most_output, last_half_step, cancel_after_steps):
    """Jobs whose prompts each start with a part of one of these documents."""
    jobs = []
    for n in range(count):
        ids = (*rng.choice(documents)[: rng.randint(4, len(documents[0]))], rng.randrange(3))
        output_tokens = rng.randint(1, most_output)
        job = Job(str(n), len(ids), output_tokens, rng.randint(0, last_half_step) * STEP_NS // 2)
        cancel_after_ns = rng.choice([None] * 7 + [cancel_after_steps * STEP_NS])
        jobs.append(job.replace(token_ids=ids, priority=n % 3, cancel_after_ns=cancel_after_ns))
    return jobs


def with_windows_and_states(case, rng):
    """The same for a model with any mix of layers, in a pool that is again often too small."""
    window = rng.choice([1, 2, 5, 9, 20])
    state = rng.randint(1, 40)
    full = rng.randint(1, 3)
    layout = rng.choice(
        [
            KVLayout(full, 1, window),
            KVLayout(full, 10, window),
            KVLayout(0, 2, window),
            KVLayout(full, 3, window, state),
            KVLayout(full, state_bytes=state),
            KVLayout(0, 1, window, state),
        ]
    )
    limits = replace(case.limits, layout=layout, context_tokens=200)
    longest = max(job.kv_tokens for job in case.jobs)
    needed = limits.blocks_filled(limits.bytes_for(longest, chunk=rng.choice([3, 8, longest])))
    blocks = rng.choice([needed, needed + 1, needed + 2, 2 * needed, 8 * needed])
    return replace(case, limits=replace(limits, blocks=blocks))


def tables(results):
    """Every column of a run's tables, as text so that NaN equals NaN."""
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


def count_lines(work):
    """How many lines of Python some work executes, which does not vary as time does."""
    lines = 0

    def trace(frame, event, arg):
        nonlocal lines
        lines += 1
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return lines


def assert_latency_parts_add_up(requests):
    total_s = requests["ended_s"] - requests["arrival_s"]
    assert sum(requests[part] for part in LATENCY_PARTS) == pytest.approx(total_s)
    assert min(requests[part].min() for part in LATENCY_PARTS) >= 0
