"""Whatever happens, each client gets its answer and vLLM gets its blocks back."""

import os
import random
from types import SimpleNamespace

import pytest
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

from research import Policy
from research.checking.harness import STEP_NS
from research.core.overrides import HOOKS
from research.workloads.job import Tier
from tests.in_vllm.rig import Server, expected_output, job_of, preset, traffic

CASES = int(os.environ.get("HEADWAY_CASES", "1"))
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
SERVERS = {
    "plain": {},
    "uncached": {"enable_prefix_caching": False},
    "windows": {"layers": ("full", "window"), "blocks": 80},
    "states": {"layers": ("full", "state"), "blocks": 64},
    "drafts": {"speculative_config": DRAFTS},
    "pipeline": {"pipeline_parallel_size": 2},
    "watermark": {"watermark": 0.1, "scheduling_policy": "priority"},
    "few_seats": {"max_num_seqs": 9},
}
POLICIES = ["ChunkedPrefill", "FCFS", "Priority", "SRPT", "Orca", "PrefillFirst", "SGLang", "VLLM"]

both_modes = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


def own(cls, **settings):
    return {"_target_": cls, **settings}


def check_answers(server, jobs):
    for job in jobs:
        answer = server.answers[job.id]
        expected = expected_output(job)
        if answer.finish is None:
            assert job.cancel_after_ns is not None
            expected = expected[: len(answer.tokens)]
        assert answer.tokens == expected
    assert not server.scheduler.requests
    assert server.pool.get_num_free_blocks() == server.pool.num_gpu_blocks - 1
    assert not any(block.ref_cnt for block in server.pool.blocks if not block.is_null)


def check_the_policy_saw_it_through(server, jobs):
    check_answers(server, jobs)
    assert server.scheduler._bridge._core.requests == 0


class Erratic(Policy):
    """Answers each hook at random."""

    chunk_prefill = True
    pause_displaced = True

    def start(self):
        self.random = random.Random(self.replica.seed)

    def rank(self, request, now):
        return self.random.random()

    def chunk(self, request, left, now):
        return self.random.randint(0, 70)

    def sit_out(self, now):
        return [request for request in self.replica.running if self.random.random() < 0.1]

    def reserve(self, request):
        return self.random.choice([0, 0, 200])

    def displace(self, request, now):
        return [other for other in self.replica.running if self.random.random() < 0.1]

    def victim(self, candidates, now):
        return self.random.choice(candidates)


@both_modes
@pytest.mark.parametrize("kind", SERVERS)
def test_seeded_runs_with_aborts_and_shared_prefixes_return_every_block(kind, is_async):
    flags = {"blocks": 40, "async_scheduling": is_async} | SERVERS[kind]
    if is_async and kind == "drafts":
        flags["speculative_config"] = DRAFTS | {"method": "ngram_gpu"}
    rng = random.Random(f"{kind} {is_async}")
    for _ in range(CASES):
        for policy in [
            own(Erratic),
            own(Erratic, reserve_prompt=False),
            *map(preset, rng.sample(POLICIES, 2)),
        ]:
            seed = rng.randrange(10**6)
            policy |= {"max_batch_size": 8, "token_budget": rng.choice([24, 64, 300])}
            server = Server(policy, options={"seed": seed}, **flags)
            jobs = traffic(seed, 30, shared=0.6, untidy=True)
            server.run(jobs)
            check_the_policy_saw_it_through(server, jobs)


@both_modes
def test_sjf_reorders_what_vllm_alone_serves_in_order(is_async):
    jobs = [job_of("long", 300, 4), job_of("middle", 100, 4), job_of("short", 10, 4)]

    def order(policy):
        answers = Server(policy, max_num_seqs=1, async_scheduling=is_async).run(jobs)
        return sorted(answers, key=lambda id: answers[id].finish)

    assert order(None) == ["long", "middle", "short"]
    assert order(preset("SJF", max_batch_size=1)) == ["short", "middle", "long"]


@both_modes
@pytest.mark.parametrize("hook", sorted(set(HOOKS) - {"start", "retain", "wake_at"}))
def test_a_hook_that_raises_is_logged_once_and_loses_nobody(hook, is_async, log):
    calls = []

    def breaks(self, *args, now=None):
        calls.append(args)
        if len(calls) >= 3:
            raise ZeroDivisionError("oops")
        return getattr(Erratic, hook)(self, *args)

    broken = type("Broken", (Erratic,), {hook: breaks, "reserve_prompt": False})
    if hook == "rank_lane":
        broken.lane = lambda self, request: request.tenant
    server = Server(own(broken, max_batch_size=8), blocks=32, async_scheduling=is_async)
    jobs = traffic(3, 30, shared=0.6)
    server.run(jobs)
    check_answers(server, jobs)
    (message,) = [line for line in log() if "own order" in line]
    assert f"policy Broken: {hook}() raised ZeroDivisionError: oops" in message
    assert len(calls) == 3


