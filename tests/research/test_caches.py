"""What the prefix cache keeps: `retain`, the host tier, and what a policy sees of them."""

import gc
import math
import random
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction
from itertools import takewhile

import pytest

from research import Policy
from research.checking.harness import STEP_NS, Case, run_case
from research.cluster.cluster import Fleet
from research.core import Limits
from research.policies import FCFS
from research.results.metrics import summarize
from research.results.tables import Results
from research.workloads.client import Workload
from research.workloads.job import BlockHashes, Job
from simulator.actors import simulate
from simulator.cost.step import ConstantCost
from tests.research.support import (
    CASES_FACTOR,
    TEN_MS,
    both_pipelines,
    make,
    readers,
    tables,
    with_windows_and_states,
)
from tests.support import PREEMPTIONS, by_id, run


def visits(documents, steps_apart=10):
    """One request at a time. Each reads a document of two blocks, and then a token of its own."""
    return [
        Job(f"{name}{n}", 9, 1, n * steps_apart * STEP_NS, token_ids=(*[ord(name)] * 8, n))
        for n, name in enumerate(documents)
    ]


def hits(record, column="cached_tokens"):
    return [getattr(sequence, column) for sequence in record.sequences]


class Keeps(Policy):
    seconds: dict

    def retain(self, request, now):
        assert request.finished
        return self.seconds.get(request.id, 0)


@pytest.mark.parametrize(
    "seconds, last_visit, hit",
    [
        ({}, "A", 0),
        ({"A0": 1}, "A", 8),
        ({"A0": math.inf}, "A", 8),
        ({"A0": 1}, "B", 0),
        # A0 ends at 0.01 s, and C needs its blocks at 0.2 s.
        ({"A0": 0.191}, "A", 8),
        ({"A0": 0.19}, "A", 0),
        # With nothing else to evict, retained blocks go too, the oldest first.
        ({"A0": 9, "B1": 1}, "A", 0),
        ({"A0": 9, "B1": 1}, "B", 8),
    ],
)
def test_retained_blocks_are_evicted_after_all_others(seconds, last_visit, hit):
    record = run(Keeps(seconds=seconds), visits("ABC" + last_visit), N=5, cache=True).record
    assert hits(record) == [0, 0, 0, hit]


def test_a_block_whose_time_is_up_is_as_old_as_it_ever_was():
    """D passes A over and takes B's blocks. E then takes A's, though C's were freed later."""
    policy = Keeps(seconds={"A0": 0.35})
    assert hits(run(policy, visits("ABCDEC"), N=7, cache=True).record)[-1] == 8
    assert hits(run(policy, visits("ABCDEA"), N=7, cache=True).record)[-1] == 0


def test_a_later_request_that_shares_retained_blocks_does_not_shorten_their_time():
    record = run(Keeps(seconds={"A0": 9}), visits("AABCA"), N=5, cache=True).record
    assert hits(record) == [0, 8, 0, 0, 8]


@pytest.mark.parametrize("seconds, hit", [(0.191, 8), (0.19, 0)])
def test_a_later_request_can_lengthen_their_time(seconds, hit):
    """A0's time is up at 0.16 s. A1 ends at 0.11 s, and C needs blocks at 0.3 s."""
    policy = Keeps(seconds={"A0": 0.15, "A1": seconds})
    assert hits(run(policy, visits("AABCA"), N=5, cache=True).record) == [0, 8, 0, 0, hit]


@pytest.mark.parametrize("documents", [1, 1000], ids=["all hit", "all evicted"])
def test_the_caches_books_do_not_grow_with_the_requests_served(documents):
    def objects():
        modules = Counter(str(type(each).__module__) for each in gc.get_objects())
        return modules["research.core.prefixes.tree"] + modules["research.core.memory.eviction"]

    class KeepsForADay(Policy):
        def retain(self, request, now):
            if request.id == jobs[-1].id:
                alive.append(objects())
            return 86_400

    jobs = visits(chr(n % documents) for n in range(1000))
    alive = [objects()]
    simulate(Workload(jobs), KeepsForADay(), Limits(blocks=9, block_size=4), TEN_MS)
    assert alive[1] - alive[0] < 500


def test_a_prefill_replica_retains_what_it_hands_off():
    class KeepsTheFirst(Policy):
        def retain(self, request, now):
            return 9 if request.id == "A0" else 0

    jobs = [job.replace(output_tokens=2) for job in visits("ABCA")]
    fleet = Fleet([KeepsTheFirst(), FCFS()], prefill_replicas=1)
    assert hits(run(fleet, jobs, N=5, cache=True).record) == [0, 0, 0, 8]


