"""The front process, which serves HTTP: how the engine starts it, and what it runs."""

import asyncio
import gc
import logging
import multiprocessing
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

import uvicorn

from engines.models.text import Tokenizer, tokenizer_if_any
from engines.runtime.realtime import allow_many_sockets
from engines.server.app import Endpoint, EndpointSettings
from engines.server.client import ENGINE_DIED, EngineClient, EngineFacts
from engines.server.link import Drained, Link
from engines.signals import ignoring_stop_signals
from research.errors import HeadwayError, InputError

BACKLOG = 2048  # connections that may wait to be accepted
LAST_WORDS_S = 10  # for clients to read their errors, once the engine has stopped


@dataclass(frozen=True, kw_only=True)
class FrontSettings:
    endpoint: EndpointSettings
    engine: EngineFacts
    tokenizer: str  # a hub name or a folder
    needs_tokenizer: bool  # otherwise, a model that has none is served token ids


@contextmanager
def front_process(listener: socket.socket, settings: FrontSettings) -> Iterator[socket.socket]:
    """Yields the engine's end of the link, once the front is listening. Leaving ends the front.

    The front takes over `listener`, which must be bound. It is closed here.
    """
    context = multiprocessing.get_context("spawn")
    engine_end, front_end = socket.socketpair()
    verdict, verdict_end = context.Pipe(duplex=False)
    process = context.Process(target=_main, args=(listener, front_end, verdict_end, settings))
    # The front goes on ignoring them. They reach a whole group, and the engine leads the drain.
    with listener, front_end, verdict_end, ignoring_stop_signals():
        process.start()
    with engine_end, verdict:
        try:
            _wait_for_start(verdict)
            yield engine_end
        finally:
            process.kill()
            process.join()


def _wait_for_start(verdict: Connection) -> None:
    try:
        error = verdict.recv()
    except EOFError:
        raise HeadwayError("the process that serves HTTP died while it was starting") from None
    if error:
        raise InputError(error)


def _main(
    listener: socket.socket, link_end: socket.socket, verdict: Connection, settings: FrontSettings
) -> None:
    _hide_torch()
    allow_many_sockets()
    try:
        tokenizer = _load_tokenizer(settings)
        _listen(listener)
    except InputError as error:
        verdict.send(str(error))
        return
    with suppress(BrokenPipeError):  # the link says so too, if the engine has died
        verdict.send("")
    gc.freeze()  # a full collection over the libraries' objects would stall every stream
    gc.set_threshold(100_000, 10, 10)
    # While a thread parses a long body, each write to a client waits this long for the GIL.
    sys.setswitchinterval(1e-4)
    asyncio.run(_serve(listener, link_end, settings, tokenizer))


def _listen(listener: socket.socket) -> None:
    """Two servers that start together can both bind one port, and only one can listen on it."""
    try:
        listener.listen(BACKLOG)
    except OSError as error:
        _, port, *_ = listener.getsockname()
        raise InputError(f"cannot listen on server.port {port}: {error}") from error


def _hide_torch() -> None:
    """If transformers can import it, it does, and takes twice the time and thrice the memory."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"


def _load_tokenizer(settings: FrontSettings) -> Tokenizer | None:
    if settings.needs_tokenizer:
        return Tokenizer(settings.tokenizer)
    return tokenizer_if_any(settings.tokenizer)


async def _serve(
    listener: socket.socket,
    link_end: socket.socket,
    settings: FrontSettings,
    tokenizer: Tokenizer | None,
) -> None:
    """Serves until it has drained, or the engine has died."""
    link = await Link.over(link_end)
    engine = EngineClient(link, settings.engine, tokenizer)
    app = Endpoint(engine, settings.endpoint).app
    server = _Server(uvicorn.Config(app, log_level="warning", lifespan="off", backlog=BACKLOG))

    async def serve_until_drained() -> None:
        await server.serve([listener])
        # A request that was stopped or aborted ends on the engine after its answer has.
        while not engine.is_idle:
            await asyncio.sleep(0.01)

    serving = asyncio.create_task(serve_until_drained())
    hearing = asyncio.create_task(engine.run(server.drain))
    done, _ = await asyncio.wait([serving, hearing], return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()  # raises what a fault of our own raised
    if serving.done():
        link.send(Drained())
        await link.close()
    else:
        logging.getLogger(__name__).error("error: %s, so the server is closing", ENGINE_DIED)
        server.drain()
        await asyncio.wait([serving], timeout=LAST_WORDS_S)


class _Server(uvicorn.Server):
    """Drains when it is told to, and leaves signals alone."""

    def drain(self) -> None:
        self.should_exit = True

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield
