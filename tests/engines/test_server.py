"""A real server on loopback, in front of a tiny model, under pressure.

Both ends of its link are in this process, so that a test can see what the engine holds.
"""

import asyncio
import gc
import json
import socket
import tempfile
import threading
import tracemalloc
from collections import Counter
from contextlib import asynccontextmanager
from typing import NamedTuple

import aiohttp
import openai
import pytest
import tokenizers
import transformers
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from engines.models.text import Tokenizer
from engines.runtime import journal
from engines.runtime.service import Service
from engines.server.app import Endpoint, EndpointSettings
from engines.server.client import EngineClient, EngineFacts
from engines.server.link import Link
from engines.server.protocol import ChatCompletionRequest, CompletionRequest, Refusal
from engines.server.relay import Relay
from research.cluster.cluster import Fleet
from research.core import Sequence
from research.policies import FCFS
from research.results.metrics import summarize
from research.results.tables import Results
from research.workloads.client import Workload
from research.workloads.job import DEFAULT_TIER
from tests.engines.support import deploy, generated_by_transformers, mixed_jobs


class Answer(NamedTuple):
    status: int
    headers: dict
    text: str

    @property
    def error(self):
        return json.loads(self.text)["error"]


class Rig:
    """`gate` holds the model still, so that a test decides what happens between two steps."""

    def __init__(self, deployment, policy, file):
        self.service = Service(deployment, Fleet([policy]))
        (self.scheduler,) = self.service.cluster.schedulers
        self.journal = journal.Journal(self.service, file)
        self.file = file
        self.fault = None  # for the model to raise
        self.gate = threading.Event()
        self.gate.set()
        sample = deployment.model.sample

        def gated(rows, decodes):
            self.gate.wait()
            if self.fault:
                raise self.fault
            return sample(rows, decodes)

        deployment.model.sample = gated

    async def connect(self, tokenizer):
        self.links = [await Link.over(end) for end in socket.socketpair()]
        self.relay = Relay(self.service, self.journal, self.links[0])
        facts = EngineFacts.of(self.service, DEFAULT_TIER)
        self.client = EngineClient(self.links[1], facts, tokenizer)
        settings = EndpointSettings(names=["tiny", "org/tiny"], api_key="", max_body_bytes=10_000)
        self.endpoint = Endpoint(self.client, settings)

    def post(self, **fields):
        body = {"prompt": [1, 2, 3], "temperature": 0} | fields
        return self.session.post("/v1/completions", json=body)

    async def ask(self, **fields):
        async with self.post(**fields) as reply:
            return Answer(reply.status, reply.headers, await reply.text())

    async def health(self):
        async with self.session.get("/health") as reply:
            return reply.status

    def free_blocks(self):
        return self.scheduler.load().free_kv_tokens // self.scheduler.limits.block_size

    async def until(self, condition):
        async with asyncio.timeout(60):
            while not condition():
                await asyncio.sleep(0.002)

    async def metrics(self):
        async with self.session.get("/metrics") as reply:
            families = text_string_to_metric_families(await reply.text())
        samples = [sample for family in families for sample in family.samples]
        return {(sample.name, *sample.labels.values()): sample.value for sample in samples}


@pytest.fixture
def folder(tiny):
    _, folder = tiny()
    return folder


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """The text of token 7 is "<7>". Its chat template shows each name, and a variable."""
    vocab = {f"<{index}>": index for index in range(101)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    inner.decoder = tokenizers.decoders.Fuse()
    template = "{% for each in messages %}{{ each.name }} {{ each.content }} {% endfor %}{{ end }}"
    folder = tmp_path_factory.mktemp("tokenizer")
    whole = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template)
    whole.save_pretrained(folder)
    return Tokenizer(str(folder))


