"""The routes of `python -m experiments.serve`."""

import json
import os
import re
import subprocess
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.released.support import NO_VIEWS, command_line

pytestmark = pytest.mark.downloads

CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    overrides = ["server.port=0", "kv.blocks=16", "backend.kernels=reference", *NO_VIEWS]
    with subprocess.Popen(
        command_line("serve", *overrides),
        cwd=tmp_path_factory.mktemp("served"),
        env=os.environ | {"HEADWAY_API_KEY": ""},
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            announcement = next(line for line in server.stdout if "http://" in line)
            yield int(re.search(r":(\d+)/v1", announcement)[1])
        finally:
            server.kill()


def fetch(port, route, body=None):
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        if body is None:
            connection.request("GET", route)
        else:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", route, json.dumps(body), headers)
        response = connection.getresponse()
        text = response.read().decode()
    assert response.status == 200, text
    return text


def test_health_models_and_metrics(port):
    assert json.loads(fetch(port, "/health"))["status"] == "ok"
    (model,) = json.loads(fetch(port, "/v1/models"))["data"]
    assert {"id", "object", "created", "owned_by", "max_model_len"} <= set(model)
    assert "# TYPE " in fetch(port, "/metrics")


@pytest.mark.parametrize(
    ("route", "prompt", "field"),
    [
        ("/v1/completions", {"prompt": "Hello"}, "text"),
        ("/v1/chat/completions", {"messages": CHAT}, "message"),
    ],
)
def test_completions_whole_and_streamed(port, route, prompt, field):
    body = prompt | {"max_tokens": 2, "ignore_eos": True}
    answer = json.loads(fetch(port, route, body))
    assert field in answer["choices"][0]
    assert answer["usage"]["completion_tokens"] == 2
    assert fetch(port, route, body | {"stream": True}).endswith("data: [DONE]\n\n")
