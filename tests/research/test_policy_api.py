"""What a policy's author meets: settings, errors, and the checking kit."""

import math
import random
from itertools import count
from typing import get_type_hints

import pytest

from research import InputError, Policy, PolicyError, check_policy
from research.checking import invariants
from research.checking.fake_model import BrokenInvariant
from research.cluster.cluster import Fleet
from research.core import Limits, likely_slips, watchdog
from research.core.memory.paged import PagedMemory
from research.errors import Stranded
from research.policies import FCFS, VLLM, Fair
from research.workloads.client import Workload
from research.workloads.job import Job
from simulator.actors import simulate
from tests.research.support import TEN_MS
from tests.support import PRESET_FILES, PRESETS, by_id, jobs, run


def policy_with(**hooks):
    return type("Mine", (Policy,), hooks)()


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_names_its_classs_settings_and_repeats_no_default(preset):
    cls = PRESETS[preset]
    values = {key: value for key, value in PRESET_FILES[preset].items() if key != "_target_"}
    common = {"max_batch_size", "token_budget", "chunk_prefill", "preemption", "plan_ahead"}
    own = set(get_type_hints(cls)) - set(get_type_hints(Policy))
    assert set(values) == common | {key for key in own if not key.startswith("_")}
    for key, value in values.items():
        assert value is None or f"${{headway.default:{cls.__name__}.{key}}}" in value


def test_rank_is_called_on_entering_the_queue_and_again_only_on_request():
    calls = []
    policy = policy_with(rank=lambda self, request, now: calls.append((request.id, now)) or 0)
    run(policy, "A(4,8) B(4,8)", N=4)
    assert calls == [("A", 0), ("B", 0), ("B", 0.05)]

    flipping = policy_with(
        rank=lambda self, request, now: (request.id == "B") == (now > 0.02),
        max_batch_size=1,
        rerank_every_s=0.03,
    )
    assert run(flipping, "A(1,4) B(1,1)@1 C(1,1)@1").schedule.endswith("C1 | B1")


def test_rerank_moves_one_waiting_request():
    class Fickle(Policy):
        max_batch_size = 1

        def rank(self, request, now):
            return 1 if now > 0 and request.id == "B" else 0

        def on_end(self, request, now):
            for head in self.replica.heads:
                self.replica.rerank(head)

    assert run(Fickle(), "A(1,1) B(1,1) C(1,1)").schedule == "A1 | C1 | B1"