@asynccontextmanager
async def serving(path, policy=None, tokenizer=None, **settings):
    with (
        deploy(path, **settings) as deployment,
        socket.create_server(("127.0.0.1", 0), backlog=1024) as listener,
        tempfile.TemporaryFile() as file,
    ):
        rig = Rig(deployment, policy or FCFS(), file)
        await rig.connect(tokenizer)
        config = uvicorn.Config(rig.endpoint.app, log_level="warning", lifespan="off")
        server = uvicorn.Server(config)
        tasks = asyncio.gather(rig.service.run(), server.serve([listener]))
        ends = asyncio.gather(rig.relay.run(), rig.client.run(drain=lambda: None))
        host, port = listener.getsockname()
        try:
            unlimited = aiohttp.TCPConnector(limit=0)
            session = aiohttp.ClientSession(f"http://{host}:{port}", connector=unlimited)
            official = openai.AsyncOpenAI(base_url=f"http://{host}:{port}/v1", api_key="none")
            async with session as rig.session, official as rig.official:
                yield rig
        finally:
            rig.gate.set()
            rig.service.close()
            server.should_exit = True
            await tasks
            await rig.links[0].close()
            await ends
            await rig.links[1].close()


@pytest.mark.parametrize("state", ["queued", "streaming", "unstreamed"])
def test_a_client_that_leaves_is_aborted_and_freed(folder, state):
    async def main():
        async with serving(folder, FCFS(max_batch_size=1)) as rig:
            rig.gate.clear()
            ahead = [asyncio.create_task(rig.ask(max_tokens=5))] if state == "queued" else []
            await rig.until(lambda: rig.scheduler.load().running == len(ahead))
            leaver = asyncio.create_task(rig.ask(max_tokens=250, stream=state != "unstreamed"))
            await rig.until(lambda: rig.scheduler.requests == len(ahead) + 1)
            sequence = rig.scheduler.record.sequences[-1]
            if state != "queued":
                rig.gate.set()
                await rig.until(lambda: len(sequence.output_ids) >= 2)
                rig.gate.clear()
            leaver.cancel()
            await rig.until(lambda: sequence.cancelled_ns)
            rig.gate.set()
            await rig.until(lambda: sequence.ended_ns)
            assert sequence.status == "aborted"
            step_ends = rig.scheduler.record.end_ns
            wasted = [end for end in step_ends if sequence.cancelled_ns < end < sequence.ended_ns]
            assert len(wasted) <= 1
            assert all(answer.status == 200 for answer in await asyncio.gather(*ahead))
            assert rig.free_blocks() == 200

    asyncio.run(main())


def test_a_policy_sees_the_cap_that_a_client_sent(folder):
    caps = []

    class Watching(FCFS):
        def rank(self, request, now):
            caps.append(request.max_tokens)
            return 0

    async def main():
        async with serving(folder, Watching()) as rig:
            await rig.ask(max_tokens=3)

    asyncio.run(main())
    assert set(caps) == {3}


BAD = [
    ({"prompt": [-1]}, 400, "token id -1"),
    ({"prompt": [101]}, 400, "token id 101"),
    ({"prompt": []}, 400, "empty"),
    ({"prompt": ""}, 400, "empty"),
    ({"max_tokens": 0}, 400, "max_tokens"),
    ({"max_tokens": "5"}, 400, "max_tokens"),
    ({"max_tokens": 254}, 400, "exceed the model's context"),
    ({"prompt": [[1], [101]]}, 400, "token id 101"),
    ({"prompt": [[1]] * 257}, 400, "at most 256 prompts"),
    ({"prompt": [1] * 300}, 400, "its 316 tokens exceed the model's context"),
    ({"min_tokens": 17}, 400, "min_tokens is more than max_tokens"),
    ({"service_tier": "flex"}, 400, "service_tier is not supported"),
    ({"tool_choice": "required"}, 400, "tool_choice is not supported"),
    ({"top_logprobs": 1}, 400, "top_logprobs is not supported"),
    ({"prompt": "text"}, 400, "no tokenizer"),
    ({"temperature": float("nan")}, 400, "temperature"),
    ({"user": "\ud800"}, 400, "JSON"),
    ({"stop": ""}, 400, "stop: String should have at least 1"),
    ({"n": 2}, 400, "n is not supported"),
    ({"logprobs": 0}, 400, "logprobs is not supported"),
    ({"stream_options": {"typo": True}}, 400, "typo is not supported"),
    ({"model": "another"}, 404, "only the model tiny"),
    ({"prompt": [1] * 4000}, 413, "server.max_body_bytes"),
]


def test_bad_requests_are_refused_and_touch_nobody(tiny):
    model, folder = tiny()
    (job,) = mixed_jobs(1)

    async def main():
        async with serving(folder) as rig:
            ended = []
            tell_relay = rig.service.tell_ended

            def tell_ended(sequence, output):
                ended.append(sequence)
                tell_relay(sequence, output)

            rig.service.tell_ended = tell_ended
            rig.gate.clear()
            good = {"prompt": job.token_ids, "max_tokens": job.output_tokens, "temperature": 1e-9}
            neutral = {"n": 1, "echo": False, "stop": None}
            bystander = asyncio.create_task(rig.ask(**good, **neutral, stream=True))
            for body, status, message in BAD:
                answer = await rig.ask(**body)
                assert answer.status == status, answer.text
                assert message in answer.error["message"]
            for route, data, status in [
                ("/v1/completions", b"[" * 9000, 400),
                ("/v1/embeddings", b"{}", 404),
            ]:
                async with rig.session.post(route, data=data) as reply:
                    assert reply.status == status
                    assert "message" in (await reply.json())["error"]
            rig.gate.set()
            assert (await bystander).text.endswith("data: [DONE]\n\n")
            return ended[-1].output_ids

    assert [asyncio.run(main())] == generated_by_transformers(model, [job])


MANY = 20_000


@pytest.mark.parametrize(
    "kind, body",
    [
        (ChatCompletionRequest, {"messages": [1] * MANY}),
        (ChatCompletionRequest, {"messages": [{"role": "user", "content": [1] * MANY}]}),
        (ChatCompletionRequest, {"chat_template_kwargs": dict.fromkeys(range(MANY), ())}),
        (CompletionRequest, {"prompt": [None] * MANY}),
        (CompletionRequest, {"prompt": [[None] * MANY]}),
        (CompletionRequest, {"prompt": "a", "stop": [1] * MANY}),
        (CompletionRequest, {"prompt": "a", "metadata": dict.fromkeys(range(MANY), 1)}),
        (CompletionRequest, dict.fromkeys(range(MANY), 1)),
    ],
)
def test_a_body_that_is_all_faults_takes_little_more_memory_than_reading_it(kind, body):
    def peak_bytes(function):
        tracemalloc.start()
        try:
            function()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    def refuse():
        with pytest.raises(Refusal):
            kind.parse(raw)

    raw = json.dumps(body).encode()
    assert peak_bytes(refuse) < 2 * peak_bytes(lambda: json.loads(raw))


def test_a_list_of_prompts_has_a_choice_for_each_and_their_usage_summed(folder, tokenizer):
    prompts = ["<1> <2> <3> <4> <5>", "<6>", "<7> <8>"]
    fields = {"model": "tiny", "temperature": 0, "max_tokens": 4}

    async def main():
        async with serving(folder, tokenizer=tokenizer) as rig:
            create = rig.official.completions.create
            alone = [(await create(prompt=each, **fields)).choices[0].text for each in prompts]
            whole = await create(prompt=prompts, **fields)
            assert [(each.index, each.text) for each in whole.choices] == list(enumerate(alone))
            assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (8, 12)

            options = {"include_usage": True}
            stream = await create(prompt=prompts, stream=True, stream_options=options, **fields)
            *chunks, last = [chunk async for chunk in stream]
            assert last.usage == whole.usage
            for index, text in enumerate(alone):
                own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
                assert "".join(each.text for each in own) == text
                assert [each.finish_reason for each in own] == [None, None, None, "length"]

            rig.gate.clear()
            one_too_long = await rig.ask(prompt=[[1], [1] * 200], max_tokens=100)
            assert one_too_long.error["code"] == "context_length_exceeded"
            other = rig.scheduler.record.sequences[-2]
            await rig.until(lambda: other.cancelled_ns)

    asyncio.run(main())


