"""The routes. An answer's status is held back until its first token, so that a timeout can still be a 503."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from engines.runtime.frontend import Frontend, Generation
from engines.runtime.output import Token
from engines.server.metrics import Metrics
from engines.server.protocol import Ask, Chat, Completion, Refusal, usage
from research.clock import NS_PER_S
from research.errors import HeadwayError, InputError

RETRY_AFTER_S = 1
LONG_BODY_BYTES = 1 << 14  # longer prompts are tokenised off the event loop


class Endpoint:
    def __init__(
        self, frontend: Frontend, names: list[str], api_key: str, max_body_bytes: int
    ) -> None:
        """It answers to any of the model's `names`, and lists the first."""
        self._frontend, self._names, self._max_body_bytes = frontend, names, max_body_bytes
        self._api_key, self._started = api_key, int(time.time())
        self._metrics = Metrics(frontend.service.cluster)
        self._watchers: set[asyncio.Task[None]] = set()
        frontend.tell_ended = self._metrics.note

        self.app = FastAPI(
            openapi_url=None, exception_handlers={Refusal: _refuse, HTTPException: _refuse}
        )
        v1 = APIRouter(prefix="/v1", dependencies=[Depends(self._authorize)])
        v1.post("/completions")(self._complete)
        v1.post("/chat/completions")(self._chat)
        v1.get("/models")(self._models)
        self.app.include_router(v1)
        self.app.get("/health")(self._health)
        self.app.get("/metrics")(self._scrape)

    async def _authorize(self, request: Request) -> None:
        given = request.headers.get("authorization", "").partition(" ")[2]
        if self._api_key and not secrets.compare_digest(
            given.encode("latin-1"), self._api_key.encode()
        ):
            raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")

    async def _models(self) -> Response:
        model = {
            "id": self._names[0],
            "object": "model",
            "created": self._started,
            "owned_by": "headway",
        }
        return JSONResponse(
            {"object": "list", "data": [model | {"max_model_len": self._longest_request}]}
        )

    async def _health(self) -> Response:
        if outage := self._frontend.service.cluster.outage:
            raise Refusal(503, outage)
        return JSONResponse({"status": "ok"})

    async def _scrape(self) -> Response:
        self._metrics.refresh()
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _complete(self, request: Request) -> Response:
        return await self._answer(request, Completion)

    async def _chat(self, request: Request) -> Response:
        return await self._answer(request, Chat)

    @property
    def _longest_request(self) -> int:
        limits = self._frontend.service.devices.limits
        return min(limits.context_tokens, limits.kv_tokens + 1)

    async def _answer(self, request: Request, kind: type[Ask]) -> Response:
        ask, generation = await self._submit(request, kind)
        watcher = asyncio.create_task(self._abort_when_gone(request, generation))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)

        tokens, envelope = [await self._next(generation)], ask.envelope(self._names[0])
        self._metrics.ttft.observe(
            (self._frontend.service.now() - generation.sequence.job.arrival_ns) / NS_PER_S
        )
        if ask.stream:
            events = self._stream(ask, generation, tokens[0], envelope)
            return StreamingResponse(
                events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream"
            )
        while not tokens[-1].finish_reason:
            tokens.append(await self._next(generation))
        choices = _choices(ask, "".join(token.text for token in tokens), tokens[-1], first=True)
        return JSONResponse(
            envelope | {"choices": choices, "usage": usage(generation.sequence, len(tokens))}
        )

    async def _submit(self, request: Request, kind: type[Ask]) -> tuple[Ask, Generation]:
        frontend, arrival_ns = self._frontend, self._frontend.service.now()
        body = await self._read(request)
        ask = kind.parse(body)
        if ask.model is not None and ask.model not in self._names:
            raise Refusal(
                404, f"this server has only the model {self._names[0]}", "model", "model_not_found"
            )
        try:
            prompt = ask.given_prompt()
            ids = (
                await asyncio.to_thread(frontend.encode, prompt)
                if len(body) > LONG_BODY_BYTES
                else frontend.encode(prompt)
            )
            max_tokens = ask.max_tokens or max(1, self._longest_request - len(ids))
            labels: dict[str, Any] = {
                "priority": ask.priority,
                "tenant": ask.user,
                "arrival_ns": arrival_ns,
            }
            return ask, frontend.submit(
                ids, max_tokens, ask.sampling(), ignore_eos=ask.ignore_eos, **labels
            )
        except HeadwayError as error:
            raise Refusal(400 if isinstance(error, InputError) else 503, str(error)) from None

    async def _read(self, request: Request) -> bytes:
        body = bytearray()
        try:
            async for piece in request.stream():
                body += piece
                if len(body) > self._max_body_bytes:
                    raise Refusal(
                        413,
                        f"the body is over {self._max_body_bytes:,} bytes (server.max_body_bytes)",
                    )
        except ClientDisconnect:
            raise Refusal(400, "the body was cut short") from None
        return bytes(body)

    async def _abort_when_gone(self, request: Request, generation: Generation) -> None:
        """The message also comes once the answer has been sent, when there is nothing left to abort."""
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._frontend.abort(generation)

    async def _next(self, generation: Generation) -> Token:
        if token := await generation.tokens.get():
            return token
        sequence = generation.sequence
        if sequence.status == "rejected" and sequence.job.kv_tokens >= self._longest_request:
            raise Refusal(
                400,
                f"the request is too long: {sequence.reason}",
                "max_tokens",
                "context_length_exceeded",
            )
        raise Refusal(
            500 if sequence.status == "failed" else 503,
            generation.why_incomplete,
            code=sequence.status,
        )

    async def _stream(
        self, ask: Ask, generation: Generation, token: Token, envelope: dict[str, Any]
    ) -> AsyncIterator[str]:
        """One event for each token, even while it has no text yet, so that a client can time it."""
        options, sequence, count = ask.stream_options, generation.sequence, 1
        try:
            while True:
                so_far = {"usage": usage(sequence, count)} if options.continuous_usage_stats else {}
                yield _event(
                    envelope
                    | {"choices": _choices(ask, token.text, token, first=count == 1)}
                    | so_far
                )
                if token.finish_reason:
                    break
                token, count = await self._next(generation), count + 1
            if options.include_usage:
                yield _event(envelope | {"choices": [], "usage": usage(sequence, count)})
        except Refusal as refusal:
            yield _event(refusal.body)
        yield "data: [DONE]\n\n"


def _choices(ask: Ask, text: str, last: Token, *, first: bool) -> list[dict[str, Any]]:
    return [
        {
            "index": 0,
            **ask.choice(text, first),
            "logprobs": None,
            "finish_reason": last.finish_reason,
        }
    ]


def _event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"


async def _refuse(request: Request, error: Exception) -> Response:
    refusal = (
        Refusal(error.status_code, error.detail) if isinstance(error, HTTPException) else error
    )
    assert isinstance(refusal, Refusal)
    headers = {"Retry-After": str(RETRY_AFTER_S)} if refusal.status == 503 else None
    return Response(json.dumps(refusal.body), refusal.status, headers, "application/json")
