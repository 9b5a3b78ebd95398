"""`python -m experiments.serve`: a policy behind an OpenAI-compatible endpoint. Ctrl-C drains it and writes the run."""

import asyncio
import gc
import ipaddress
import json
import math
import os
import signal
import socket
import tempfile
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from engines.runtime.journal import Journal
from engines.runtime.realtime import allow_many_sockets
from experiments import cli, folder, terminal
from experiments.backends.engine import EngineBackend
from experiments.config import Setup, trace_section
from experiments.run import conclude
from research.errors import InputError
from research.results.tables import Table
from research.settings import Count, Duration, build
from research.workloads.client import Workload
from research.workloads.job import Job

if TYPE_CHECKING:
    from engines.runtime.frontend import Frontend

LAST_WORDS_S = 10  # after the drain, for the step in flight and for clients to read their errors


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str
    port: Annotated[int, "a whole number from 0 to 65535", lambda port: 0 <= port <= 65535]
    api_key_env: str
    max_body_bytes: Count
    drain_s: Duration
    record_prompts: bool


def serve(setup: Setup) -> None:
    settings, path = (
        build(ServerSettings, setup.config["server"], "server"),
        setup.invocation.folder,
    )
    if not setup.on_engine:
        raise InputError("serve needs backend=engine")
    if len(setup.tiers) > 1:
        raise InputError("tiers cannot apply to serve: a request brings its own priority")
    if not all(map(find_spec, ("torch", "fastapi", "uvicorn", "prometheus_client"))):
        raise InputError('serve needs two extras: `make serve`, or pip install ".[engine,serve]"')
    from engines.runtime.frontend import Frontend
    from engines.runtime.service import Service

    with (
        _bind(settings) as listener,
        closing(EngineBackend(setup)) as backend,
        tempfile.TemporaryFile(dir=path) as file,
    ):
        service = Service(backend.devices, setup.fleet(), backend.costs)
        journal = Journal(service.cluster, file, keep_prompts=settings.record_prompts)
        frontend = Frontend(service, backend.tokenizer(), journal, *setup.tiers.values())
        # uvicorn raises the signal again once it has drained, when the run is still unwritten.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        gc.freeze()  # a full collection over torch's objects would stall every stream
        gc.set_threshold(10_000, 10, 10)
        asyncio.run(_listen(frontend, setup, settings, listener))
        gc.unfreeze()
        record = journal.record()
    if jobs := sorted(record.jobs, key=lambda job: job.arrival_ns):
        setup.config["workload"] = trace_section(
            path / "traffic.jsonl"
        )  # so that `validate` replays what was served
        run = backend.summarize(
            record, Workload(jobs, description=f"{len(jobs):,} requests over HTTP")
        )
        run.summary["run"]["labels"]["workload"] = "traffic.jsonl"
        _write_traffic(path / "traffic.jsonl", jobs, run.results.requests)
        folder.write_run(path, run)
        conclude(setup, run.summary)
    else:
        terminal.say("No request came, so there is no run to write")
    if service.failure:
        terminal.error(f"the engine failed: {service.failure}")
        raise SystemExit(1)


def _bind(settings: ServerSettings) -> socket.socket:
    """Before the model loads, so that a busy port is reported at once."""
    listener = socket.socket(
        socket.AF_INET6 if ":" in settings.host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        raise InputError(
            f"cannot listen on server.host {settings.host}, server.port {settings.port}: {error}"
        ) from error
    return listener


async def _listen(
    frontend: "Frontend", setup: Setup, settings: ServerSettings, listener: socket.socket
) -> None:
    import uvicorn

    from engines.server.app import Endpoint

    (host, port), key = listener.getsockname()[:2], os.environ.get(settings.api_key_env, "")
    if not key and not ipaddress.ip_address(host).is_loopback:
        terminal.notice(
            f"anyone who can reach {host} can use this server; set ${settings.api_key_env} to require a key"
        )
    names = [setup.model.path] if setup.model.path else [setup.model.hub, setup.model.name]
    app = Endpoint(frontend, names, key, settings.max_body_bytes).app
    patience_s = math.ceil(settings.drain_s) + LAST_WORDS_S
    server = uvicorn.Server(
        uvicorn.Config(
            app, log_level="warning", lifespan="off", timeout_graceful_shutdown=patience_s
        )
    )
    allow_many_sockets()
    listener.listen(server.config.backlog)
    terminal.say(
        f"Serving {names[0]} under {setup.labels['policy']} at http://{f'[{host}]' if ':' in host else host}:{port}/v1"
    )

    async def end_the_drain() -> None:
        while not server.should_exit:
            await asyncio.sleep(0.1)
        await asyncio.sleep(settings.drain_s)
        frontend.service.close("the server shut down")

    serving, deadline = (
        asyncio.create_task(frontend.service.run()),
        asyncio.create_task(end_the_drain()),
    )
    await server.serve([listener])
    deadline.cancel()
    frontend.service.close("the server shut down")
    await serving


def _write_traffic(path: Path, jobs: list[Job], requests: Table) -> None:
    """A native workload file. A request that did not finish keeps the length that it asked for."""
    with folder.atomic(path) as partial, partial.open("w", encoding="utf-8") as file:
        for index, job in enumerate(jobs):
            status, arrival_s = requests["status"][index], float(requests["arrival_s"][index])
            row = {
                "format_version": folder.FORMAT_VERSION,
                "id": job.id,
                "arrival_s": arrival_s,
                "prompt_tokens": job.prompt_tokens,
                "output_tokens": int(requests["output_tokens"][index])
                if status == "finished"
                else job.output_tokens,
                "priority": job.priority,
                "tenant": job.tenant,
                "cancel_after_s": float(requests["cancelled_s"][index]) - arrival_s
                if status == "aborted"
                else None,
            }
            file.write(
                json.dumps(row | ({"prompt_token_ids": job.token_ids} if job.token_ids else {}))
                + "\n"
            )


if __name__ == "__main__":
    cli.main(serve, "serve")