def test_a_stop_string_cuts_the_answer_and_the_request_is_recorded_as_finished(folder, tokenizer):
    async def main():
        async with serving(folder, tokenizer=tokenizer) as rig:

            async def answer(**fields):
                body = json.loads((await rig.ask(max_tokens=200, **fields)).text)
                (choice,) = body["choices"]
                return choice["text"], choice["finish_reason"], body["usage"]["completion_tokens"]

            text, _, _ = await answer()
            words = [f"{word}>" for word in text.split(">")]
            assert await answer(stop="><") == (words[0][:-1], "stop", 2)
            assert await answer(stop="><", min_tokens=5) == ("".join(words[:5])[:-1], "stop", 6)

            await rig.until(lambda: rig.client.is_idle)
            _, stopped, _ = rig.scheduler.record.sequences
            assert stopped.status == "finished"
            assert 2 <= stopped.emitted < 200

    asyncio.run(main())


def test_what_the_official_client_may_send_is_served(folder, tokenizer, caplog):
    async def main():
        async with serving(folder, tokenizer=tokenizer) as rig:
            assert (await rig.official.models.retrieve("org/tiny")).id == "org/tiny"
            with pytest.raises(openai.NotFoundError, match="only the model tiny"):
                await rig.official.models.retrieve("org/another")

            async def chat(variables, **fields):
                return await rig.official.chat.completions.create(
                    model="tiny",
                    messages=[{"role": "user", "name": "<1>", "content": "<2>"}],
                    max_tokens=2,
                    extra_body={"chat_template_kwargs": variables},
                    **fields,
                )

            await chat(
                {"end": "<3>", "enable_thinking": False},
                metadata={"team": "search"},
                prompt_cache_key="key",
                safety_identifier="someone",
                service_tier="auto",
                tool_choice="auto",
                parallel_tool_calls=False,
                top_logprobs=0,
            )
            (sequence,) = rig.scheduler.record.sequences
            assert (sequence.job.token_ids, sequence.job.tenant) == ((1, 2, 3), "someone")
            assert "no use for 'enable_thinking'" in caplog.text
            with pytest.raises(openai.BadRequestError, match="cannot set chat_template"):
                await chat({"chat_template": "<4>"})

            for wanted in (False, True):
                options = {"include_obfuscation": wanted}
                async for chunk in await chat({}, stream=True, stream_options=options):
                    assert ("obfuscation" in chunk.to_dict()) == wanted
            padded = await rig.ask(stream=True, stream_options={"include_obfuscation": True})
            assert len({len(event) % 64 for event in padded.text.split("\n\n")[:-2]}) == 1

    asyncio.run(main())


def test_a_front_that_has_stopped_reading_holds_up_no_step(folder):
    async def main():
        async with serving(folder) as rig:
            to_front = rig.links[0]._writer
            to_front.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
            rig.links[1]._writer.transport.pause_reading()
            asking = asyncio.create_task(rig.ask(max_tokens=100))
            await rig.until(lambda: rig.scheduler.record.jobs)
            assert to_front.transport.get_write_buffer_size() > 0
            rig.links[1]._writer.transport.resume_reading()
            assert json.loads((await asking).text)["usage"]["completion_tokens"] == 100

    asyncio.run(main())


def test_when_the_model_raises_everyone_gets_an_error_and_health_says_503(folder):
    async def main():
        async with serving(folder, FCFS(max_batch_size=2)) as rig:

            def two_stream_and_one_waits():
                streaming = [each for each in rig.scheduler.record.sequences if each.output_ids]
                return len(streaming) == 2 and rig.scheduler.load().waiting == 1

            asks = [asyncio.create_task(rig.ask(max_tokens=250, stream=True)) for _ in range(3)]
            await rig.until(two_stream_and_one_waits)
            assert await rig.health() == 200
            rig.fault = RuntimeError("out of memory")
            answers = await asyncio.gather(*asks)
            # The two streams had already sent their status.
            assert sorted(answer.status for answer in answers) == [200, 200, 500]
            for answer in answers:
                assert '"error"' in answer.text
                assert "out of memory" in answer.text
            assert await rig.health() == 503
            assert (await rig.ask()).status == 503

    asyncio.run(main())


