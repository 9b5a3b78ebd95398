"""The benchmark beside vLLM. A second Headway server, of a tiny model, stands in for it."""

import json
import socket
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import replace

import psutil
import pytest

from engines.clients.remote import play_remote
from experiments.benchmarks import vllm
from experiments.benchmarks.server import headway_server
from experiments.config.compose import compose_setup
from research import HeadwayError, InputError
from tests.experiments.support import command, read

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "vocab_size": 256,
    "max_position_embeddings": 512,
}
SHIPPED = ["one_client", "clients_16", "clients_64", "clients_256", "chat", "long_prompts"]


def small(*names):
    """The overrides that shrink these workloads, and turn the others off."""
    overrides = [f"bench.vllm_workloads.{name}=null" for name in SHIPPED if name not in names]
    for name in names:
        keys = ["requests=3", "prompt_tokens=40", "output_tokens=3"]
        overrides += [f"bench.vllm_workloads.{name}.{key}" for key in keys]
    return overrides


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The overrides that serve the tiny model."""
    folder = tmp_path_factory.mktemp("tiny")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    backend = ["backend.device=cpu", "backend.kernels=reference", "backend.threads=1"]
    return [f"model.path={folder}", "model.weights=random", "kv.blocks=256", *backend]


@pytest.fixture(scope="module")
def stand_in(model, tmp_path_factory):
    setup = compose_setup(model, command="bench")
    with headway_server(setup, tmp_path_factory.mktemp("stand_in")) as url:
        yield url


@pytest.fixture
def bench(model, stand_in, monkeypatch):
    """Runs the suite in this process. The stand-in is both servers, which saves starting one."""
    monkeypatch.setattr(vllm, "headway_server", lambda *_: nullcontext(f"{stand_in}/"))

    def run(*overrides):
        overrides = [*model, f"bench.vllm_url={stand_in}", *small("one_client"), *overrides]
        setup = compose_setup(overrides, command="bench")
        options = setup.settings.bench
        vllm.bench_vllm(setup, options, options.vllm_url, run.saved.update)
        return run.saved

    run.saved = {}
    return run


def servers_of(folder):
    """The live processes that were started for this folder."""
    processes = psutil.process_iter(["cmdline"])
    return [each for each in processes if str(folder) in (each.info["cmdline"] or [])]


def test_a_url_plays_every_workload_against_both_and_ends_its_server(model, stand_in, tmp_path):
    overrides = [*model, *small(*SHIPPED), "policy=vllm", "policy.token_budget=77"]
    printed = command("bench", tmp_path, f"bench.vllm_url={stand_in}", *overrides)
    assert not servers_of(tmp_path / "out/headway")
    assert "ignored" not in printed.stderr
    assert "spared turning tokens into text" in printed.stderr
    assert printed.stdout.count("TTFT") == len(SHIPPED)

    workloads = read(tmp_path / "out/bench.json")["vllm"]["workloads"]
    assert list(workloads) == SHIPPED
    for entry in workloads.values():
        ours = [lap["tokens_per_s"] for lap in entry["rounds"]["Headway"]]
        theirs = [lap["tokens_per_s"] for lap in entry["rounds"]["vLLM"]]
        assert len(ours) == len(theirs) == 2
        assert entry["of_vllm"] == max(ours) / max(theirs)

    served = read(tmp_path / "out/headway/run/summary.json")
    assert served["config"]["policy"]["token_budget"] == 77
    requests = read(tmp_path / "out/headway/run/requests.csv")
    assert len(requests) == len(SHIPPED) * 3 * 3  # requests, in a warm-up and two rounds
    assert {request["cached_tokens"] for request in requests} == {"0"}


def test_both_get_the_same_requests_in_turns_and_never_twice(bench, stand_in, monkeypatch):
    plays = []

    def record(server, workload, vocab, seed, *rest):
        if workload.jobs:
            plays.append((server.url == stand_in, (tuple(workload.jobs), vocab, seed)))
        return play_remote(server, workload, vocab, seed, *rest)

    monkeypatch.setattr(vllm, "play_remote", record)
    for _ in range(2):
        bench("bench.repeats=1")
    to_peer, requests = zip(*plays, strict=True)
    assert to_peer == (False, True, True, False) * 2
    assert requests[::2] == requests[1::2]
    assert len({seed for _, _, seed in requests}) == 4


def test_a_refused_request_is_an_error_that_loses_no_earlier_workload(bench, monkeypatch):
    def refuse_the_second(server, workload, *rest):
        if workload.concurrency == 2:
            server = replace(server, extra_body={"n": 2})
        return play_remote(server, workload, *rest)

    monkeypatch.setattr(vllm, "play_remote", refuse_the_second)
    second = "{concurrency:2,requests:3,prompt_tokens:8,output_tokens:4}"
    with pytest.raises(HeadwayError, match=r"did not answer 3 of 3 .* rejected: HTTP 400"):
        bench(f"+bench.vllm_workloads.second={second}")
    assert list(bench.saved["workloads"]) == ["one_client"]


def test_workloads_that_cannot_run_are_refused_at_once(bench):
    with pytest.raises(InputError, match=r"vllm_workloads\.one_client has a request of 1,"):
        bench("bench.vllm_workloads.one_client.prompt_tokens=1500")
    with pytest.raises(InputError, match="every workload"):
        bench("bench.vllm_workloads.one_client=null")


def test_a_short_answer_is_an_error(bench, stand_in, monkeypatch):
    def cut_short(server, *rest):
        if server.url == stand_in:
            server = replace(server, extra_body={"max_tokens": 1})
        return play_remote(server, *rest)

    monkeypatch.setattr(vllm, "play_remote", cut_short)
    with pytest.raises(HeadwayError, match=r"vLLM did not answer .* had 1 tokens and not"):
        bench()


def test_a_peer_with_another_model_is_refused(bench):
    with pytest.raises(InputError, match=r"serves .*tiny.*, and the benchmark's model is .*gpt2"):
        bench("model=gpt2", "model.path=null")


def test_a_url_that_is_wrong_or_unreachable_is_named(bench):
    with pytest.raises(InputError, match=r"^bench\.vllm_url: must be of the form http"):
        bench("bench.vllm_url=nonsense")
    with pytest.raises(InputError, match=r"no password or query; put the key in \$VLLM_API_KEY$"):
        bench("bench.vllm_url='http://a:b@127.0.0.1'")
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        _, port = not_listening.getsockname()
        with pytest.raises(InputError, match=r"^bench\.vllm_url: cannot reach"):
            bench(f"bench.vllm_url=http://127.0.0.1:{port}")


def test_a_server_that_cannot_start_says_why(tmp_path):
    setup = compose_setup(["backend=simulator"], command="bench")
    with (
        pytest.raises(HeadwayError, match="serve needs backend=engine"),
        headway_server(setup, tmp_path),
    ):
        pass


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ties a child to its parent")
def test_the_server_ends_when_the_benchmark_is_killed(model, stand_in, tmp_path):
    line = [sys.executable, "-m", "experiments.bench", f"bench.vllm_url={stand_in}", *model]
    line += [*small("one_client"), "bench.repeats=100000", f"hydra.run.dir={tmp_path}"]
    with subprocess.Popen(line, stdout=subprocess.PIPE) as benchmark:
        benchmark.stdout.readline()  # its server is up
        servers = servers_of(tmp_path / "headway")
        benchmark.kill()
    assert servers
    deadline = time.monotonic() + 60
    while servers_of(tmp_path / "headway"):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_keys_that_do_not_apply_are_noticed():
    def notices(*overrides):
        return " ".join(compose_setup(list(overrides), command="bench").notices)

    url = "bench.vllm_url=http://127.0.0.1:8000"  # never contacted
    assert "without the engine suite" in notices(url, "bench.suites=[simulator]")
    assert "without bench.vllm_url" in notices("bench.vllm_workloads.chat.rate=1")
    assert "beside bench.vllm_url" in notices(url, "bench.workloads.benchmark.batch=2")
    assert not notices(url, "kv.blocks=8", "policy=vllm")