@pytest.mark.parametrize("host_blocks, hit", [(0, 0), (1, 4), (2, 8)])
def test_an_evicted_prefix_comes_back_from_the_host(host_blocks, hit):
    """B evicts A, tail first, so a host with one block ends up with A's first."""
    record = run(FCFS(), visits("ABA"), N=3, cache=True, host_cache_blocks=host_blocks).record
    assert hits(record) == hits(record, "host_cached_tokens") == [0, 0, hit]


def test_a_hit_can_be_partly_on_the_device_and_partly_on_the_host():
    record = run(FCFS(), visits("ABA"), N=4, cache=True, host_cache_blocks=9).record
    assert hits(record) == [0, 0, 8]
    assert hits(record, "host_cached_tokens") == [0, 0, 4]


def test_a_hit_on_the_host_costs_its_copy_and_an_eviction_costs_nothing():
    @dataclass(frozen=True, kw_only=True)
    class SlowLink(ConstantCost):
        def swap_s(self, tokens):
            return 0.001 * tokens

    workload = Workload(visits("ABA"))
    limits = Limits(blocks=3, block_size=4, host_cache_blocks=9)
    results = Results(simulate(workload, FCFS(), limits, SlowLink(seconds=0.01)), workload)
    assert results.requests["ttft_s"].tolist() == [0.01, 0.01, 0.018]
    assert summarize(results)["tokens"]["host_cached"] == 8
    assert next(results.steps())["swapped_in_blocks"].tolist() == [0, 0, 2]


@pytest.mark.parametrize("seed", range(5))
def test_two_tiers_keep_what_one_list_of_their_joint_size_would(seed):
    """The device has room for 3 documents and the host for 4, and a tenth block is scratch."""
    rng = random.Random(seed)
    documents = rng.choices("ABCDEFGHIJ", k=200)
    recent = []
    expected = []
    for name in documents:
        depth = recent.index(name) if name in recent else math.inf
        expected.append((8 if depth < 7 else 0, 8 if 3 <= depth < 7 else 0))
        if name in recent:
            recent.remove(name)
        # A document being copied back still fills the host, which then drops its oldest.
        if 3 <= depth < 7 and len(recent) >= 6:
            del recent[5:]
        recent = [name, *recent][:7]
    record = run(FCFS(), visits(documents, 2), N=7, cache=True, host_cache_blocks=8).record
    assert list(zip(hits(record), hits(record, "host_cached_tokens"), strict=True)) == expected
    assert len(set(expected)) == 3


