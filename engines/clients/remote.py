"""The client as an asyncio actor again, this time against someone's OpenAI-compatible server."""

import asyncio
import contextlib
import json
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from engines.clients.prompts import Prompts
from engines.runtime.realtime import Clock, Mailbox, allow_many_sockets
from engines.settings import RemoteSettings
from research.core.intake import CANCELLED
from research.core.sequence import Sequence
from research.errors import HeadwayError, InputError
from research.results.observed import Observation
from research.results.record import Ending
from research.workloads.client import Client, Workload
from research.workloads.job import Job

REFUSALS = (
    400,
    413,
    422,
    429,
    503,
)  # the statuses that turn a request away; any other is a failure


class RemoteClient:
    def __init__(
        self,
        settings: RemoteSettings,
        workload: Workload,
        prompts: Prompts,
        progress: Callable[[int], None],
    ) -> None:
        self.model, self.seen = settings.model, list[Observation]()
        self._settings, self._prompts, self._progress = settings, prompts, progress
        self._base, self._key = (
            _base_url(settings.url),
            os.environ.get(settings.api_key_env, "").strip(),
        )
        self._client, self._mailbox, self._clock = Client(workload), Mailbox(), Clock()
        self._open: dict[str, tuple[asyncio.Task[tuple[Ending, str]], Sequence]] = {}

    async def run(self) -> None:
        silence_s = self._settings.timeout_s
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0
            ),  # a limit would queue requests here, and hide the server's queue
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
            timeout=aiohttp.ClientTimeout(sock_connect=silence_s, sock_read=silence_s),
        )
        async with self._session:
            await self._greet()
            self._clock.restart()
            while not self._client.done:
                self._client.send_due(self, self._clock.now())
                await self._mailbox.wait(self._client.next_ns, self._clock.now())

    def add(self, job: Job, now: int) -> None:
        sequence = Sequence(job, len(self.seen), now, job.prompt_tokens)
        self.seen.append(Observation(sequence))
        task = asyncio.create_task(self._ask(self.seen[-1]))
        task.add_done_callback(lambda task: self._end(task, sequence))
        self._open[job.id] = task, sequence

    def abort(self, request_id: str, now: int) -> None:
        if request_id in self._open:
            task, sequence = self._open[request_id]
            sequence.cancelled_ns = now
            task.cancel()

    def expect_arrivals(self, expected: bool) -> None:
        """There is no way to tell a server."""

    async def _greet(self) -> None:
        """Finds a wrong address or key before the run, and the model's name if none was given."""
        try:
            async with self._session.get(f"{self._base}/models", allow_redirects=False) as reply:
                if reply.status in (401, 403):
                    raise InputError(
                        f"{self._base} answered {reply.status}: put its key in ${self._settings.api_key_env}"
                    )
                with contextlib.suppress(ValueError, LookupError, TypeError):
                    self.model = self.model or str(json.loads(await reply.read())["data"][0]["id"])
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if isinstance(error, HeadwayError):
                raise
            raise InputError(
                f"backend.url: cannot reach {self._base}: {self._told(error)}"
            ) from None
        if self.model is None:
            raise InputError(
                f"{self._base}/models lists no model (HTTP {reply.status}); check backend.url, or set backend.model"
            )

    async def _ask(self, seen: Observation) -> tuple[Ending, str]:
        sequence = seen.sequence
        body = self._body(sequence.job)
        sequence.received_ns = self._clock.now()  # here, when it was sent
        async with self._session.post(
            f"{self._base}/completions", json=body, allow_redirects=False
        ) as reply:
            if reply.status != 200:
                message = (await reply.content.read(4096)).decode(errors="replace")
                return (
                    "rejected" if reply.status in REFUSALS else "failed",
                    f"HTTP {reply.status}: {self._told(message)}",
                )
            complete = False
            async for line in reply.content:
                if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                    continue
                event = json.loads(data)
                if event.get("error"):
                    return "failed", self._told(event["error"])
                complete |= self._read_event(event, seen)
        return (
            ("finished", "") if complete else ("failed", "the stream ended without a finish_reason")
        )

    def _read_event(self, event: dict[str, Any], seen: Observation) -> bool:
        """Returns whether it ends the output."""
        sequence, choice = seen.sequence, (event.get("choices") or [{}])[0]
        last = bool(choice.get("finish_reason"))
        if choice and (
            choice.get("text") or not last or not seen.chunk_ns
        ):  # some servers end with an empty chunk
            seen.chunk_ns.append(self._clock.now())
            sequence.known += not seen.counted
        if (usage := event.get("usage")) and usage.get("completion_tokens") is not None:
            sequence.known, seen.counted = (
                sequence.job.prompt_tokens + int(usage["completion_tokens"]),
                True,
            )
            sequence.cached_tokens = int(
                (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
            )
        return last

    def _body(self, job: Job) -> dict[str, Any]:
        sampling, sampled = job.sampling, job.sampling.temperature > 0
        body = {
            "model": self.model,
            "prompt": self._prompts.of(job),
            "max_tokens": job.output_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
            "ignore_eos": None if job.stop_at_eos else True,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p if sampled else None,
            "top_k": sampling.top_k if sampled else None,
            "seed": sampling.seed if sampled else None,
            "stop": sampling.stop or None,
            "priority": (int(job.priority) if job.priority % 1 == 0 else job.priority) or None,
            "user": job.tenant or None,
        }
        return {
            key: value
            for key, value in (body | self._settings.extra_body).items()
            if value is not None
        }

    def _end(self, task: "asyncio.Task[tuple[Ending, str]]", sequence: Sequence) -> None:
        now = sequence.ended_ns = self._clock.now()
        if task.cancelled():
            sequence.status, sequence.reason = "aborted", CANCELLED
        elif error := task.exception():
            sequence.status, sequence.reason = (
                "failed",
                f"{type(error).__name__}: {self._told(error)}",
            )
        else:
            sequence.status, sequence.reason = task.result()
        del self._open[sequence.job.id]
        self._progress(1)
        self._client.hear([sequence], now)
        self._mailbox.ring()

    def _told(self, message: object) -> str:
        """A server may repeat the key in an error, and errors go into the results."""
        text = str(message).replace(self._key, "[key]") if self._key else str(message)
        return " ".join(text.split()).encode(errors="replace").decode()[:300]


def play_remote(
    settings: RemoteSettings,
    workload: Workload,
    vocab: int,
    seed: int,
    progress: Callable[[int], None],
) -> tuple[str | None, list[Observation]]:
    """Returns the name of the model that was asked, and what was seen of each request, in the order of sending."""
    allow_many_sockets()
    client = RemoteClient(settings, workload, Prompts(workload.jobs, vocab, seed), progress)
    asyncio.run(client.run())
    return client.model, client.seen


def _base_url(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise InputError(f"backend.url is not a URL: {error}") from error
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise InputError("backend.url must be of the form http://HOST:PORT or https://HOST")
    if "@" in parts.netloc or parts.query:
        raise InputError(
            "backend.url is written to the results, so it may hold no password or query; see backend.api_key_env"
        )
    return (
        url.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
        + "/v1"
    )
