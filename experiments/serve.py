"""`python -m experiments.serve`: a policy behind an OpenAI-compatible endpoint.

Ctrl-C drains the server, and then writes what it served as a run.
"""

import asyncio
import gc
import ipaddress
import math
import os
import signal
import socket
import tempfile
from contextlib import closing
from importlib.util import find_spec
from typing import TYPE_CHECKING

from engines.runtime.journal import Journal
from engines.runtime.realtime import allow_many_sockets
from experiments import cli, folder
from experiments.backends.engine import EngineBackend
from experiments.config import Setup
from experiments.config.commands import ServerSettings
from experiments.config.compose import trace_section
from experiments.folder.traffic import write_traffic
from experiments.reports import terminal
from experiments.reports.run import conclude, show_users_policy
from research.core import Record
from research.errors import InputError
from research.workloads.client import Workload

if TYPE_CHECKING:
    from engines.runtime.frontend import Frontend

LAST_WORDS_S = 10  # after the drain, for the step in flight and for clients to read their errors
SHUT_DOWN = "the server shut down"


def serve(setup: Setup) -> None:
    options = setup.settings.server
    assert options, "conf/serve.yaml has the section"
    _check(setup)
    from engines.runtime.frontend import Frontend
    from engines.runtime.service import Service

    (tier,) = setup.settings.tiers.values()
    with (
        _bind(options) as listener,  # before the model loads, so a busy port is reported at once
        closing(EngineBackend(setup)) as backend,
        tempfile.TemporaryFile(dir=setup.invocation.folder) as file,
    ):
        service = Service(backend.devices, setup.fleet(), backend.costs)
        journal = Journal(service.cluster, file, keep_prompts=options.record_prompts)
        frontend = Frontend(service, backend.tokenizer(), journal, tier)
        # uvicorn raises the signal again once it has drained, when the run is still unwritten.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        gc.freeze()  # a full collection over torch's objects would stall every stream
        gc.set_threshold(10_000, 10, 10)
        asyncio.run(_listen(frontend, setup, options, listener))
        gc.unfreeze()
        record = journal.record()

    if record.jobs:
        _write_served(setup, backend, record)
    else:
        terminal.say("No request came, so there is no run to write")
    if service.failure:
        terminal.error(f"the engine failed: {service.failure}")
        raise SystemExit(1)


def _check(setup: Setup) -> None:
    if setup.settings.backend != "engine":
        raise InputError("serve needs backend=engine")
    if len(setup.settings.tiers) > 1:
        raise InputError("tiers cannot apply to serve: a request brings its own priority")
    if not all(map(find_spec, ("torch", "fastapi", "uvicorn", "prometheus_client"))):
        raise InputError('serve needs two extras: `make serve`, or pip install ".[engine,serve]"')


def _bind(options: ServerSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    listener = socket.socket(family, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((options.host, options.port))
    except OSError as error:
        listener.close()
        raise InputError(
            f"cannot listen on server.host {options.host}, server.port {options.port}: {error}"
        ) from error
    return listener


async def _listen(
    frontend: "Frontend", setup: Setup, options: ServerSettings, listener: socket.socket
) -> None:
    """Serves until a signal comes, and then until the requests in flight end or time runs out."""
    import uvicorn

    from engines.server.app import Endpoint

    host, port, *_ = listener.getsockname()
    key = os.environ.get(options.api_key_env, "")
    if not key and not ipaddress.ip_address(host).is_loopback:
        terminal.notice(
            f"anyone who can reach {host} can use this server; "
            f"set ${options.api_key_env} to require a key"
        )
    model = setup.settings.model
    names = [model.path] if model.path else [model.hub, model.name]
    config = uvicorn.Config(
        Endpoint(frontend, names, key, options.max_body_bytes).app,
        log_level="warning",
        lifespan="off",
        timeout_graceful_shutdown=math.ceil(options.drain_s) + LAST_WORDS_S,
    )
    server = uvicorn.Server(config)
    allow_many_sockets()
    listener.listen(config.backlog)
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    terminal.say(f"Serving {model.source} under {setup.labels.policy} at http://{address}/v1")
    show_users_policy(setup)

    async def end_the_drain() -> None:
        while not server.should_exit:
            await asyncio.sleep(0.1)
        await asyncio.sleep(options.drain_s)
        frontend.service.close(SHUT_DOWN)

    serving = asyncio.create_task(frontend.service.run())
    deadline = asyncio.create_task(end_the_drain())
    await server.serve([listener])
    deadline.cancel()
    frontend.service.close(SHUT_DOWN)
    await serving


def _write_served(setup: Setup, backend: EngineBackend, record: Record) -> None:
    """Writes the run, with traffic.jsonl as its workload, so that `validate` can replay it."""
    out = setup.invocation.folder
    traffic = out / "traffic.jsonl"
    jobs = sorted(record.jobs, key=lambda job: job.arrival_ns)
    run = backend.summarize(record, Workload(jobs, description=f"{len(jobs):,} requests over HTTP"))
    run.summary["config"] = setup.settings.config | {"workload": trace_section(traffic)}
    run.summary["run"]["labels"]["workload"] = traffic.name
    write_traffic(traffic, jobs, run.results.requests)
    folder.write_run(out, run)
    conclude(setup, run.summary)


if __name__ == "__main__":
    cli.main(serve, "serve")