def test_a_full_queue_and_a_timeout_give_503_with_retry_after(folder):
    async def main():
        admission = {"max_queue": 1, "timeout_s": 0.05}
        async with serving(folder, FCFS(max_batch_size=1), admission=admission) as rig:
            rig.gate.clear()
            running = asyncio.create_task(rig.ask())
            await rig.until(lambda: rig.scheduler.load().running)
            queued = asyncio.create_task(rig.ask(stream=True))
            await rig.until(lambda: rig.scheduler.requests == 2)
            turned_away = await rig.ask(stream=True)
            await asyncio.sleep(0.06)
            rig.gate.set()
            for answer, code in [(turned_away, "rejected"), (await queued, "timed_out")]:
                assert answer.status == 503
                assert answer.headers["Retry-After"] == "1"
                assert answer.error["code"] == code
            assert (await running).status == 200

    asyncio.run(main())


def test_a_reader_that_has_stopped_holds_up_nobody(folder):
    async def main():
        async with serving(folder) as rig:
            stalled = asyncio.Event()
            messages = [{"type": "http.request", "body": b'{"prompt":[1],"stream":true}'}]

            async def receive():
                return messages.pop() if messages else await asyncio.Future()

            async def send(message):  # as a server's does when the socket's buffers are full
                stalled.set()
                await asyncio.Future()

            scope = {
                "type": "http",
                "method": "POST",
                "path": "/v1/completions",
                "headers": [],
                "query_string": b"",
            }
            reader = asyncio.create_task(rig.endpoint.app(scope, receive, send))
            await stalled.wait()
            answer = await rig.ask(max_tokens=40)
            assert json.loads(answer.text)["usage"]["completion_tokens"] == 40
            assert rig.free_blocks() == 200
            assert not reader.done()

    asyncio.run(main())


def test_hundreds_of_clients_some_leaving_each_end_once_in_bounded_memory(folder, monkeypatch):
    monkeypatch.setattr(journal, "MAX_REQUESTS", 32)

    async def client(rig, index):
        leaves = index % 5 == 0
        max_tokens = 240 if leaves else 6
        async with rig.post(prompt=[index % 101] * 9, max_tokens=max_tokens, stream=True) as reply:
            if leaves:
                await reply.content.readline()
            else:
                await reply.read()

    def sequences_alive():
        gc.collect()
        return len([each for each in gc.get_objects() if type(each) is Sequence])

    async def main():
        before = sequences_alive()
        async with serving(folder, FCFS(max_batch_size=32), blocks=120) as rig:
            await asyncio.gather(*(client(rig, index) for index in range(500)))
            await rig.until(lambda: not rig.service.outputs)
            assert rig.free_blocks() == 120
            assert sequences_alive() - before < 100
            metrics = await rig.metrics()
            rig.journal.close()
            rig.file.seek(0)
            lines = rig.file.readlines()
        # Wherever a crash cuts the file, the requests in flight are there with their tokens so far.
        for kept in range(1, len(lines), 4):
            record, is_whole = journal.read_journal(lines[:kept])
            results = Results(record, Workload(record.jobs))
            timeline = next(results.timeline())
            assert timeline["emitted"] @ timeline["steps"] == sum(results.requests["output_tokens"])
            assert not is_whole

        record, _ = journal.read_journal(lines)
        results = Results(record, Workload(record.jobs))
        assert sorted(map(int, results.requests["id"])) == list(range(500))
        assert Counter(results.requests["status"]) == {"finished": 400, "aborted": 100}
        assert metrics["headway_requests_total", "finished"] == 400
        assert metrics["headway_requests_total", "aborted"] == 100
        assert metrics["headway_kv_usage_ratio", "0"] == 0
        timeline = next(results.timeline())
        assert timeline["emitted"] @ timeline["steps"] == metrics["headway_tokens_total", "output"]
        mean_e2e_s = metrics["headway_e2e_seconds_sum",] / 400
        assert summarize(results)["e2e_s"]["mean"] == pytest.approx(mean_e2e_s)

    asyncio.run(main())
