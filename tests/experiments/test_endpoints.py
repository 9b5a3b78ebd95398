"""`serve` with the official client; and `backend=remote`, against it and against odd servers."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import openai
import psutil
import pytest
from aiohttp import web

from experiments.accuracy.correction.procedure import attempt_correction
from experiments.accuracy.correction.replays import errors_of
from experiments.accuracy.sources import read_measurements
from experiments.backends.remote import RemoteBackend
from experiments.config.compose import compose_setup
from research import InputError
from tests.experiments.support import QUIET, command, read

KEY = "sk-not-for-results"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]


@contextmanager
def served(folder, *overrides, **options):
    """Yields the server's process, which leads a group of its own, and its URL."""
    line = [sys.executable, "-m", "experiments.serve", "server.port=0", "hydra.run.dir=served"]
    line += [*overrides, *QUIET]
    env = os.environ | {"HEADWAY_API_KEY": KEY}
    options |= {"stdout": subprocess.PIPE, "text": True, "process_group": 0}
    with subprocess.Popen(line, cwd=folder, env=env, **options) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()


def front_of(process):
    children = psutil.Process(process.pid).children()
    (front,) = [child for child in children if "--multiprocessing-fork" in child.cmdline()]
    return front


@pytest.mark.downloads
def test_the_official_client_then_a_drain_and_a_replay(tmp_path):
    with served(tmp_path, "kv.blocks=64", "backend.dtype=float32") as (process, url):
        client = openai.OpenAI(base_url=url, api_key=KEY, max_retries=0)
        (model,) = [each.id for each in client.models.list()]
        assert client.models.retrieve(model).id == model
        assert not [each for each in front_of(process).memory_maps() if "libtorch" in each.path]
        answer = client.chat.completions.create(model=model, messages=CHAT, temperature=0)
        assert answer.choices[0].message.content == "The capital of France is Paris."
        assert answer.choices[0].finish_reason == "stop"

        sampled = {
            "model": model,
            "prompt": "\u65e5\u672c\u8a9e\u306e",
            "seed": 7,
            "max_tokens": 24,
            "extra_body": {"ignore_eos": True},
        }
        whole = client.completions.create(**sampled)
        *chunks, last = client.completions.create(
            **sampled, stream=True, stream_options={"include_usage": True}
        )
        assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
        assert last.usage.completion_tokens == whole.usage.completion_tokens == 24
        assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason == "length"

        async def stream():
            async with openai.AsyncOpenAI(base_url=url, api_key=KEY) as other:
                parts = [
                    {"role": "user", "content": [{"type": "text", "text": CHAT[0]["content"]}]}
                ]
                chunks = await other.chat.completions.create(
                    model=model, messages=parts, temperature=0, stop="nce is", stream=True
                )
                return "".join([chunk.choices[0].delta.content async for chunk in chunks])

        assert asyncio.run(stream()) == "The capital of Fra"
        with pytest.raises(openai.BadRequestError, match="presence_penalty is not supported"):
            client.chat.completions.create(model=model, messages=CHAT, presence_penalty=1)
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()

        in_flight = client.completions.create(**sampled | {"max_tokens": 60}, stream=True)
        os.killpg(process.pid, signal.SIGINT)  # as Ctrl-C does
        assert len(list(in_flight)) == 60
        assert process.wait(60) == 0

    summary = read(tmp_path / "served/summary.json")
    traffic = (tmp_path / "served/traffic.jsonl").read_text()
    assert summary["requests"]["finished"] == summary["requests"]["submitted"] == 5
    assert "prompt_token_ids" not in traffic
    # The chat that set no cap was given all the room there was, which is no cap of its client's.
    assert [json.loads(line).get("max_tokens") for line in traffic.splitlines()][-2:] == [None, 60]
    command("run", tmp_path, "workload=trace", "workload.path=served/traffic.jsonl", *QUIET)
    replayed = read(tmp_path / "out/summary.json")
    for kind in ("prompt", "output"):
        assert replayed["tokens"][kind] == summary["tokens"][kind]


