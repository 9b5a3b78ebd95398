"""A client that plays a workload against an OpenAI-compatible server, in real time."""

import asyncio
import contextlib
import json
import os
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp

from engines.clients.prompts import Prompts
from engines.runtime.realtime import INTERRUPTED, Clock, Interruption, Mailbox, allow_many_sockets
from engines.settings import RemoteSettings
from research.clock import NEVER
from research.core import CANCELLED, Ending, Sequence
from research.errors import InputError
from research.results.observed import Observation
from research.workloads.client import Client, Workload
from research.workloads.job import Job

REJECTING_STATUSES = (400, 413, 422, 429, 503)  # any other error is a failure
ERROR_BODY_BYTES = 4096  # that are read of an error
REASON_LENGTH = 300  # that is kept of it


class OpenRequest(NamedTuple):
    sequence: Sequence
    task: asyncio.Task[tuple[Ending, str]]  # gives the request's status and the reason for it


class RemoteClient:
    """Sends each request as it falls due. After `run`, `seen` has what came back for each."""

    def __init__(
        self,
        settings: RemoteSettings,
        workload: Workload,
        prompts: Prompts,
        progress: Callable[[int], None],
    ) -> None:
        self.model = settings.model
        self.seen: list[Observation] = []
        self._settings = settings
        self._prompts = prompts
        self._progress = progress
        self._base_url = _base_url(settings.url)
        self._key = os.environ.get(settings.api_key_env, "").strip()
        self._client = Client(workload)
        self._mailbox = Mailbox()
        self._clock = Clock()
        self._open: dict[str, OpenRequest] = {}

    async def run(self, interruption: Interruption) -> None:
        """Returns once every request has ended. An interruption ends those that have been sent."""
        silence_s = self._settings.timeout_s
        self._session = aiohttp.ClientSession(
            # A limit on connections would queue requests here, and hide the server's queue.
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
            timeout=aiohttp.ClientTimeout(sock_connect=silence_s, sock_read=silence_s),
        )
        async with self._session:
            await self._check_server()
            self._clock.restart()
            with interruption.ringing(self._mailbox):
                while not (self._client.done or interruption.came):
                    self._client.send_due(self, self._clock.now())
                    await self._mailbox.wait(self._client.next_ns, self._clock.now())
            await self._give_up_open_requests()

    def add(self, job: Job, now: int) -> None:
        sequence = Sequence(job, len(self.seen), now, job.prompt_tokens)
        seen = Observation(sequence)
        self.seen.append(seen)
        task = asyncio.create_task(self._send(seen))
        task.add_done_callback(lambda _: self._end(job.id))
        self._open[job.id] = OpenRequest(sequence, task)

    def abort(self, request_id: str, now: int) -> None:
        request = self._open.get(request_id)
        if request:
            request.sequence.cancelled_ns = now
            request.task.cancel()

    def expect_arrivals(self, expected: bool) -> None:
        """Does nothing, since there is no way to tell a server."""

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
            raise InputError(f"backend.url: cannot reach {self._base_url}: {cause}") from None
        if key_refused:
            raise InputError(
                f"{self._base_url} answered {reply.status}: "
                f"put its key in ${self._settings.api_key_env}"
            )
        if self.model is None:
            raise InputError(
                f"{url} lists no model (HTTP {reply.status}); "
                "check backend.url, or set backend.model"
            )

    async def _send(self, seen: Observation) -> tuple[Ending, str]:
        """Sends one request and reads its answer. Returns how it ended, and why."""
        url = f"{self._base_url}/completions"
        body = self._body(seen.sequence.job)
        seen.sequence.received_ns = self._clock.now()  # a client knows only when it was sent
        async with self._session.post(url, json=body, allow_redirects=False) as reply:
            if reply.status == 200:
                return await self._read_stream(reply, seen)
            message = (await reply.content.read(ERROR_BODY_BYTES)).decode(errors="replace")
        ending: Ending = "rejected" if reply.status in REJECTING_STATUSES else "failed"
        return ending, f"HTTP {reply.status}: {self._as_reason(message)}"

    async def _read_stream(
        self, reply: aiohttp.ClientResponse, seen: Observation
    ) -> tuple[Ending, str]:
        finished = False
        async for line in reply.content:
            data = line.removeprefix(b"data:").strip()
            if not line.startswith(b"data:") or data == b"[DONE]":
                continue
            event = json.loads(data)
            if event.get("error"):
                return "failed", self._as_reason(event["error"])
            if event.get("choices"):
                choice = event["choices"][0]
                self._note_chunk(choice, seen)
                if choice.get("finish_reason"):
                    finished = True
            if event.get("usage"):
                _note_usage(event["usage"], seen)
        if not finished:
            return "failed", "the stream ended without a finish_reason"
        return "finished", ""

    def _note_chunk(self, choice: dict[str, Any], seen: Observation) -> None:
        """Times a chunk, and takes it for one token until the server gives a count."""
        # Some servers end with an empty chunk, which is no token unless it is the only one.
        only_closes = choice.get("finish_reason") and not choice.get("text")
        if not choice or (only_closes and seen.chunk_ns):
            return
        seen.chunk_ns.append(self._clock.now())
        if not seen.counted:
            seen.sequence.known += 1

    def _body(self, job: Job) -> dict[str, Any]:
        """Leaves out what the job does not need, since servers differ in what they accept."""
        sampling = job.sampling
        body: dict[str, Any] = {
            "model": self.model,
            "prompt": self._prompts.of(job),
            "max_tokens": job.output_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
            "temperature": sampling.temperature,
        }
        if not job.stop_at_eos:
            body["ignore_eos"] = True
        if sampling.temperature > 0:
            body.update(top_p=sampling.top_p, top_k=sampling.top_k, seed=sampling.seed)
        if sampling.stop:
            body["stop"] = sampling.stop
        if job.priority:
            is_whole = job.priority % 1 == 0  # some servers take only integers
            body["priority"] = int(job.priority) if is_whole else job.priority
        if job.tenant:
            body["user"] = job.tenant
        body.update(self._settings.extra_body)
        return {key: value for key, value in body.items() if value is not None}

    def _end(self, request_id: str) -> None:
        """Records how a request's task ended, and tells the workload's client."""
        request = self._open.pop(request_id)
        sequence = request.sequence
        now = self._clock.now()
        sequence.ended_ns = now
        sequence.status, sequence.reason = self._ending_of(request)
        if sequence.status != "finished":
            sequence.cached_tokens = 0  # the hit rate counts only the prompts of those that finish
        self._progress(1)
        self._client.hear(sequence.job, now)
        self._mailbox.ring()

    def _ending_of(self, request: OpenRequest) -> tuple[Ending, str]:
        task = request.task
        if task.cancelled():
            if request.sequence.cancelled_ns is None:
                return "failed", INTERRUPTED
            return "aborted", CANCELLED
        error = task.exception()
        if error:
            return "failed", f"{type(error).__name__}: {self._as_reason(error)}"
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
) -> tuple[str | None, list[Observation]]:
    """Returns the name of the model that was asked, and what was seen of each request as sent."""
    allow_many_sockets()
    client = RemoteClient(settings, workload, Prompts(workload.jobs, vocab, seed), progress)
    asyncio.run(client.run(interruption))
    return client.model, client.seen


def _note_usage(usage: dict[str, Any], seen: Observation) -> None:
    """The server's own count of tokens replaces our count of chunks."""
    if usage.get("completion_tokens") is None:
        return
    sequence = seen.sequence
    seen.counted = True
    sequence.known = sequence.job.prompt_tokens + int(usage["completion_tokens"])
    details = usage.get("prompt_tokens_details") or {}
    sequence.cached_tokens = int(details.get("cached_tokens") or 0)


def _base_url(url: str) -> str:
    """Returns the address up to `/v1`, given that, the server's root or a route of completions."""
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise InputError(f"backend.url is not a URL: {error}") from error
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise InputError("backend.url must be of the form http://HOST:PORT or https://HOST")
    if "@" in parts.netloc or parts.query:
        raise InputError(
            "backend.url is written to the results, so it may hold no password or query; "
            "see backend.api_key_env"
        )
    root = url.rstrip("/")
    for suffix in ("/completions", "/chat", "/v1"):
        root = root.removesuffix(suffix)
    return f"{root}/v1"
