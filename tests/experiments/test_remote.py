"""`backend=remote` against servers on loopback that behave as vLLM, SGLang, TGI and gateways do."""

import asyncio
import json
from itertools import combinations, takewhile

import numpy as np
import pytest
from aiohttp import web

from engines.clients.remote import play_remote
from engines.models.text import Tokenizer
from engines.runtime.realtime import Interruption
from engines.settings import RemoteSettings
from experiments import folder
from experiments.accuracy.scores import score
from experiments.accuracy.sources import read_measurements
from experiments.backends.remote import RemoteBackend
from experiments.config.compose import compose_setup
from research import InputError
from research.results.observed import ObservedResults
from research.results.window import WHOLE_RUN
from research.workloads.client import Workload
from research.workloads.job import Job
from tests.experiments.test_endpoints import END, TEXT, events, listening, other_server

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAUSE_S = 0.6
PAUSE, RESET, HANG = object(), object(), object()
DONE = b"data: [DONE]\n\n"
EMPTY = {"choices": [{"text": "", "finish_reason": None}]}
ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
SESSIONS = [
    "workload=multi_turn",
    "workload.requests=12",
    "workload.turns=3",
    "workload.think_s=0",
    "workload.system_prompt_tokens=64",
    "workload.prompt_tokens=40",
    "workload.output_tokens=8",
    "workload.concurrency=1",
]


def last(reason="length", text="ab"):
    return {"choices": [{"text": text, "finish_reason": reason}]}


def usage(tokens, **more):
    return {"choices": [], "usage": {"completion_tokens": tokens, **more}}


def delta(**fields):
    return {"choices": [{"delta": fields, "finish_reason": None}]}


async def perform(request, script):
    response = web.StreamResponse()
    await response.prepare(request)
    for step in script:
        if step is PAUSE:
            await asyncio.sleep(PAUSE_S)
        elif step is HANG:
            await asyncio.Future()
        elif step is RESET:
            request.transport.abort()
        elif isinstance(step, bytes):
            await response.write(step)
        else:
            await response.write(f"data: {json.dumps(step)}\n\n".encode())
    return response


def play_jobs(handler, jobs, concurrency=None):
    """Returns what was seen of each job, and their table."""
    workload = Workload(jobs, concurrency)
    with listening(handler) as (_, url, _):
        server = RemoteSettings(
            url=url.partition("=")[2], model="m", api_key_env="NO_KEY", timeout_s=30, extra_body={}
        )
        _, seen = play_remote(server, workload, 100, 0, lambda done: None, Interruption())
    return seen, ObservedResults(seen, workload).requests


def play_scripts(scripts, **job_fields):
    """Plays them all at once. Returns each one's row of the results, by its name."""

    async def handler(request):
        return await perform(request, scripts[(await request.json())["user"]])

    _, table = play_jobs(handler, [Job(name, 8, 2, tenant=name, **job_fields) for name in scripts])
    rows = [dict(zip(table, cells, strict=True)) for cells in zip(*table.values(), strict=True)]
    return {row["id"]: row for row in rows}


# Each has the script, the status, and a part of the reason.
ENDINGS = {
    "abort": ([TEXT, last("abort", ""), usage(1), DONE], "failed", "'abort'"),
    "error": ([TEXT, last("error"), usage(2), DONE], "failed", "'error'"),
    "filtered": ([TEXT, last("content_filter")], "failed", "'content_filter'"),
    "TGI's end token": ([last(""), last("eos_token")], "finished", ""),
    "reset after DONE": ([TEXT, last(), usage(2), DONE, RESET], "finished", ""),
    "reset before usage": ([TEXT, last(), PAUSE, RESET], "finished", ""),
    "reset half way": ([TEXT, PAUSE, RESET], "failed", "Error"),
    "never closed": ([TEXT, last(), DONE, HANG], "finished", ""),
    "SGLang's full queue": ([{"error": {"message": "full", "code": 503}}], "rejected", "full"),
    "a code as text": ([ROLE, {"error": {"message": "slow", "code": "429"}}], "rejected", "slow"),
    "TGI's overload": ([{"error": "busy", "error_type": "overloaded"}], "rejected", "busy"),
    "a status": ([{"error": {"message": "long", "http_status_code": 422}}], "rejected", "long"),
    "vLLM's dead engine": ([{"error": {"message": "dead", "code": 500}}], "failed", "dead"),
    "503 half way": ([TEXT, {"error": {"message": "gone", "code": 503}}], "failed", "gone"),
    "a negative count": ([TEXT, last(), usage(-5)], "failed", "completion_tokens"),
    "a huge count": ([TEXT, last(), usage(1e30)], "failed", "completion_tokens"),
    "a count of NaN": ([TEXT, last(), usage(float("nan"))], "failed", "completion_tokens"),
    "a negative prompt": ([TEXT, last(), usage(2, prompt_tokens=-1)], "failed", "prompt_tokens"),
    "huge hits": (
        [TEXT, last(), usage(2, prompt_tokens_details={"cached_tokens": 10**30})],
        "failed",
        "cached_tokens",
    ),
    "a count as a float": ([TEXT, last(), usage(2.0)], "finished", ""),
    "a count of 0": ([TEXT, last(), usage(0)], "finished", ""),
    "a plain answer": ([json.dumps(last()).encode()], "failed", "not a stream of tokens"),
    "a plain error": ([b'{"error": "over quota"}\n'], "failed", "over quota"),
    "no object": ([[1, 2]], "failed", "not the JSON of a completion"),
    "an event of 3 MB": ([TEXT, last(text="a" * 3_000_000), usage(2)], "finished", ""),
    "comments and odd bytes": (
        [b': ping\n\ndata:\n\ndata:{"choices":[{"text":"\xff\\ud800"}]}\r\n\r\n', last()],
        "finished",
        "",
    ),
    "no last newline": ([TEXT, f"data: {json.dumps(last())}".encode()], "finished", ""),
}


def test_a_request_ends_as_the_server_says_and_a_bad_answer_fails_only_its_own():
    rows = play_scripts({name: script for name, (script, _, _) in ENDINGS.items()})
    for name, (_, status, part) in ENDINGS.items():
        row = rows[name]
        assert row["status"] == status and part in row["reason"], row
        if status == "finished":
            assert row["output_tokens"] == 2, name
        else:
            assert not row["met_slo"] and 0 <= row["output_tokens"] <= 2, name
    assert rows["a code as text"]["output_tokens"] == 0


def test_a_load_balancers_cookie_is_not_sent_back():
    cookies = []

    async def handler(request):
        cookies.extend(request.cookies)
        response = events(last())
        response.set_cookie("replica", "0")
        return response

    with listening(handler) as (backend, url, model):
        by_name = url.replace("127.0.0.1", "localhost")  # aiohttp keeps no cookie of an address
        keys = ["workload.requests=2", "workload.concurrency=1"]
        setup = compose_setup([backend, by_name, model, *keys])
        run = RemoteBackend(setup).run(setup.workload())
    assert run.summary["requests"]["finished"] == 2 and not cookies


def test_a_buffered_stream_and_another_model_get_notices(tmp_path):
    async def handler(request):
        return events(TEXT, last(), usage(2))

    with other_server(handler) as play:
        run = play("workload.requests=3", "workload.output_tokens=2")
    assert any("3 responses came in one piece" in text for text in run.summary["run"]["notices"])
    folder.write_run(tmp_path, run)
    (measured,) = read_measurements(str(tmp_path))
    assert any("the server's model was m," in text for text in measured.setup.notices)
    assert list(score(measured.measured, measured.predict(measured.profile()))) == [
        "ttft_s",
        "e2e_s",
    ]


# Each has the script, its tokens, and whether a pause comes before the first and after it.
TIMINGS = {
    "late usage": ([TEXT, last(), PAUSE, usage(2), DONE], 2, False, False),
    "late close": ([TEXT, last(), usage(2), PAUSE], 2, False, False),
    "late finish_reason": ([TEXT, TEXT, PAUSE, END, usage(2)], 2, False, False),
    "late finish_reason, uncounted": ([TEXT, TEXT, PAUSE, END], 2, False, False),
    "usage in a choice": ([TEXT, last(), PAUSE, usage(2) | delta()], 2, False, False),
    "empty opening": ([EMPTY, PAUSE, TEXT, last(), usage(2)], 2, True, False),
    "empty openings, uncounted": ([EMPTY, EMPTY, PAUSE, TEXT, last()], 2, True, False),
    "empty opening, with drafts": ([EMPTY, PAUSE, TEXT, last(), usage(9)], 9, True, False),
    "role": ([ROLE, PAUSE, delta(content="a"), delta(content="b"), END, usage(2)], 2, True, False),
    "reasoning": ([ROLE, delta(reasoning="a"), PAUSE, delta(content="b"), END], 2, False, True),
    "half a character first": ([EMPTY, PAUSE, last(), usage(2)], 2, False, True),
    "an end token last": ([TEXT, PAUSE, last("stop", ""), usage(2)], 2, False, True),
    "no tokenizer": ([EMPTY, PAUSE, END, usage(2)], 2, False, True),
}


def test_latencies_run_to_the_first_and_the_last_token_and_to_no_other_event():
    rows = play_scripts({name: script for name, (script, *_) in TIMINGS.items()})
    for name, (_, tokens, waits_before, waits_after) in TIMINGS.items():
        row = rows[name]
        assert row["output_tokens"] == tokens, name
        assert (row["ttft_s"] > PAUSE_S) == waits_before, name
        assert (row["e2e_s"] - row["ttft_s"] > PAUSE_S / 2) == waits_after, name


def test_a_client_that_leaves_after_the_last_token_has_had_its_answer():
    scripts = {"whole": [TEXT, last(), PAUSE, usage(2)], "half": [TEXT, HANG]}
    rows = play_scripts(scripts, cancel_after_ns=round(PAUSE_S * 0.8e9))
    assert [row["status"] for row in rows.values()] == ["finished", "aborted"]


def test_only_a_connection_that_closes_as_it_is_reused_gets_a_second_try():
    used = []

    async def close_if_used(request):
        if request.transport in used:
            request.transport.close()
        used.append(request.transport)
        return events(TEXT, last())

    async def always_close(request):
        used.append(request.transport)
        request.transport.close()
        return web.Response()

    jobs = [Job(str(index), 8, 2) for index in range(6)]
    seen, table = play_jobs(close_if_used, jobs, concurrency=1)
    assert set(table["status"]) == {"finished"}
    assert any(each.resent for each in seen)

    used.clear()
    seen, table = play_jobs(always_close, jobs, concurrency=1)
    assert set(table["status"]) == {"failed"}
    assert len(used) <= len(jobs) + 1  # the first may reuse the connection that listed the models


def test_connections_are_reused_although_the_response_ends_after_done():
    connections = set()

    async def handler(request):
        connections.add(request.transport)
        return await perform(request, [TEXT, last(), DONE])

    play_jobs(handler, [Job(str(index), 8, 2) for index in range(20)], concurrency=1)
    assert len(connections) < 10


class Recorder:
    """A server that keeps each request's body, and counts its prompt with `encode`."""

    def __init__(self, encode=lambda body: body["prompt"]):
        self.encode = encode
        self.bodies = []
        self.paths = set()

    async def handle(self, request):
        body = await request.json()
        self.bodies.append(body)
        self.paths.add(request.path)
        return events(last(), usage(body["max_tokens"], prompt_tokens=len(self.encode(body))))

    def play(self, *overrides, runs=1):
        """Returns the last run, and each run's prompts as the server encoded them."""
        prompts = []
        with listening(self.handle) as remote:
            setup = compose_setup([*remote, *overrides])
            backend = RemoteBackend(setup)
            for _ in range(runs):  # as the probes of a search for capacity do
                self.bodies.clear()
                run = backend.run(setup.workload())
                prompts.append([self.encode(body) for body in self.bodies])
        return run, prompts


