"""What the front process and the engine's say to each other, and the socket that carries it."""

import asyncio
import pickle
import socket
import struct
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import NamedTuple, Self

from research.core import Load
from research.workloads.job import Job

_SIZE = struct.Struct("!Q")  # of the batch of messages that follows it

# From the front


class Submit(NamedTuple):
    """The engine answers with any number of `Tokens` and then `Ended`, or else with `Unserved`."""

    job: Job


class Stop(NamedTuple):
    """The request's text has stopped, perhaps at a stop string, which only the front can see."""

    id: str


class Abort(NamedTuple):
    id: str


class AskStatus(NamedTuple):
    """The engine answers each with a `Status`."""


class Drained(NamedTuple):
    """The front's last message. If the link closes without it, the front has died."""


# From the engine


class Tokens(NamedTuple):
    """What one step has generated. The lists have an item for each token."""

    owners: list[str]  # the ids of the requests
    tokens: list[int]
    cached_tokens: list[int]  # of each owner's prompt


class Ended(NamedTuple):
    id: str
    status: str
    reason: str
    was_scheduled: bool
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    preemptions: int
    e2e_ns: int


class Unserved(NamedTuple):
    """The engine had already stopped, so the request is in no record."""

    id: str
    outage: str


class Status(NamedTuple):
    outage: str  # why nothing can be served, or ""
    loads: list[Load]  # of each replica


class Drain(NamedTuple):
    """Take no more connections, and end when the requests in flight have."""


Message = Submit | Stop | Abort | AskStatus | Drained | Tokens | Ended | Unserved | Status | Drain


class Link:
    """One end of a socket pair. It carries pickles, so both ends must be our own."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._outbox: list[Message] = []

    @classmethod
    async def over(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_connection(sock=end))

    def send(self, message: Message) -> None:
        """Never waits for the other end, and does nothing if that has gone.

        All that is sent before the caller next waits goes in one write. So the engine launches its
        next step before it pays for telling of the last one.
        """
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(message)

    async def messages(self) -> AsyncIterator[Message]:
        """Yields what the other end sends, until it closes or dies."""
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                (size,) = _SIZE.unpack(await self._reader.readexactly(_SIZE.size))
                for message in pickle.loads(await self._reader.readexactly(size)):
                    yield message

    async def close(self) -> None:
        """Waits until all that was sent is on its way."""
        self._flush()
        self._writer.close()
        with suppress(ConnectionError):
            await self._writer.wait_closed()

    def _flush(self) -> None:
        batch = pickle.dumps(self._outbox)
        self._outbox = []
        if not self._writer.is_closing():
            self._writer.write(_SIZE.pack(len(batch)) + batch)
