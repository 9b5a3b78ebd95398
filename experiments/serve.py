"""`python -m experiments.serve`: a policy behind an OpenAI-compatible endpoint.

Ctrl-C, SIGTERM or SIGHUP drains the server, and then writes what it served as a run.
"""

import asyncio
import gc
import ipaddress
import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from engines.runtime.journal import Journal
from engines.server.link import Drain, Link
from engines.signals import handle_stop_signals
from experiments import cli
from experiments.backends.engine import EngineBackend
from experiments.backends.summary import describe_run
from experiments.config import Setup
from experiments.config.commands import ServerSettings
from experiments.config.compose import trace_section
from experiments.folder.files import TRAFFIC
from experiments.folder.served import open_journal, write_served
from experiments.folder.writing import write_policy_profile
from experiments.reports import terminal
from experiments.reports.run import conclude, show_users_policy
from research.errors import InputError
from research.workloads.client import Workload

if TYPE_CHECKING:  # the front process imports this file too, and must not import torch
    from engines.runtime.service import Service
    from engines.server.front import FrontSettings

SHUT_DOWN = "the server shut down"


def serve(setup: Setup) -> None:
    options = setup.settings.server
    assert options, "conf/serve.yaml has the section"
    _check(setup)
    from engines.runtime.service import Service
    from engines.server.front import front_process

    out = setup.invocation.folder
    with (
        _bind(options) as listener,  # before the model loads, so a busy port is reported at once
        closing(EngineBackend(setup)) as backend,
    ):
        service = Service(backend.devices, setup.fleet(), backend.costs)
        if backend.profile:
            write_policy_profile(out, backend.profile)
        host, port, *_ = listener.getsockname()
        with (
            front_process(listener, _front_settings(setup, options, service)) as link_end,
            open_journal(out, _describe(setup, backend)) as file,
        ):
            journal = Journal(service, file, keep_prompts=options.record_prompts)
            announce = partial(_announce, setup, options, host, port)
            gc.freeze()  # a full collection over torch's objects would stall every stream
            gc.set_threshold(10_000, 10, 10)
            asyncio.run(_run_engine(service, journal, link_end, options.drain_s, announce))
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


def _front_settings(setup: Setup, options: ServerSettings, service: "Service") -> "FrontSettings":
    from engines.server.app import EndpointSettings
    from engines.server.client import EngineFacts
    from engines.server.front import FrontSettings

    model = setup.settings.model
    (tier,) = setup.settings.tiers.values()
    endpoint = EndpointSettings(
        names=model.served_names,
        api_key=os.environ.get(options.api_key_env, ""),
        max_body_bytes=options.max_body_bytes,
    )
    return FrontSettings(
        endpoint=endpoint,
        engine=EngineFacts.of(service, tier),
        tokenizer=model.tokenizer or model.source,
        needs_tokenizer=bool(model.tokenizer),
    )


def _announce(setup: Setup, options: ServerSettings, host: str, port: int) -> None:
    for text in setup.notices:  # loading the model may have added some
        terminal.notice(text)
    if not os.environ.get(options.api_key_env) and not ipaddress.ip_address(host).is_loopback:
        terminal.notice(
            f"anyone who can reach {host} can use this server; "
            f"set ${options.api_key_env} to require a key"
        )
    model = setup.settings.model.source
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    terminal.say(f"Serving {model} under {setup.labels.policy} at http://{address}/v1")
    show_users_policy(setup)


async def _run_engine(
    service: "Service",
    journal: Journal,
    link_end: socket.socket,
    drain_s: float,
    announce: Callable[[], None],
) -> None:
    """Serves until a signal comes, and then until the requests in flight end or time runs out."""
    from engines.server.front import LAST_WORDS_S
    from engines.server.relay import Relay

    link = await Link.over(link_end)
    relaying = asyncio.create_task(Relay(service, journal, link).run())
    serving = asyncio.create_task(service.run())
    saving = asyncio.create_task(journal.keep_saving())
    with _stop_signals() as (drain, hurry):
        announce()
        await asyncio.wait([relaying, drain], return_when=asyncio.FIRST_COMPLETED)
        link.send(Drain())
        await asyncio.wait([relaying, hurry], timeout=drain_s, return_when=asyncio.FIRST_COMPLETED)
    service.close(SHUT_DOWN)
    await serving
    await asyncio.wait([relaying], timeout=LAST_WORDS_S)
    saving.cancel()


@contextmanager
def _stop_signals() -> Iterator[tuple[asyncio.Task[Any], asyncio.Task[Any]]]:
    """Yields a task that ends at any signal to stop, and one that ends at a Ctrl-C after that.

    After the block they all do nothing, since the run is still unwritten.
    """
    loop = asyncio.get_running_loop()
    drain = asyncio.Event()
    hurry = asyncio.Event()

    def on_signal() -> None:
        loop.call_soon_threadsafe(drain.set)

    def on_ctrl_c(*_: object) -> None:
        event = hurry if drain.is_set() else drain
        loop.call_soon_threadsafe(event.set)

    handle_stop_signals(on_signal)
    signal.signal(signal.SIGINT, on_ctrl_c)
    try:
        yield loop.create_task(drain.wait()), loop.create_task(hurry.wait())
    finally:
        handle_stop_signals(lambda: None)


def _describe(setup: Setup, backend: EngineBackend) -> dict[str, Any]:
    limits = backend.devices.limits
    description = describe_run(setup, Workload([]), limits, backend.peak, backend.about())
    replay = trace_section(setup.invocation.folder / TRAFFIC)
    return description | {"config": setup.settings.config | {"workload": replay}}


if __name__ == "__main__":
    cli.main(serve, "serve")
