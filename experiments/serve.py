"""`python -m experiments.serve`: a policy behind an OpenAI-compatible endpoint.

Ctrl-C, SIGTERM or SIGHUP drains the server, and then writes what it served as a run.
"""

import asyncio
import gc
import ipaddress
import math
import os
import socket
from contextlib import closing
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from engines.runtime.journal import Journal
from engines.runtime.realtime import allow_many_sockets
from engines.signals import handle_stop_signals
from experiments import cli
from experiments.backends.engine import EngineBackend
from experiments.backends.summary import describe_run
from experiments.config import Setup
from experiments.config.commands import ServerSettings
from experiments.config.compose import trace_section
from experiments.folder.served import TRAFFIC, open_journal, write_served
from experiments.folder.writing import write_policy_profile
from experiments.reports import terminal
from experiments.reports.run import conclude, show_users_policy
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

    out = setup.invocation.folder
    (tier,) = setup.settings.tiers.values()
    with (
        _bind(options) as listener,  # before the model loads, so a busy port is reported at once
        closing(EngineBackend(setup)) as backend,
    ):
        service = Service(backend.devices, setup.fleet(), backend.costs)
        tokenizer = backend.tokenizer()
        if backend.profile:
            write_policy_profile(out, backend.profile)
        with open_journal(out, _describe(setup, backend)) as file:
            journal = Journal(service, file, keep_prompts=options.record_prompts)
            frontend = Frontend(service, tokenizer, journal, tier)
            gc.freeze()  # a full collection over torch's objects would stall every stream
            gc.set_threshold(10_000, 10, 10)
            asyncio.run(_listen(frontend, journal, setup, options, listener))
            gc.unfreeze()
            journal.close()

    summary = write_served(out)
    if summary:
        conclude(setup, summary)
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
    frontend: "Frontend",
    journal: Journal,
    setup: Setup,
    options: ServerSettings,
    listener: socket.socket,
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

    def drain() -> None:
        server.should_exit = True

    # For good: uvicorn raises a signal again once it has drained, when the run is still unwritten.
    handle_stop_signals(drain)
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
    saving = asyncio.create_task(journal.keep_saving())
    await server.serve([listener])
    saving.cancel()
    deadline.cancel()
    frontend.service.close(SHUT_DOWN)
    await serving


def _describe(setup: Setup, backend: EngineBackend) -> dict[str, Any]:
    limits = backend.devices.limits
    description = describe_run(setup, Workload([]), limits, backend.peak, backend.about())
    replay = trace_section(setup.invocation.folder / TRAFFIC)
    return description | {"config": setup.settings.config | {"workload": replay}}


if __name__ == "__main__":
    cli.main(serve, "serve")
