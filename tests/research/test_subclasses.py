"""`fair`, `mlfq` and `edf` skip work in like steps. Neither they nor a subclass may show it."""

import random
from collections import defaultdict

import pytest

from research import Policy
from research.checking.harness import STEP_NS
from research.core import Limits
from research.policies import EDF, MLFQ, Fair
from research.policies.mlfq import Standing
from research.results.tables import Results
from research.workloads.client import Workload
from research.workloads.job import Job, Tier
from simulator.actors import simulate
from tests.research.support import TEN_MS


class PlainFair(Fair):
    """Counts each step as it ends."""

    _served = None

    def on_step(self, batch, duration_s, now):
        for request, _, emitted_tokens in batch:
            self._served[request.tenant] += self.output_weight * emitted_tokens


class PlainMLFQ(MLFQ):
    def on_step(self, batch, duration_s, now):
        for request, _, emitted_tokens in batch:
            standing = self._standing[request]
            standing.used_s += duration_s
            standing.last_run_s = now
            is_spent = emitted_tokens and standing.used_s >= self._quantum_s * 2**standing.level
            if is_spent and standing.level < self.levels - 1:
                self._standing[request] = Standing(standing.level + 1, now, now)


class Unchanged(Policy):
    pass


class KeepsAndEmptiesTheBatch(Policy):
    def on_step(self, batch, duration_s, now):
        super().on_step(batch, duration_s, now)
        self._batch = len(batch)
        batch.clear()


class WeighsByTime(Policy):
    def on_step(self, batch, duration_s, now):
        self.output_weight = 1 + int(now * 10) % 3
        super().on_step(batch, duration_s, now)


class Forgets(Policy):
    def on_end(self, request, now):
        self._served = defaultdict(float, {key: old // 2 for key, old in self._served.items()})


class OwnLevels(Policy):
    def start(self):
        self._quantum_s = 0.025
        self._standing = {}

    def on_arrival(self, request, now):
        self._standing[request] = Standing(0, now, now)
        self._standing[request].level = request.priority


def end_times(policy, jobs):
    workload = Workload(jobs)
    record = simulate(workload, policy, Limits(blocks=4000, swap_blocks=999), TEN_MS)
    return Results(record, workload).requests["ended_s"].tolist()


@pytest.mark.parametrize(
    "preset, plain, mixin, settings",
    [
        (Fair, PlainFair, Unchanged, {}),
        (Fair, PlainFair, Unchanged, {"output_weight": 0.1}),
        (Fair, PlainFair, KeepsAndEmptiesTheBatch, {}),
        (Fair, PlainFair, WeighsByTime, {}),
        (Fair, PlainFair, Forgets, {}),
        (MLFQ, PlainMLFQ, Unchanged, {"starvation_s": 0.3}),
        (MLFQ, PlainMLFQ, Unchanged, {"levels": 3}),
        (MLFQ, PlainMLFQ, KeepsAndEmptiesTheBatch, {}),
        (MLFQ, PlainMLFQ, OwnLevels, {}),
    ],
)
def test_counting_steps_together_changes_no_schedule(preset, plain, mixin, settings):
    for seed in range(6):
        rng = random.Random(seed)
        jobs = []
        for n in range(30):
            job = Job(str(n), rng.choice([4, 8]), rng.choice([10, 20, 40]), n * STEP_NS)
            jobs.append(job.replace(priority=n % 3, tenant=rng.choice("xyz")))
        quick, slow = (
            end_times(type("Mine", (mixin, base), {})(max_batch_size=2, **settings), jobs)
            for base in (preset, plain)
        )
        assert quick == slow


def test_edf_sizes_a_prompt_that_a_later_one_has_overtaken():
    """In slices, B is done with its prompt while A is not, and B's next token is already due."""
    budgets = []

    class Slices(EDF):
        def chunk(self, request, left, now):
            return 100

        def budget(self, now):
            budgets.append(super().budget(now))
            return budgets[-1]

    tier = Tier(ttft_s=0.001, tpot_s=0.001)
    jobs = [Job("A", 300, 1, tier=tier), Job("B", 10, 50, tier=tier)]
    end_times(Slices(min_chunk_tokens=60), jobs)
    assert budgets[:7] == [2048, 61, 61, 61, 61, 2048, 2048]
