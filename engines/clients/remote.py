"""A client that plays a workload against an OpenAI-compatible server, in real time."""

import asyncio
import contextlib
import json
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp

from engines.clients.bodies import Bodies
from engines.clients.stream import REJECTING_STATUSES, Stream
from engines.clients.texts import Texts
from engines.runtime.realtime import INTERRUPTED, Clock, Interruption, Mailbox, allow_many_sockets
from engines.settings import RemoteSettings
from research.clock import NEVER
from research.core import CANCELLED, Ending, Sequence
from research.errors import InputError
from research.results.observed import Observation
from research.workloads.client import Client, Workload
from research.workloads.job import Job

ERROR_BODY_BYTES = 4096  # that are read of an error
REASON_LENGTH = 300  # that is kept of it
CLOSE_S = 0.05  # the longest wait for a response to end after its last event


class BadServer(InputError):
    """No request can be sent. The message names no config key, which is the caller's to add."""


class NoModelListed(BadServer):
    """The server does not say what it serves, and no model was named."""


class OpenRequest(NamedTuple):
    seen: Observation
    stream: Stream
    task: asyncio.Task[tuple[Ending, str]]  # gives the request's status and the reason for it


class RemoteClient:
    """Sends each request as it falls due. After `run`, `seen` has what came back for each."""

    def __init__(
        self,
        settings: RemoteSettings,
        workload: Workload,
        bodies: Bodies,
        progress: Callable[[int], None],
    ) -> None:
        self.model = settings.model
        self.seen: list[Observation] = []
        self._settings = settings
        self._bodies = bodies
        self._progress = progress
        self._base_url = _base_url(settings)
        self._key = os.environ.get(settings.api_key_env, "").strip()
        self._client = Client(workload)
        self._mailbox = Mailbox()
        self._clock = Clock()
        self._open: dict[str, OpenRequest] = {}

    async def run(self, interruption: Interruption) -> None:
        """Returns once every request has ended. An interruption ends those that have been sent."""
        self._session = self._new_session(reuse=True)
        self._unpooled_session = self._new_session(reuse=False)
        async with self._session, self._unpooled_session:
            await self._check_server()
            self._clock.restart()
            with interruption.ringing(self._mailbox):
                while not (self._client.done or interruption.came):
                    self._client.send_due(self, self._clock.now())
                    await self._mailbox.wait(self._client.next_ns(), self._clock.now())
            await self._give_up_open_requests()

    def add(self, job: Job, now: int) -> None:
        seen = Observation(Sequence(job, len(self.seen), now, job.prompt_tokens))
        self.seen.append(seen)
        stream = Stream()
        task = asyncio.create_task(self._send(seen, stream))
        task.add_done_callback(lambda _: self._end(job.id))
        self._open[job.id] = OpenRequest(seen, stream, task)

    def abort(self, request_id: str, now: int) -> None:
        request = self._open.get(request_id)
        if request and not request.stream.ending:
            request.seen.sequence.cancelled_ns = now
            request.task.cancel()

    def expect_arrivals(self, expected: bool) -> None:
        """Does nothing, since there is no way to tell a server."""

    def _new_session(self, *, reuse: bool) -> aiohttp.ClientSession:
        silence_s = self._settings.timeout_s
        tracing = aiohttp.TraceConfig()
        tracing.on_connection_reuseconn.append(_note_reuse)
        return aiohttp.ClientSession(
            # A limit on connections would queue requests here, and hide the server's queue.
            connector=aiohttp.TCPConnector(limit=0, force_close=not reuse),
            # A load balancer's cookie would pin every request to one replica.
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
            timeout=aiohttp.ClientTimeout(sock_connect=silence_s, sock_read=silence_s),
            trace_configs=[tracing],
        )

    async def _give_up_open_requests(self) -> None:
        for request in self._open.values():
            request.task.cancel()
        while self._open:
            await self._mailbox.wait(NEVER, self._clock.now())

    async def _check_server(self) -> None:
        """Finds a wrong address or key before the run, and the model's name if none was given."""
        url = f"{self._base_url}/models"
        try:
            async with self._session.get(url, allow_redirects=False) as reply:
                key_refused = reply.status in (401, 403)
                if not key_refused and not self.model:
                    with contextlib.suppress(ValueError, LookupError, TypeError):
                        listed = json.loads(await reply.read())["data"]
                        self.model = str(listed[0]["id"])
        except (aiohttp.ClientError, OSError, ValueError) as error:
            cause = self._as_reason(error)
            raise BadServer(f"cannot reach {self._base_url}: {cause}") from None
        if key_refused:
            raise BadServer(
                f"{self._base_url} answered {reply.status}: "
                f"put its key in ${self._settings.api_key_env}"
            )
        if not self.model:
            raise NoModelListed(f"{url} lists no model (HTTP {reply.status})")

    async def _send(self, seen: Observation, stream: Stream) -> tuple[Ending, str]:
        """Sends one request and reads its answer. Returns how it ended, and why."""
        body = self._bodies.of(seen.sequence.job, self.model)
        seen.sequence.received_ns = self._clock.now()  # a client knows only when it was sent
        async with await self._post(body, seen) as reply:
            if reply.status == 200:
                await self._read(reply, stream)
                return stream.ending or ("failed", stream.why_unfinished())
            message = (await reply.content.read(ERROR_BODY_BYTES)).decode(errors="replace")
        ending: Ending = "rejected" if reply.status in REJECTING_STATUSES else "failed"
        return ending, f"HTTP {reply.status}: {message}"

    async def _post(self, body: dict[str, Any], seen: Observation) -> aiohttp.ClientResponse:
        """A server may close an idle connection just as it is reused. That gets one more try."""
        url = f"{self._base_url}/{self._bodies.route}"
        connection = {"reused": False}
        try:
            return await self._session.post(
                url, json=body, allow_redirects=False, trace_request_ctx=connection
            )
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionError):
            if not connection["reused"]:
                raise
        seen.resent = True
        return await self._unpooled_session.post(url, json=body, allow_redirects=False)

    async def _read(self, reply: aiohttp.ClientResponse, stream: Stream) -> None:
        async for data in reply.content.iter_any():
            stream.feed(data, self._clock.now())
            if stream.over:
                break
        else:
            stream.feed(b"\n", self._clock.now())  # the last line may lack its end
        # Only a response that was read to its end leaves its connection for the next request.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CLOSE_S):
                await reply.content.wait_eof()

    def _end(self, request_id: str) -> None:
        """Records how a request's task ended, and tells the workload's client."""
        request = self._open.pop(request_id)
        seen = request.seen
        sequence = seen.sequence
        now = self._clock.now()
        request.stream.record(seen)
        sequence.status, reason = self._ending_of(request)
        sequence.reason = self._as_reason(reason)
        sequence.ended_ns = now
        if sequence.status == "finished":
            sequence.ended_ns = seen.chunk_ns[-1]
            # The hit rate counts only the prompts of those that finish, at the workload's lengths.
            sequence.cached_tokens = min(seen.cached_tokens or 0, sequence.job.prompt_tokens)
        self._progress(1)
        self._client.hear(sequence.job, now)
        self._mailbox.ring()

    def _ending_of(self, request: OpenRequest) -> tuple[Ending, str]:
        """Once the server has said how a request ended, a broken connection changes nothing."""
        task = request.task
        said = request.stream.ending
        if task.cancelled():
            if request.seen.sequence.cancelled_ns is None:
                return said or ("failed", INTERRUPTED)
            return "aborted", CANCELLED
        error = task.exception()
        if error:
            return said or ("failed", f"{type(error).__name__}: {error}")
        return task.result()

    def _as_reason(self, error: object) -> str:
        """One short line of valid text, for the results. A server may repeat the key in errors."""
        text = str(error)
        if self._key:
            text = text.replace(self._key, "[key]")
        one_line = " ".join(text.split())
        return one_line.encode(errors="replace").decode()[:REASON_LENGTH]