@pytest.mark.parametrize("hash_tokens", [1, 3, 4, 16, Fraction(7, 2)])
def test_stretches_hit_what_a_list_of_single_blocks_would(hash_tokens):
    """Requests come one at a time. A block is known by all the hashes up to its last token."""
    rng = random.Random(0)
    prompts = [[]]
    cache = []  # each block's key and who computed it, the next to be evicted first
    jobs = []
    expected = []
    for n in range(300):
        tokens = rng.randint(1, 60)
        start = rng.choice(prompts[-8:])[: rng.randint(0, 80)]
        values = [*start, *rng.choices(range(3), k=60)][: math.ceil(tokens / hash_tokens)]
        prompts.append(values)
        described = rng.choice([tokens, tokens, rng.randint(0, tokens)])
        hashes = BlockHashes(values, hash_tokens, described)
        jobs.append(Job(str(n), tokens, 1, n * 2 * STEP_NS, hashes=hashes))

        ends = range(4, tokens + 1, 4)
        keys = [(end, *values[: math.ceil(end / hash_tokens)]) for end in ends if end <= described]
        keys += [object() for end in ends if end > described]
        table = []
        for key in keys[: (tokens - 1) // 4]:
            copies = [block for block in cache if block[0] == key]
            if not copies:
                break
            table.append(min(copies))
            cache.remove(table[-1])
        expected.append(4 * len(table))
        table += [(key, n) for key in keys[len(table) :]]
        room = 40 - math.ceil(tokens / 4)
        cache = cache[-room:] + table[::-1]

    record = simulate(Workload(jobs), FCFS(), Limits(blocks=40, block_size=4), TEN_MS)
    assert Results(record, Workload(jobs)).requests["cached_tokens"].tolist() == expected
    assert len(set(expected)) > 8


@dataclass(eq=False)
class Block:
    key: tuple
    computed_by: int
    retained_until: int = 0  # in turns


class SingleBlocks:
    """Both tiers as plain lists of blocks of one token, the next to go first."""

    def __init__(self, device_blocks, host_blocks):
        self.device_blocks = device_blocks
        self.host_blocks = host_blocks
        self.device = []
        self.host = []

    def serve(self, turn, ids, retained_until):
        """Returns the hits on the device and on the host."""
        keys = [ids[: end + 1] for end in range(len(ids))]
        table = list(takewhile(bool, map(self.oldest_copy, keys[:-1])))
        loaded = list(takewhile(self.host.__contains__, keys[len(table) : -1]))
        found = len(table), len(loaded)
        self.device = [block for block in self.device if block not in table]
        self.host = [key for key in self.host if key not in loaded]
        while len(self.device) + len(keys) > self.device_blocks:
            evicted = min(self.device, key=lambda block: block.retained_until > turn)
            self.device.remove(evicted)
            if all(block.key != evicted.key for block in self.device + table):
                self.host = [key for key in self.host if key != evicted.key] + [evicted.key]
                del self.host[: max(len(self.host) + len(loaded) - self.host_blocks, 0)]
        table += [Block(key, turn) for key in keys[len(table) :]]
        self.device += reversed(table)
        for block in map(self.oldest_copy, keys):
            block.retained_until = max(block.retained_until, retained_until)
        return found

    def oldest_copy(self, key):
        copies = [block for block in self.device if block.key == key]
        return min(copies, key=lambda block: block.computed_by, default=None)


@pytest.mark.parametrize("seed", range(6))
def test_stretches_are_retained_and_moved_to_the_host_as_single_blocks_would_be(seed):
    rng = random.Random(seed)
    cache = SingleBlocks(device_blocks=30, host_blocks=rng.choice([8, 25]))
    prompts = [()]
    jobs = []
    seconds = {}
    expected = []
    for turn in range(400):
        start = rng.choice(prompts[-12:])[: rng.choice([0, rng.randint(1, 12), 12])]
        ids = (*start, *rng.choices(range(4), k=rng.choice([0, 0, 2, 7]))) or (0,)
        prompts.append(ids)
        jobs.append(Job(str(turn), len(ids), 1, turn * 2 * STEP_NS, token_ids=ids))
        turns = rng.choice([0, 0, 0, 3, 12])
        seconds[str(turn)] = turns * 0.02
        expected.append(cache.serve(turn, ids, retained_until=turn + turns + 1))

    limits = Limits(blocks=30, block_size=1, host_cache_blocks=cache.host_blocks)
    record = simulate(Workload(jobs), Keeps(seconds=seconds), limits, TEN_MS)
    requests = Results(record, Workload(jobs)).requests
    on_host = requests["host_cached_tokens"]
    assert list(zip(requests["cached_tokens"] - on_host, on_host, strict=True)) == expected


def test_a_policy_sees_what_each_waiting_request_would_hit():
    seen = {}

    class Looks(Policy):
        def on_arrival(self, request, now):
            seen[request.id] = self.replica.cached_tokens(request)

        def on_end(self, request, now):
            assert self.replica.cached_tokens(request) == seen[request.id]

    record = run(Looks(), visits("AABA"), N=3, cache=True, host_cache_blocks=1).record
    assert seen == {"A0": 0, "A1": 8, "B2": 0, "A3": 4}
    assert {name: each.cached_tokens for name, each in by_id(record).items()} == seen


def crowded_case(rng):
    """Many requests read a few documents, which the device cannot all hold."""
    documents = [[rng.randrange(3) for _ in range(14)] for _ in range(4)]
    jobs = readers(rng, documents, count=16, most_output=9, last_half_step=50, cancel_after_steps=4)
    size = rng.choice([1, 2, 3])
    limits = Limits(
        blocks=rng.randint(24, 40) // size,
        block_size=size,
        swap_blocks=rng.choice([0, 20]),
        host_cache_blocks=rng.choice([1, 6, 20, 200]),
        draft_tokens=rng.choice([0, 0, 0, 2]),
    )
    settings = {
        "token_budget": rng.choice([4, 64]),
        "chunk_prefill": rng.choice([False, True]),
        "preemption": rng.choice(PREEMPTIONS),
    }
    case = Case(jobs, limits, settings)
    return with_windows_and_states(case, rng) if rng.random() < 0.3 else case


@both_pipelines
@pytest.mark.parametrize("variant", ["vllm", "sliced", "retaining", "sglang"])
def test_paging_through_the_host_changes_no_token_and_the_shortcut_no_time(variant, plan_ahead):
    seen = Counter()
    for index in range(20 * CASES_FACTOR):
        rng = random.Random(f"{variant} {index}")
        case = crowded_case(rng)

        def fleet(prefill=index % 4 == 0, case=case):
            policies = [make(variant, case, plan_ahead=plan_ahead) for _ in range(1 + prefill)]
            return Fleet(policies, prefill_replicas=int(prefill))

        record = run_case(fleet(), case).record
        seen["host hits"] += sum(hits(record, "host_cached_tokens"))
        seen["preemptions"] += sum(hits(record, "preemptions"))

        workload = Workload(case.jobs)
        fast, naive = (
            Results(simulate(workload, fleet(), case.limits, TEN_MS, shortcut=shortcut), workload)
            for shortcut in (True, False)
        )
        assert tables(fast) == tables(naive), str(case)
    assert seen["host hits"] > 50
    assert seen["preemptions"]
