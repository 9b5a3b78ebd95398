"""`vllm serve` as a user starts it, with the fake model behind its HTTP server."""

import csv
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import time

import pytest
import vllm

from research import Policy
from tests.health import wait_until_healthy
from tests.in_vllm.fake_gpu import FakeExecutor
from tests.in_vllm.rig import MODEL


class PacedExecutor(FakeExecutor):
    def sample_tokens(self, *args, **kwargs):
        time.sleep(0.004)
        return super().sample_tokens(*args, **kwargs)


class Picky(Policy):
    """Serves the shortest prompt first, once all have come, and turns one tenant away."""

    max_batch_size = 1
    expected = 4

    def on_arrival(self, request, now):
        self.expected -= 1

    def rank(self, request, now):
        return request.prompt_tokens

    def admit(self, heads, now):
        return heads[0] if self.expected <= 0 else None

    def shed(self, now):
        return [request for request in self.replica.queue if request.tenant == "banned"]


def vllm_serve(*flags):
    from vllm.entrypoints.cli.main import main

    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # its engine must have the fake platform
    sys.argv = ["vllm", "serve", MODEL, "--host=127.0.0.1", "--skip-tokenizer-init", *flags]
    main()


@pytest.fixture
def url():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    flags = [
        f"--port={port}",
        "--enforce-eager",
        "--max-model-len=4096",
        "--max-num-batched-tokens=8192",
        "--num-gpu-blocks-override=1000",
        f"--distributed-executor-backend={__name__}.PacedExecutor",
        "--scheduler-cls=engines.vllm.Scheduler",
        "--additional-config=" + json.dumps({"policy": {"_target_": f"{__name__}.Picky"}}),
    ]
    # A fork has vLLM imported already.
    server = multiprocessing.get_context("fork").Process(target=vllm_serve, args=flags)
    server.start()
    url = f"http://127.0.0.1:{port}"
    try:
        wait_until_healthy(url, server.is_alive)
        yield url
    finally:
        server.terminate()
        server.join()


def test_the_load_generator_measures_a_policy_in_vllm_serve(url, tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text(
        "id,arrival_s,prompt_tokens,output_tokens,tenant\n"
        "long,0,900,40,a\n"
        "middle,0.02,300,40,a\n"
        "short,0.04,20,40,b\n"
        "unwanted,0.06,20,40,banned\n"
    )
    overrides = ["backend=remote", f"backend.url={url}", "backend.policy_fields=true"]
    overrides += ["workload=trace", f"workload.path={trace}", f"hydra.run.dir={tmp_path / 'run'}"]
    subprocess.run(
        [sys.executable, "-m", "experiments.run", *overrides, "report=false"], check=True
    )

    rows = {row["id"]: row for row in csv.DictReader((tmp_path / "run" / "requests.csv").open())}
    turned_away = "failed" if vllm.__version__.startswith("0.26") else "rejected"
    assert rows.pop("unwanted")["status"] == turned_away
    assert {(row["status"], row["output_tokens"]) for row in rows.values()} == {("finished", "40")}
    assert sorted(rows, key=lambda id: float(rows[id]["finished_s"])) == ["short", "middle", "long"]