def test_remote_against_our_server_then_calibrate_and_validate(tmp_path, tiny):
    _, model_folder = tiny()
    model = f"model.path={model_folder}"
    # On a busy machine two threads wait for each other at every kernel. Steps then take so long
    # that the fit takes the latencies for milliseconds, and refuses them.
    with served(tmp_path, model, "kv.blocks=400", "backend.threads=1") as (process, url):
        (tmp_path / "work.csv").write_text(
            "prompt_tokens,output_tokens\n" + "20,12\n" * 30 + "250,50\n"
        )
        remote = (
            "backend=remote",
            f"backend.url={url}",
            model,
            "workload=trace",
            "workload.path=work.csv",
            "workload.rate=30",
        )
        keyless = command("run", tmp_path, *remote, ok=False, env={"OPENAI_API_KEY": ""})
        assert "put its key in $OPENAI_API_KEY" in keyless.stderr
        command("run", tmp_path, *remote, env={"OPENAI_API_KEY": KEY})
        process.terminate()
        assert process.wait(60) == 0
    (tmp_path / "out").rename(tmp_path / "remote")
    ours = read(tmp_path / "remote/summary.json")
    theirs = read(tmp_path / "served/summary.json")
    assert ours["requests"] == theirs["requests"]
    assert (ours["requests"]["finished"], ours["requests"]["rejected"]) == (30, 1)
    assert ours["tokens"]["output"] == theirs["tokens"]["output"] == 360
    assert ours["ttft_s"]["mean"] > theirs["ttft_s"]["mean"] and ours["steps"] is None
    assert "exceed the model's context" in read(tmp_path / "remote/requests.csv")[-1]["reason"]
    assert (tmp_path / "remote/report.html").exists()
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        assert KEY.encode() not in path.read_bytes(), path

    # Whether an H100's profile is then accepted for this CPU depends on the machine.
    trial = attempt_correction(
        read_measurements(str(tmp_path / "remote")), ["step_s", "frontend_s"]
    )
    assert [len(part.rows) for (part,) in trial.split] == [20, 10]
    assert errors_of(trial.split.fitted, trial.fitted)["tpot_s"].of_mean < 0.5


@pytest.mark.downloads
def test_a_request_that_outlasts_the_drain_is_failed_with_the_reason(tmp_path):
    settings = ["model=gpt2", "model.weights=random", "kv.blocks=70", "server.drain_s=0.01"]
    with served(tmp_path, *settings) as (process, url):
        chunks = openai.OpenAI(base_url=url, api_key=KEY).completions.create(
            model="gpt2", prompt=[1], max_tokens=1000, stream=True, extra_body={"ignore_eos": True}
        )
        process.terminate()
        with pytest.raises(openai.APIError, match="the server shut down"):
            list(chunks)
        assert process.wait(60) == 0
    assert read(tmp_path / "served/requests.csv")[0]["reason"] == "the server shut down"
    refused = command("validate", tmp_path, "validate.runs=served", ok=False)
    assert "no request finished" in refused.stderr


@contextmanager
def served_with_a_request_held(folder, model):
    """Yields the server's process, and the future answer to a request that it never admits."""
    (folder / "mine.py").write_text(
        "from research import Policy\n"
        "class Mine(Policy):\n"
        "    def admit(self, heads, now):\n"
        "        return None\n"
        "    def wake_at(self, now):\n"
        "        return now + 0.1\n"
        "    def on_arrival(self, request, now):\n"
        "        print('arrived', flush=True)\n"
    )
    settings = [f"model.path={model}", "policy._target_=mine.Mine"]
    settings += ["kv.blocks=64", "backend.kernels=reference"]
    with (
        ThreadPoolExecutor(1) as pool,
        served(folder, *settings, stderr=subprocess.PIPE) as (process, url),
    ):
        client = openai.OpenAI(base_url=url, api_key=KEY, max_retries=0)
        answer = pool.submit(client.completions.create, model=model, prompt=[1])
        assert "arrived\n" in process.stdout
        yield process, answer


def test_when_the_engine_is_killed_its_front_tells_the_clients_and_ends(tmp_path, tiny):
    _, model = tiny()
    with served_with_a_request_held(tmp_path, model) as (process, answer):
        process.kill()
        with pytest.raises(openai.InternalServerError, match="the engine's process died"):
            answer.result()
        _, errors = process.communicate(timeout=60)  # which waits for all who share its pipes
    assert "error: the engine's process died" in errors
    assert "Traceback" not in errors


