"""The front's side of the link: it sends jobs to the engine, and turns its tokens into text."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from engines.models.text import Tokenizer, stream_for
from engines.runtime.output import Output, Token, why_incomplete
from engines.runtime.realtime import Clock
from engines.server.link import (
    Abort,
    AskStatus,
    Drain,
    Ended,
    Link,
    Status,
    Stop,
    Submit,
    Tokens,
    Unserved,
)
from engines.server.metrics import Metrics
from engines.server.protocol import Refusal
from research.workloads.job import Job, Tier

if TYPE_CHECKING:
    from engines.runtime.service import Service

ENGINE_DIED = "the engine's process died"


@dataclass(frozen=True, kw_only=True)
class EngineFacts:
    """What the front must know of the engine."""

    clock: Clock  # a copy tells the same time in any process of the machine
    vocab: int
    eos: frozenset[int]
    longest_request: int  # in tokens of prompt and output
    tier: Tier

    @classmethod
    def of(cls, service: "Service", tier: Tier) -> Self:
        devices = service.devices
        fits_in_pool = devices.limits.kv_tokens + 1  # the last token needs no slot
        return cls(
            clock=service.clock,
            vocab=devices.shape.vocab,
            eos=devices.eos,
            longest_request=min(devices.limits.context_tokens, fits_in_pool),
            tier=tier,
        )


class Generation:
    """One prompt's output as it comes. `inbox` gets its tokens, or why there will be no more."""

    def __init__(
        self, job: Job, index: int, inbox: "Inbox", tokenizer: Tokenizer | None, eos: frozenset[int]
    ) -> None:
        self.job = job
        self.index = index  # among the prompts of its HTTP request
        self.inbox = inbox
        self.cached_tokens = 0
        self.has_begun = False
        # The engine has one too, without text. So both know which token is the last.
        self.output = Output(job, [], eos, stream_for(job, tokenizer), self._deliver)

    def _deliver(self, token: Token) -> None:
        self.inbox.put_nowait((self, token))


# It is unbounded, so that a slow reader holds nobody up.
Inbox = asyncio.Queue[tuple[Generation, Token] | Refusal]


class EngineClient:
    """Stands for the engine in the front process. Nothing comes back unless `run` is running."""

    def __init__(self, link: Link, facts: EngineFacts, tokenizer: Tokenizer | None) -> None:
        self.facts = facts
        self.tokenizer = tokenizer
        self.metrics = Metrics()
        self._link = link
        self._open: dict[str, Generation] = {}  # until the engine says that they have ended
        self._awaiting_status: deque[asyncio.Future[Status]] = deque()
        self._engine_died = False

    @property
    def is_idle(self) -> bool:
        return not self._open

    def submit(self, jobs: list[Job], inbox: Inbox) -> list[Generation]:
        """Starts all of the jobs, or raises an `InputError` and starts none."""
        generations = [
            Generation(job, index, inbox, self.tokenizer, self.facts.eos)
            for index, job in enumerate(jobs)
        ]
        if self._engine_died:
            raise _stopped(ENGINE_DIED)
        for generation in generations:
            self._open[generation.job.id] = generation
            self._link.send(Submit(generation.job))
        return generations

    def abort(self, generation: Generation) -> None:
        """Cancels a request, unless it has had its last token or has ended."""
        if generation.job.id in self._open and not generation.output.finish_reason:
            self._link.send(Abort(generation.job.id))

    async def status(self) -> Status:
        if self._engine_died:
            return Status(ENGINE_DIED, [])
        answer: asyncio.Future[Status] = asyncio.Future()
        self._awaiting_status.append(answer)
        self._link.send(AskStatus())
        return await asyncio.shield(answer)

    async def run(self, drain: Callable[[], None]) -> None:
        """Calls `drain` when the engine says to. If the engine dies, fails everyone and returns."""
        async for message in self._link.messages():
            match message:
                case Tokens(owners, tokens, cached_tokens):
                    for owner, token, cached in zip(owners, tokens, cached_tokens, strict=True):
                        self._on_token(self._open[owner], token, cached)
                case Ended():
                    self._on_ended(message)
                case Unserved(request_id, outage):
                    self._open.pop(request_id).inbox.put_nowait(_stopped(outage))
                case Status():
                    self._awaiting_status.popleft().set_result(message)
                case Drain():
                    drain()
        self._on_engine_death()

    def _on_token(self, generation: Generation, token: int, cached_tokens: int) -> None:
        output = generation.output
        if output.finish_reason:
            return  # it was computed before the engine heard of the stop string
        if not generation.has_begun:
            generation.has_begun = True
            generation.cached_tokens = cached_tokens
            self.metrics.count_first_token(self.facts.clock.now() - generation.job.arrival_ns)
        output.append(token)
        if output.finish_reason == "stop":
            self._link.send(Stop(generation.job.id))

    def _on_ended(self, ended: Ended) -> None:
        self.metrics.count_ended(ended)
        generation = self._open.pop(ended.id)
        if generation.output.finish_reason:
            return
        if ended.status == "rejected" and generation.job.kv_tokens >= self.facts.longest_request:
            message = f"the request is too long: {ended.reason}"
            refusal = Refusal(400, message, param="max_tokens", code="context_length_exceeded")
        else:
            refusal = _incomplete(ended.status, ended.reason)
        generation.inbox.put_nowait(refusal)

    def _on_engine_death(self) -> None:
        self._engine_died = True
        for generation in self._open.values():
            if not generation.output.finish_reason:
                generation.inbox.put_nowait(_incomplete("failed", ENGINE_DIED))
        self._open.clear()
        for answer in self._awaiting_status:
            answer.set_result(Status(ENGINE_DIED, []))


def _stopped(outage: str) -> Refusal:
    return Refusal(503, f"the engine has stopped: {outage}")


def _incomplete(status: str, reason: str) -> Refusal:
    http_status = 500 if status == "failed" else 503
    return Refusal(http_status, why_incomplete(status, reason), code=status)