def play_remote(
    settings: RemoteSettings,
    workload: Workload,
    vocab: int,
    seed: int,
    progress: Callable[[int], None],
    interruption: Interruption,
    texts: Texts | None = None,
) -> tuple[str | None, list[Observation]]:
    """Returns the name of the model that was asked, and what was seen of each request as sent.

    Prompts are drawn from `seed`. Unless they are sent as token ids, they need `texts`.
    """
    allow_many_sockets()
    bodies = Bodies(settings, workload.jobs, vocab, seed, texts)
    client = RemoteClient(settings, workload, bodies, progress)
    asyncio.run(client.run(interruption))
    return client.model, client.seen


async def _note_reuse(session: object, context: SimpleNamespace, details: object) -> None:
    if context.trace_request_ctx:
        context.trace_request_ctx["reused"] = True


def _base_url(settings: RemoteSettings) -> str:
    """Returns the address up to `/v1`, given that, the server's root or a route of completions."""
    try:
        parts = urlsplit(settings.url)
    except ValueError as error:
        raise BadServer(f"is not a URL: {error}") from error
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise BadServer("must be of the form http://HOST:PORT or https://HOST")
    if "@" in parts.netloc or parts.query:
        raise BadServer(
            "is written to the results, so it may hold no password or query; "
            f"put the key in ${settings.api_key_env}"
        )
    root = settings.url.rstrip("/")
    for suffix in ("/completions", "/chat", "/v1"):
        root = root.removesuffix(suffix)
    return f"{root}/v1"