@pytest.fixture
def little_patience(monkeypatch):
    monkeypatch.setattr("engines.vllm.idling.MAX_IDLE_PLANS", 50)
    monkeypatch.setattr("research.core.watchdog.MAX_FRUITLESS_PLANS", 100)


def test_requests_that_a_policy_strands_are_served_though_more_keep_coming(little_patience, log):
    class Never(Policy):
        def admit(self, heads, now):
            return None

    server = Server(own(Never))
    jobs = [job_of(f"r{index}", 5, 2, arrival=20 * index) for index in range(10)]
    answers = server.run(jobs)
    check_answers(server, jobs)
    assert answers["r0"].finish < 60
    assert "stranded" in log()[0]


def test_a_request_that_vllm_always_turns_back_is_served_in_the_end(
    little_patience, monkeypatch, log
):
    monkeypatch.setattr("engines.vllm.bridge.Plan.tokens_for", lambda *_: 0)
    server = Server(preset("FCFS"))
    jobs = [job_of("r", 5, 2)]
    server.run(jobs)
    check_answers(server, jobs)
    assert "stranded" in log()[0]


class Night(Policy):
    """Holds all but urgent requests until the third second."""

    def rank(self, request, now):
        return request.priority

    def admit(self, heads, now):
        return heads[0] if now >= 3 or heads[0].priority < 0 else None

    def wake_at(self, now):
        return 3 if now < 3 else None


@both_modes
def test_a_policy_may_wait_as_long_as_wake_at_says(is_async, little_patience):
    server = Server(own(Night), async_scheduling=is_async)
    jobs = [job_of("held", 5, 2), job_of("urgent", 5, 2, arrival=20, priority=-1)]
    answers = server.run(jobs)
    assert answers["urgent"].first_token in (21, 22)
    assert answers["held"].first_token in (301, 302)
    check_the_policy_saw_it_through(server, jobs)


@both_modes
def test_a_policy_may_ask_about_a_request_whose_client_has_just_left(is_async):
    class Curious(Policy):
        max_batch_size = 1

        def rank(self, request, now):
            return -self.replica.cached_tokens(request)

        def on_end(self, request, now):
            for other in self.replica.queue:
                self.replica.rerank(other)
                self.replica.has_room_for(other)

    server = Server(own(Curious), async_scheduling=is_async)
    jobs = [job_of(f"r{index}", 40, 20, cancel_after_ns=5 * STEP_NS) for index in range(3)]
    server.run(jobs)
    check_the_policy_saw_it_through(server, jobs)


@both_modes
@pytest.mark.parametrize("offset", [0, 10])
def test_an_image_that_vllm_cannot_split_runs_whole_in_a_smaller_budget(offset, is_async):
    policy = preset("ChunkedPrefill", token_budget=128)
    server = Server(policy, disable_chunked_mm_input=True, async_scheduling=is_async)
    # The fake model has no encoder, and so vLLM gives it no room.
    server.scheduler.max_num_encoder_input_tokens = 1000
    server.scheduler.encoder_cache_manager = EncoderCacheManager(1000)
    position = PlaceholderRange(offset=offset, length=256)
    image = MultiModalFeatureSpec(data=None, modality="image", identifier="a", mm_position=position)
    jobs = [job_of("image", 450, 2, extra={"mm_features": [image]})]
    server.run(jobs)
    widths = [tokens["image"] for _, tokens, _ in server.batches]
    assert widths == [offset + 256, 128, 66 - offset, 1]
    check_the_policy_saw_it_through(server, jobs)


@both_modes
def test_the_clients_of_rejected_requests_are_told(is_async):
    class Impatient(Policy):
        max_batch_size = 1

        def shed(self, now):
            return [request for request in self.replica.queue if now > request.arrival_s + 0.05]

    options = {"tiers": {"short": {"max_context_tokens": 50}}}
    server = Server(own(Impatient), options=options, async_scheduling=is_async)
    jobs = [job_of("served", 20, 30), job_of("shed", 20, 30)]
    jobs.append(job_of("too long", 60, 1, tier=Tier(name="short")))
    answers = server.run(jobs)
    assert {id: answer.reason for id, answer in answers.items()} == {
        "served": "length",
        "shed": "error",
        "too long": "error",
    }
    check_the_policy_saw_it_through(server, jobs[:1])


@both_modes
@pytest.mark.parametrize("policy", [preset("VLLM"), preset("Orca"), own(Erratic)], ids=str)
def test_the_prefix_cache_can_be_reset_under_running_requests(policy, is_async):
    server = Server(policy, blocks=60, async_scheduling=is_async)
    resets = [5, 6, 20, 41, 60, 77]

    def reset():
        if resets and server.step >= resets[0]:
            del resets[0]
            assert server.scheduler.reset_prefix_cache(reset_running_requests=True)

    jobs = traffic(5, 25, shared=0.5)
    server.run(jobs, reset)
    assert not resets
    check_the_policy_saw_it_through(server, jobs)


