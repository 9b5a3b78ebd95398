"""Drives vLLM's own `EngineCore` on a clock that counts steps."""

import random
from collections import defaultdict, deque
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from engines.vllm import bridge
from research.checking.harness import STEP_NS
from research.workloads.job import Job
from tests.in_vllm.fake_gpu import FakeExecutor, token_at

MODEL = str(Path(__file__).parent / "model")
BLOCK_SIZE = 16
CONTEXT = 512
IDLE_STEPS = 2_000  # with no step run, after which a request must be stuck


@dataclass
class Answer:
    """What a client got, and in which steps."""

    tokens: list = field(default_factory=list)
    first_token: int | None = None
    finish: int | None = None
    reason: str | None = None


class Server:
    def __init__(self, policy, *, blocks=4096, layers=("full",), options=None, **flags):
        """`policy` is a config's section, or None for vLLM alone. `flags` are vLLM's."""
        self.step = 0
        self.answers = defaultdict(Answer)
        self.batches = []  # the start of each step, its tokens by request, and whom it preempted
        flags = {
            "max_model_len": CONTEXT,
            "block_size": BLOCK_SIZE,
            "max_num_seqs": 2048,
            "max_num_batched_tokens": 8192,
            "async_scheduling": False,
        } | flags
        if policy is not None:
            flags["scheduler_cls"] = "engines.vllm.Scheduler"
            flags["additional_config"] = {"policy": policy, **(options or {})}
        executor = type("Executor", (FakeExecutor,), {"layers": layers})
        config = EngineArgs(
            model=MODEL,
            skip_tokenizer_init=True,
            enforce_eager=True,
            distributed_executor_backend=executor,
            num_gpu_blocks_override=blocks + 1,  # vLLM keeps one back
            **flags,
        ).create_engine_config()
        # Freezing the heap takes longer than a whole run.
        with patch.object(bridge, "time", self), patch("vllm.v1.engine.core.freeze_gc_heap"):
            self.engine = EngineCore(config, executor, True)
        self.scheduler = self.engine.scheduler
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.scheduler.use_v2_model_runner = True  # the fake reads what 0.26 sends to that one
        self._update_from_output = self.scheduler.update_from_output
        self.scheduler.update_from_output = self._end_step

    def monotonic_ns(self):
        return self.step * STEP_NS

    def time(self):
        return self.monotonic_ns() / 1e9

    def run(self, jobs, each_step=lambda: None):
        """Returns each job's answer. A job's `extra` may have `xargs`, and `Request`'s keywords."""
        arrivals = deque(sorted(jobs, key=lambda job: job.arrival_ns))
        leaving = [job for job in jobs if job.cancel_after_ns is not None]
        idle_steps = 0
        with patch.object(bridge, "time", self):
            while arrivals or self.scheduler.has_requests() or self.engine.batch_queue:
                now = self.monotonic_ns()
                while arrivals and arrivals[0].arrival_ns <= now:
                    self.engine.add_request(self.request_of(arrivals.popleft()))
                gone = [job.id for job in leaving if job.arrival_ns + job.cancel_after_ns <= now]
                self.engine.abort_requests(gone)
                each_step()
                idle_steps = 0 if self._turn() else idle_steps + 1
                assert idle_steps < IDLE_STEPS
                # A plan that runs nothing takes no time, unless the next ones are like it.
                if idle_steps > 3:
                    self.step += 1
        return dict(self.answers)

    def request_of(self, job):
        keywords = dict(job.extra or {})
        xargs = keywords.pop("xargs", {"tenant": job.tenant, "tier": job.tier.name})
        stops = expected_output(job)[-1:] if job.output_tokens < job.max_tokens else []
        params = SamplingParams(max_tokens=job.max_tokens, stop_token_ids=stops, extra_args=xargs)
        return Request(
            request_id=job.id,
            prompt_token_ids=list(job.token_ids),
            sampling_params=params,
            pooling_params=None,
            arrival_time=job.arrival_ns / 1e9,
            priority=int(job.priority),
            block_hasher=self.engine.request_block_hasher,
            **keywords,
        )

    def _turn(self):
        """One turn of vLLM's loop. Returns whether it launched or ended a step."""
        before = self.step
        by_client, has_launched = self.engine.step_fn()
        self.engine.post_step(has_launched)
        for outputs in (by_client or {}).values():
            for output in outputs.outputs:
                self._hear(output)
        return has_launched or self.step > before

    def _end_step(self, planned, result):
        if planned.num_scheduled_tokens:
            self.batches.append(
                [self.step, planned.num_scheduled_tokens, planned.preempted_req_ids]
            )
            self.step += 1
        return self._update_from_output(planned, result)

    def _hear(self, output):
        answer = self.answers[output.request_id]
        assert answer.finish is None
        if output.new_token_ids and not answer.tokens:
            answer.first_token = self.step
        answer.tokens += output.new_token_ids
        if output.finished:
            answer.finish = self.step
            answer.reason = str(output.finish_reason)


def expected_output(job):
    positions = range(job.prompt_tokens, job.prompt_tokens + job.output_tokens)
    return [token_at(job.id, position) for position in positions]


def job_of(id, prompt, output, *, arrival=0, **fields):
    """`prompt` is its tokens, or how many it has that no other job does."""
    if isinstance(prompt, int):
        prompt = random.Random(id).choices(range(100_000), k=prompt)
    fields = {"max_tokens": output} | fields
    return Job(id, len(prompt), output, arrival * STEP_NS, token_ids=tuple(prompt), **fields)


def traffic(seed, count, *, shared=0.0, untidy=False):
    """Bursts of mixed requests. `untidy` ones may stop early, or their clients may leave."""
    rng = random.Random(seed)
    prefixes = [rng.choices(range(100_000), k=rng.randint(20, 120)) for _ in range(3)]
    jobs = []
    arrival = 0
    for index in range(count):
        arrival += rng.choice([0, 0, 0, 1, 2, 5, 14])
        prompt = rng.choice(prefixes) if rng.random() < shared else []
        prompt = prompt + rng.choices(range(100_000), k=rng.randint(0 if prompt else 1, 150))
        output = rng.choice([1, 2, rng.randint(3, 30), rng.randint(30, 90)])
        fields = {"priority": rng.randint(0, 2), "tenant": rng.choice("abc")}
        if untidy and rng.random() < 0.3:
            fields["cancel_after_ns"] = rng.randint(0, 40) * STEP_NS
        if untidy and rng.random() < 0.3:
            fields["max_tokens"] = output + rng.randint(1, 30)
        jobs.append(job_of(f"r{index}", prompt, output, arrival=arrival, **fields))
    return jobs


def preset(name, **settings):
    return {"_target_": f"research.policies.{name}", **settings}