def test_when_the_front_is_killed_the_engine_writes_its_run_and_ends(tmp_path, tiny):
    _, model = tiny()
    with served_with_a_request_held(tmp_path, model) as (process, _):
        front_of(process).kill()
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 1
    assert "the process that serves HTTP died" in errors
    assert "Traceback" not in errors
    assert "serves HTTP died" in read(tmp_path / "served/requests.csv")[0]["reason"]


@contextmanager
def listening(handler):
    """Yields the overrides that aim a run at a server with this handler."""
    loop = asyncio.new_event_loop()
    app = web.Application()
    app.router.add_post("/v1/completions", handler)
    app.router.add_post("/v1/chat/completions", handler)
    runner = web.AppRunner(app, handler_cancellation=True)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=512).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    url = "backend.url=http://{}:{}".format(*runner.addresses[0])
    try:
        yield ["backend=remote", url, "backend.model=m"]
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


@contextmanager
def other_server(handler):
    """Yields a function that plays a workload against a server with this handler."""

    def play(*overrides):
        burst = ["workload=fixed", "workload.arrivals=all_at_once"]
        setup = compose_setup([*remote, *burst, *overrides])
        return RemoteBackend(setup).run(setup.workload())

    with listening(handler) as remote:
        yield play


def events(*contents):
    return web.Response(
        text="".join(f"data: {json.dumps(content)}\r\n\r\n" for content in contents)
    )


TEXT = {"choices": [{"text": "ab"}]}
END = {"choices": [{"text": "", "finish_reason": "length"}]}


def test_there_is_no_hidden_connection_limit_and_tokens_are_counted_from_usage():
    everyone = asyncio.Barrier(150)

    async def handler(request):
        await everyone.wait()
        return events(TEXT, TEXT, END, {"choices": [], "usage": {"completion_tokens": 128}})

    with other_server(handler) as play:
        summary = play("workload.requests=150", "backend.timeout_s=30").summary
    assert summary["requests"]["finished"] == 150
    assert summary["tokens"]["output"] == 150 * 128
    assert summary["itl_s"]["p90"] == 0


def test_each_failure_is_recorded_with_its_request_and_without_the_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    answers = [
        lambda request: web.Response(status=500, text=f"bad {request.headers['Authorization']}"),
        lambda request: web.Response(status=503),
        lambda request: events(TEXT),
        lambda request: events(TEXT, {"error": {"message": "lost"}}),
        lambda request: web.Response(text="data: {not json\n\n"),
        lambda request: events(TEXT, END),
    ]

    async def handler(request):
        return answers.pop(0)(request) if answers else await asyncio.Future()

    with other_server(handler) as play:
        run = play("workload.requests=7", "workload.concurrency=1", "backend.timeout_s=1")
        left = play("workload.requests=1", "workload.cancel_after_s=0.05")
    table = run.results.requests
    expected = [
        ("failed", "bad Bearer [key]"),
        ("rejected", "503"),
        ("failed", "finish_reason"),
        ("failed", "lost"),
        ("failed", "JSON"),
        ("finished", ""),
        ("failed", "Timeout"),
    ]
    assert table["status"].tolist() == [status for status, _ in expected]
    for reason, (_, part) in zip(table["reason"], expected, strict=True):
        assert part in reason
    for part in ("no usage", "ignore_eos"):
        assert any(part in notice for notice in run.summary["run"]["notices"])
    assert left.summary["requests"]["aborted"] == 1


def test_a_client_that_falls_behind_says_so_and_times_from_the_plan():
    async def handler(request):
        return events(TEXT, END)

    with other_server(handler) as play:
        summary = play("workload.requests=100", "workload.prompt_tokens=100000").summary
    assert any("fell behind" in notice for notice in summary["run"]["notices"])
    assert summary["ttft_s"]["max"] >= summary["run"]["remote"]["lag_p99_s"]


@pytest.mark.parametrize(
    "overrides, message",
    [
        ([], "backend.url must be set"),
        (["backend.url=localhost"], "http://"),
        (["backend.url='http://a:b@127.0.0.1'"], "password"),
    ],
)
def test_there_is_no_default_url_and_a_bad_one_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        setup = compose_setup(["backend=remote", "workload.requests=1", *overrides])
        RemoteBackend(setup).run(setup.workload())