def shared(one, other):
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))))


def sharing(prompts):
    """The whole blocks of 16 that each pair has in common. One more token may match by chance."""
    return [shared(one, other) // 16 for one, other in combinations(prompts, 2)]


def notices(run):
    return " ".join(run.summary["run"]["notices"])


def trace(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ["workload=trace", f"workload.path={path}", "workload.concurrency=1"]


@pytest.mark.parametrize("source", ["sessions", "hashes", "token ids"])
def test_every_run_has_fresh_prompts_of_the_same_lengths_and_sharing(source, tmp_path):
    ids = [[1, *range(start, start + 40), *[tail] * 30] for start in (5, 9) for tail in (2, 3)]
    rows = [{"prompt_token_ids": each, "output_tokens": 1} for each in ids]
    if source == "hashes":
        lengths = {"timestamp": 0, "input_length": 1024, "output_length": 1}
        rows = [lengths | {"hash_ids": each} for each in ([1, 2], [1, 3], [4, 5])]
    workload = SESSIONS if source == "sessions" else trace(tmp_path / "work.jsonl", *rows)

    _, (planned, again) = Recorder().play(*workload, "backend.fresh_prompts=false", runs=2)
    assert planned == again and max(sharing(planned)) > 1
    _, probes = Recorder().play(*workload, runs=2)
    run, next_job = Recorder().play(*workload)
    for prompts in (*probes, *next_job):
        assert list(map(len, prompts)) == list(map(len, planned))
        assert sharing(prompts) == sharing(planned)
    for earlier, later in combinations([planned, *probes, *next_job], 2):
        assert max(shared(one, other) for one in earlier for other in later) < 4

    assert ("fresh_prompts=false" in notices(run)) == (source == "token ids")
    if source == "token ids":
        assert planned == ids
        assert [[each[0], *each[3:]] for each in probes[0]] == [[1, *each[3:]] for each in ids]


def test_unreported_hits_are_null_and_other_prompt_lengths_get_a_notice(tmp_path):
    answers = [usage(2, prompt_tokens=2048, prompt_tokens_details=None)] * 2
    answers += [usage(2, prompt_tokens=8000, prompt_tokens_details={"cached_tokens": 4000})]
    answers += [usage(2, prompt_tokens=8000)]

    async def handler(request):
        return events(TEXT, last(), answers.pop(0))

    sizes = ["workload.requests=2", "workload.prompt_tokens=8000", "workload.output_tokens=2"]
    with other_server(handler) as play:
        silent = play(*sizes)
        telling = play(*sizes)
    assert "2 prompts differently, at worst 2,048 tokens for 8,000" in notices(silent)
    assert "differently" not in notices(telling)
    assert telling.summary["cache_hit_rate"] == 0.25

    folder.write_run(tmp_path, silent)
    stored = folder.RunFolder(tmp_path)
    assert np.isnan(stored.requests()["cached_tokens"]).all()
    for summary in (stored.summary, stored.summarize(WHOLE_RUN)):
        assert summary["cache_hit_rate"] is None and summary["tokens"]["cached"] is None


@pytest.mark.parametrize(
    "given, sent", [([0, 2, -1], [0, 2, -1]), ([0.5, 0.25, 7], [1, 0, 2]), ([0, 1e10], [0, 1])]
)
def test_priorities_are_always_sent_as_integers_in_their_order(given, sent, tmp_path):
    rows = [{"prompt_tokens": 4, "output_tokens": 1, "priority": each} for each in given]
    server = Recorder()
    run, _ = server.play(*trace(tmp_path / "work.jsonl", *rows))
    assert json.dumps([body["priority"] for body in server.bodies]) == json.dumps(sent)
    assert ("its rank" in notices(run)) == (given != sent)
    assert "vllm_xargs" not in server.bodies[0]


def test_policy_fields_carry_what_a_policy_sees(tmp_path):
    row = {"prompt_tokens": 4, "output_tokens": 1, "tenant": "a", "session": "s", "think_s": 0}
    row |= {"tier": "premium", "cost": 1.5, "team": "x", "tags": ["y"]}
    server = Recorder()
    run, _ = server.play(
        *trace(tmp_path / "work.jsonl", row, row),
        "tiers=three",
        "backend.policy_fields=true",
        "+backend.extra_body={vllm_xargs:{mine:1},priority:null}",
    )
    expected = {"tenant": "a", "session": "s", "turn": 1, "cost": 1.5, "team": "x", "mine": 1}
    expected |= {"tier": "premium", "client_max_tokens": 0}
    assert server.bodies[1]["vllm_xargs"] == expected
    assert "priority" not in server.bodies[1]
    assert "values of tags were not" in notices(run)


@pytest.fixture(scope="module")
def encode():
    """Counts a prompt as a server does, with transformers alone."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)

    def encode(body):
        if "messages" not in body:
            return tokenizer.encode(body["prompt"])
        messages = body["messages"]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    return encode


@pytest.fixture
def few_words(monkeypatch):
    monkeypatch.setattr("experiments.backends.remote.MAX_TOKEN_ID", 3000)  # to be quick


@pytest.mark.downloads
@pytest.mark.parametrize("form, path", [("text", "/completions"), ("chat", "/chat/completions")])
def test_text_and_chat_have_the_workloads_lengths_and_sharing(form, path, encode, few_words):
    _, (planned,) = Recorder().play(*SESSIONS)
    server = Recorder(encode)
    overrides = [*SESSIONS, f"backend.prompts={form}", f"model.tokenizer={CHAT_MODEL}"]
    run, (first, second) = server.play(*overrides, runs=2)
    assert server.paths == {f"/v1{path}"}
    assert list(map(len, first)) == list(map(len, planned))
    for texts, ids in zip(combinations(first, 2), combinations(planned, 2), strict=True):
        assert abs(shared(*texts) - shared(*ids)) <= 7  # a template ends the turn before with 6
    assert shared(first[0], second[0]) < (4 if form == "text" else 28)  # it starts with 24
    assert "differently" not in notices(run) and "ignored" not in notices(run)


@pytest.mark.downloads
def test_a_workloads_own_prompts_keep_their_words_in_a_chat(encode, few_words, tmp_path):
    question = "What is the capital of France?"
    chat = [{"role": "user", "content": question}]
    rows = [
        {"prompt": chat},
        {"prompt_token_ids": list(range(9000, 9100)), "output_tokens": 1},
        {"prompt_tokens": 3, "output_tokens": 1},
    ]
    overrides = [*trace(tmp_path / "work.jsonl", *rows), "model=smollm2_135m"]
    overrides.append("workload.output_tokens=5")
    server = Recorder(encode)
    run, (prompts,) = server.play(*overrides, "backend.prompts=chat", "backend.fresh_prompts=false")
    assert server.bodies[0]["messages"] == chat
    assert list(map(len, prompts[:2])) == [len(Tokenizer(CHAT_MODEL).encode(chat)), 100]
    assert f"1 prompts differently, at worst {len(prompts[2])} tokens for 3" in notices(run)

    server.play(*overrides, "backend.prompts=chat")
    fresh = server.bodies[0]["messages"][0]["content"]
    assert fresh != question and fresh.endswith(" capital of France?")


def test_text_without_a_tokenizer_names_the_settings(tmp_path):
    with pytest.raises(InputError, match=r"backend\.prompts=text needs .* model\.tokenizer"):
        Recorder().play(
            "workload.requests=1", "backend.prompts=text", f"model.tokenizer={tmp_path}"
        )