def test_chunk_lets_several_prompts_be_partial_at_once():
    offers = []

    def half(self, request, left, now):
        offers.append((request.id, left))
        return max(left // 2, 1)

    schedule = run(policy_with(chunk=half, token_budget=8), "A(6,2) B(5,1)").schedule
    assert schedule == "A4 B2 | A2 B3 | A1"
    assert offers == [("A", 8), ("B", 4), ("A", 8), ("B", 6)]


@pytest.mark.parametrize(
    "chunk_prefill, schedule", [(True, "A6 B2 | A3 B5 | B2"), (False, "A6 | A3 | B6 | B3")]
)
def test_a_chunk_beyond_the_budget_is_cut_only_under_chunk_prefill(chunk_prefill, schedule):
    policy = policy_with(chunk=lambda *_: 6, token_budget=8, chunk_prefill=chunk_prefill)
    assert run(policy, "A(9,1) B(9,1)").schedule == schedule


@pytest.mark.parametrize(
    "own",
    [
        2,
        None,
        property(lambda self: 2),
        lambda self, request: 2,
        lambda self, request, size=2, most=8: size,
        lambda self, value, size, most: 2,
    ],
)
def test_a_class_that_has_its_own_use_for_the_name_chunk_keeps_it(own):
    assert run(policy_with(chunk=own), "A(9,1)").schedule == "A9"


@pytest.mark.parametrize(
    "own",
    [
        {"order": "shortest"},
        {"order": lambda self: 0},
        {"start": lambda self: setattr(self, "order", [])},
        {"reserve_prompt": 1.5},
    ],
)
def test_a_class_that_has_its_own_use_for_a_newer_settings_name_keeps_it(own):
    policy = type("Mine", (VLLM,), own)(max_batch_size=1)
    assert run(policy, jobs("L(1,1) H(1,1)", L={"priority": 1})).schedule == "L1 | H1"


def test_newer_settings_are_checked_and_need_no_call_to_start():
    with pytest.raises(InputError, match="order must be one of fcfs, priority"):
        run(VLLM(order="shortest"), "A(1,1)")
    policy = type("Mine", (VLLM,), {"start": lambda self: None})(max_batch_size=1, order="priority")
    assert run(policy, jobs("L(1,1) H(1,1)", L={"priority": 1})).schedule == "H1 | L1"


def test_chunk_can_still_name_a_setting():
    class Declared(Policy):
        chunk: int

    class Defaulted(Policy):
        chunk = 4

    assert Declared(chunk=2).chunk == Defaulted(chunk=2).chunk == 2
    with pytest.raises(InputError, match="chunk is not a setting"):
        FCFS(chunk=2)


def test_a_policy_cannot_see_the_output_length_or_change_a_request():
    seen = []
    run(policy_with(on_arrival=lambda self, request, now: seen.append(request)), "A(3,7)")
    assert not [name for name in dir(seen[0]) if "output" in name]
    assert seen[0].max_tokens is None
    with pytest.raises(AttributeError):
        seen[0].prompt_tokens = 1


@pytest.mark.parametrize(
    "hooks, message",
    [
        (
            {"rank": lambda self, request, now: 1 / 0},
            r"rank\(\) raised ZeroDivisionError.*test_policy_api.py, line",
        ),
        ({"rank": lambda self, request, now: None}, r"rank\(\) must return numbers"),
        ({"rank": lambda self, request, now: math.nan}, r"rank\(\) must return numbers"),
        (
            {"rank": lambda self, request, now: {"A": 1, "B": "x"}[request.id]},
            "compare with each other",
        ),
        ({"budget": lambda self, now: 0}, r"budget\(\) must return a whole number from 1"),
        ({"admit": lambda self, heads, now: "A"}, "one of the heads"),
        ({"admit": lambda self, heads, now: None}, "left 2 requests stranded"),
        (
            {"admit": lambda self, heads, now: None, "wake_at": lambda self, now: now},
            "a time after now",
        ),
        (
            {"admit": lambda self, heads, now: None, "wake_at": lambda self, now: now + 1},
            "without yielding a token",
        ),
        ({"sit_out": lambda self, now: self.replica.heads}, "a list of running requests"),
        ({"sit_out": lambda self, now: self.replica.running}, "stranded"),
        ({"victim": lambda self, candidates, now: None}, "one of the candidates"),
        ({"lane": lambda self, request: []}, "hashable"),
        ({"chunk": lambda self, request, left, now: 0.5}, "whole number of tokens"),
        ({"chunk": lambda self, request, left, now: 0}, "left 2 requests stranded"),
        ({"on_admit": lambda self, request, now: self.replica.rerank("A")}, "requests, not 'A'"),
        ({"reserve": lambda self, request: -1}, "whole number of tokens"),
        (
            {
                "displace": lambda self, request, now: self.replica.running,
                "max_batch_size": 1,
                "token_budget": 1,
                "chunk_prefill": True,
            },
            "without yielding",
        ),
    ],
)
def test_a_broken_rule_names_the_policy_and_the_rule(hooks, message, monkeypatch):
    monkeypatch.setattr(watchdog, "MAX_FRUITLESS_PLANS", 50)
    with pytest.raises(PolicyError, match=f"policy Mine: .*{message}"):
        run(policy_with(**hooks), "A(4,8) B(4,8)", N=4)


def test_settings_are_checked():
    with pytest.raises(
        InputError,
        match=r"policy\.token_budgte is not a setting; did you mean policy\.token_budget",
    ):
        FCFS(token_budgte=1)
    with pytest.raises(
        InputError, match=r"policy\.max_batch_size must be a whole number, 1 or more, not 0"
    ):
        run(FCFS(max_batch_size=0), "A(1,1)")


def test_check_policy_shows_the_smallest_failing_case():
    class Picky(Policy):
        def admit(self, heads, now):
            return heads[0] if heads[0].prompt_tokens < 5 else None

    check_policy(FCFS, cases=20)
    with pytest.raises(PolicyError) as caught:
        check_policy(Picky)
    assert "policy Picky: it left 1 requests stranded" in str(caught.value)
    assert [
        line.partition(": ")[2]
        for line in str(caught.value).splitlines()
        if line.startswith("  request")
    ] == ["prompt 5, output 1, arrives at 0 s"]


@pytest.mark.parametrize("sabotage", ["skip_a_token", "swap_nothing"])
def test_the_fake_model_catches_a_core_that_pages_wrongly(sabotage, monkeypatch):
    attach = PagedMemory.attach

    def faulty(self, sequence, tokens, hits):
        attach(self, sequence, tokens, hits)
        if sabotage == "swap_nothing":
            self.copies.clear()
        else:
            sequence.computed = max(sequence.computed, 1)

    monkeypatch.setattr(PagedMemory, "attach", faulty)
    with pytest.raises(BrokenInvariant):
        run(FCFS(preemption="swap"), "A(4,8) B(4,8)", N=4, swap_blocks=4)


def test_shed_rejects_waiting_requests_before_the_step_that_would_start_them():
    ended = []
    policy = policy_with(
        max_batch_size=1,
        shed=lambda self, now: (
            each for each in self.replica.queue if now - each.arrival_s > 0.025
        ),
        on_end=lambda self, request, now: ended.append((request.id, request.finished, now)),
    )
    result = run(policy, "A(1,3) B(1,1) C(1,1)@1")
    assert result.schedule == "A1 | A1 | A1 | C1"
    assert ended == [("A", True, 0.03), ("B", False, 0.03), ("C", True, 0.04)]
    shed = by_id(result.record)["B"]
    assert (shed.status, shed.reason) == ("rejected", "the policy shed it")


def test_the_queue_is_everyone_who_waits_by_lane_and_then_by_rank():
    seen = []

    class Lanes(Policy):
        def lane(self, request):
            return request.prompt_tokens

        def rank_lane(self, lane, now):
            return lane // 2

        def rank(self, request, now):
            return -ord(request.id)

        def budget(self, now):
            replica = self.replica
            seen.append(
                ["".join(each.id for each in some) for some in (replica.queue, replica.heads)]
            )
            assert replica.head is next(iter(replica.heads), None)
            return 99

    result = run(Lanes(max_batch_size=1), "A(1,1) B(2,1) C(3,1) D(2,1) E(1,1)")
    assert seen[0] == ["EADCB", "EDC"]
    assert result.schedule == "E1 | A1 | D2 | C3 | B2"


def test_the_head_is_the_first_of_the_heads_while_lanes_sink_and_requests_come_and_go():
    def budget(now):
        assert policy.replica.head is next(iter(policy.replica.heads), None)
        return policy.token_budget

    policy = Fair()
    policy.budget = budget
    rng = random.Random(0)
    workload = [
        Job(str(n), rng.randint(1, 30), rng.randint(1, 30), n * 10**7, tenant=str(rng.randrange(9)))
        for n in range(300)
    ]
    limits = Limits(blocks=30, block_size=4)
    assert simulate(Workload(workload), policy, limits, TEN_MS).absences


def test_fair_takes_the_same_work_for_each_request_with_any_number_of_tenants():
    def hook_calls(tenants):
        workload = Workload([Job(str(n), 4, 2, tenant=str(n)) for n in range(tenants)])
        policy = Fair(max_batch_size=8)
        calls = count()
        rank_lane = policy.rank_lane
        policy.rank_lane = lambda lane, now: next(calls) * 0 + rank_lane(lane, now)
        simulate(workload, policy, Limits(blocks=99), TEN_MS)
        return next(calls)

    assert hook_calls(2000) <= 11 * hook_calls(200)


def test_a_policy_sees_the_seed_and_a_requests_session_cap_and_columns():
    seen = []

    class Looks(Policy):
        def on_arrival(self, request, now):
            seen.append((request.session, request.turn, request.max_tokens, dict(request.extra)))
            assert self.replica.seed == 7
            with pytest.raises(TypeError):
                request.extra["tool"] = "changed"

    fields = {"session": "s", "turn": 3, "max_tokens": 9, "extra": {"tool": "grep"}}
    run(Fleet([Looks()], seed=7), jobs("A(1,1) B(1,1)", B=fields))
    assert seen == [("", 0, None, {}), ("s", 3, 9, {"tool": "grep"})]


@pytest.mark.parametrize(
    "own",
    [
        {"shed": True, "retain": 0.5, "log": [], "rank_lane": None},
        {"shed": lambda self, request: 1 / 0, "retain": lambda self, request: 1 / 0},
        {"log": lambda self, message: 1 / 0},
    ],
)
def test_a_class_that_has_its_own_use_for_a_newer_hooks_name_keeps_it(own):
    assert run(policy_with(**own), "A(1,2) B(1,1)").schedule == "A1 B1 | A1"


def test_the_time_in_hooks_is_counted_once_and_can_be_charged(monkeypatch):
    clock = [0]
    monkeypatch.setattr("simulator.actors.perf_counter_ns", lambda: clock[0])

    class Slow(Policy):
        def rank(self, request, now):
            clock[0] += 1_000_000
            return 0

        def on_admit(self, request, now):
            clock[0] += 2_000_000
            self.replica.rerank(request)

    workload = Workload(jobs("A(1,3)"))
    for charge_hooks, first_ms in [(False, 10), (True, 14)]:
        record = simulate(workload, Slow(), Limits(blocks=9), TEN_MS, charge_hooks=charge_hooks)
        assert record.hook_ns == {"rank": 2_000_000, "on_admit": 2_000_000}
        assert [ns / 1e6 for ns in record.end_ns] == [first_ms, first_ms + 10, first_ms + 20]


@pytest.mark.parametrize(
    "own, hint",
    [
        ({"ranks": lambda self, request, now: 0}, "Mine.ranks; did you mean the hook rank"),
        ({"on_finish": lambda self, request, now: 0}, "did you mean the hook on_end"),
        ({"token_budgets": 64}, "did you mean the setting token_budget"),
        ({"shed": lambda self, time: ()}, r"shed\(\) does not take \(now\)"),
        ({"chunk": lambda self, request: 1}, r"does not take \(request, left, now\)"),
    ],
)
def test_a_misspelt_hook_or_setting_gets_a_notice(own, hint):
    with pytest.warns(UserWarning, match=hint):
        check_policy(policy_with(**own), cases=1)


def test_a_name_that_the_class_itself_uses_is_no_slip():
    class Mine(Policy):
        ranks = (1, 2)

        def victim(self, candidates, now):
            return max(candidates, key=lambda request: self.ranks[0])

    for cls in (Mine, *PRESETS.values()):
        assert list(likely_slips(cls())) == []


def test_check_policy_gives_its_verdict_on_requests_that_take_each_others_seats(monkeypatch):
    class Thrashes(Policy):
        def rank(self, request, now):
            return request.generated_tokens

        def displace(self, request, now):
            return self.replica.running

    steps = count()
    monkeypatch.setattr(invariants, "check_step", lambda step, scheduler: next(steps))
    with pytest.raises(PolicyError, match="they only undo each other's work"):
        check_policy(Thrashes)
    assert next(steps) < 20_000


def test_check_policy_covers_sessions_caps_columns_and_the_newer_hooks():
    for hooks, message in [
        ({"rank": lambda self, request, now: request.max_tokens + 1}, "NoneType"),
        ({"retain": lambda self, request, now: 1 - 2 * request.turn}, "session [st]"),
        ({"shed": lambda self, now: self.replica.running}, "a list of waiting requests"),
        ({"rank": lambda self, request, now: request.extra["due_s"]}, "KeyError"),
        ({"on_end": lambda self, request, now: self.log("x", math.nan)}, "a finite number"),
    ]:
        with pytest.raises(PolicyError, match=message):
            check_policy(policy_with(**hooks))
    by_column = policy_with(rank=lambda self, request, now: request.extra["due_s"])
    check_policy(by_column, cases=20, extras=[{"due_s": 1}, {"due_s": 2}])


def test_a_stranded_request_is_named():
    with pytest.raises(PolicyError, match="2 requests stranded, such as 'A', which is waiting"):
        run(policy_with(admit=lambda self, heads, now: None), "A(4,1) B(4,1)")


def test_a_policy_that_only_ever_asks_to_be_woken_strands_its_requests(monkeypatch):
    monkeypatch.setattr(watchdog, "MAX_FRUITLESS_PLANS", 50)
    sleeper = policy_with(admit=lambda self, heads, now: None, wake_at=lambda self, now: now + 1)
    with pytest.raises(Stranded, match="such as 'A'"):
        run(sleeper, "A(4,1)")


@pytest.mark.parametrize(
    "own",
    [
        {},
        {"lane": lambda self, request: (request.tenant, request.priority)},
        {"rank_lane": True},
        {"admit": lambda self, heads, now: Fair.admit(self, heads[::-1], now)},
    ],
)
def test_a_subclass_of_fair_is_fair_whatever_its_lanes(own):
    tenants = {name: {"tenant": "x" if name < "D" else "y"} for name in "ABCDE"}
    workload = jobs("A(2,1) B(1,1) C(1,1) D(1,1) E(1,1)", **tenants)
    steps = run(type("Mine", (Fair,), own)(max_batch_size=1), workload).schedule.split(" | ")
    assert set(steps[:3]) == {"A2", "D1", "E1"}


def test_a_method_that_the_class_itself_calls_is_not_taken_for_a_newer_hook():
    class Released(Policy):
        def shed(self, now):
            return self.replica.running[1:]

        def retain(self, request, now):
            self.kept = request

        def sit_out(self, now):
            return self.shed(now)

        def on_end(self, request, now):
            self.retain(request, now)

    assert run(Released(), "A(1,2) B(1,2)").schedule == "A1 B1 | A1 | B1"
    assert len(list(likely_slips(Released()))) == 2

    class Newer(Policy):
        def shed(self, now):
            return [*super().shed(now), *self.replica.queue[1:]]

    assert run(Newer(), "A(1,1) B(1,1)").schedule == "A1"


def test_check_policy_finds_a_lane_whose_rank_falls():
    ageing = policy_with(
        lane=lambda self, request: request.tenant,
        rank_lane=lambda self, lane, now: 1 if lane == "x" else 2 - 20 * now,
    )
    with pytest.raises(PolicyError, match="a lane's rank does not fall"):
        check_policy(ageing)


def test_a_hook_can_turn_reranking_off():
    times = []

    class Settles(Policy):
        rerank_every_s = 0.02

        def rank(self, request, now):
            times.append(now)
            if now > 0.03:
                self.rerank_every_s = None
            return 0

    run(Settles(), "A(4,12)")
    assert max(times) == pytest.approx(0.04)