@both_modes
def test_the_prefix_cache_can_be_reset_as_soon_as_a_request_with_a_reservation_has_left(is_async):
    server = Server(preset("Orca"), async_scheduling=is_async)
    results = []

    def reset():
        if not server.scheduler.requests:
            results.append(server.scheduler.reset_prefix_cache())

    server.run([job_of("leaves", 10, 200, cancel_after_ns=5 * STEP_NS)], reset)
    assert results[0]


@both_modes
def test_a_prompt_that_vllm_cuts_is_not_overtaken_for_ever(is_async):
    server = Server(
        preset("FCFS", token_budget=128, max_batch_size=64),
        max_num_batched_tokens=128,
        max_num_seqs=64,
        async_scheduling=is_async,
    )
    jobs = [job_of(f"s{index}", 4, 20, arrival=index) for index in range(100)]
    jobs.append(job_of("long", 245, 1, arrival=10))
    answers = server.run(jobs)
    assert answers["long"].finish <= 15
    check_the_policy_saw_it_through(server, jobs)


def test_an_adapter_too_many_waits_without_being_preempted():
    class Watching(Policy):
        def on_end(self, request, now):
            preemptions.append(request.preemptions)

    preemptions = []
    server = Server(own(Watching), enable_lora=True, max_loras=1)
    adapters = [LoRARequest(name, number, name) for number, name in enumerate("ab", 1)]
    jobs = [
        job_of(f"r{index}", 10, 5, extra={"lora_request": adapters[index // 2]})
        for index in range(4)
    ]
    answers = server.run(jobs)
    assert [answers[job.id].finish for job in jobs] == [5, 5, 10, 10]
    assert preemptions == [0] * 4


def test_nobody_is_admitted_while_vllm_is_paused():
    server = Server(preset("Priority", max_batch_size=1))

    def pause():
        is_paused = 2 <= server.step < 8
        server.scheduler.set_pause_state(
            PauseState.PAUSED_NEW if is_paused else PauseState.UNPAUSED
        )

    jobs = [job_of("first", 10, 20, priority=1), job_of("urgent", 10, 1, arrival=3)]
    answers = server.run(jobs, pause)
    assert answers["urgent"].finish == 9
    assert answers["first"].finish == 21


def test_a_request_joins_the_queue_once_its_grammar_is_compiled():
    server = Server(preset("FCFS"))
    waiting = SimpleNamespace(grammar=None)
    request = server.request_of(job_of("json", 10, 3))
    request.structured_output_request = waiting
    request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
    server.scheduler.add_request(request)

    def compile_at_step_4():
        if server.step == 4 and request.structured_output_request is waiting:
            request.structured_output_request = None  # the fake model takes no bitmask
            request.status = RequestStatus.WAITING

    answers = server.run([job_of("behind it", 10, 8)], compile_at_step_4)
    assert answers["behind it"].first_token == 1
    assert answers["json"].first_token == 5


def test_lookups_by_the_policy_leave_vllms_hit_rate_alone():
    def queries(policy):
        server = Server(policy, max_num_seqs=2)
        counted = []
        stats = server.scheduler.kv_cache_manager
        make = stats.make_prefix_cache_stats
        stats.make_prefix_cache_stats = lambda: counted.append(make()) or counted[-1]
        server.run(traffic(2, 20, shared=0.8))
        return sum(each.queries for each in counted)

    assert queries(preset("SGLang", max_batch_size=2)) == queries(None) > 0


def test_a_policy_sees_what_clients_send():
    class Watching(Policy):
        def on_end(self, request, now):
            seen[request.id] = (
                request.tenant,
                request.tier.name,
                request.tier.ttft_s,
                request.session,
                request.turn,
                request.priority,
                request.max_tokens,
                dict(request.extra),
                request.arrival_s,
                request.generated_tokens,
                request.finished,
            )

    seen = {}
    options = {"tiers": {"gold": {"ttft_s": 0.3}}, "slo": {"ttft_s": 2}}
    server = Server(own(Watching), options=options)
    tidy = {"tenant": "acme", "tier": "gold", "session": "s", "turn": 2, "tool": "grep"}
    odd = {"tenant": 7, "tier": ["gold"], "turn": "two"}
    jobs = [
        job_of("tidy", 10, 3, arrival=2, priority=-4, max_tokens=9, extra={"xargs": tidy}),
        job_of("odd", 10, 50, max_tokens=502, cancel_after_ns=10**7, extra={"xargs": odd}),
        job_of("measured", 10, 3, extra={"xargs": {"client_max_tokens": 0}}),
    ]
    server.run(jobs)
    assert seen == {
        "measured": ("", "default", 2, "", 0, 0, None, {}, 0.0, 3, True),
        "tidy": ("acme", "gold", 0.3, "s", 2, -4, 9, {"tool": "grep"}, 0.02, 3, True),
        "odd": ("7", "default", 2, "", 0, 0, None, {}, 0.0, 1, False),
    }
