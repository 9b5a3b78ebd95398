"""The HTTP routes.

An answer's status is held back until its first token, so that a timeout can still be a 503.
"""

import asyncio
import json
import secrets
import time
from dataclasses import dataclass
from itertools import count
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from engines.models.text import encode_prompt
from engines.server.answers import Answer
from engines.server.client import EngineClient, Generation, Inbox
from engines.server.protocol import (
    ChatCompletionRequest,
    CompletionRequest,
    GenerationRequest,
    Refusal,
)
from research.errors import InputError
from research.workloads.job import Job

RETRY_AFTER_S = 1
LONG_BODY_BYTES = 1 << 12  # longer bodies are parsed and tokenised off the event loop


@dataclass(frozen=True, kw_only=True)
class EndpointSettings:
    names: list[str]  # of the model; it answers to any, and lists the first
    api_key: str  # if it is empty, none is asked for
    max_body_bytes: int


class Endpoint:
    """An OpenAI-compatible API in front of an engine. `app` is its ASGI application."""

    def __init__(self, engine: EngineClient, settings: EndpointSettings) -> None:
        self._engine = engine
        self._settings = settings
        self._listed_name = settings.names[0]
        self._started_s = int(time.time())
        self._ids = count()
        self._watchers: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly

        v1 = APIRouter(prefix="/v1", dependencies=[Depends(self._authorize)])
        v1.add_api_route("/completions", self._complete, methods=["POST"])
        v1.add_api_route("/chat/completions", self._chat, methods=["POST"])
        v1.add_api_route("/models", self._models)
        v1.add_api_route("/models/{name:path}", self._model)
        self.app = FastAPI(openapi_url=None)
        self.app.include_router(v1)
        self.app.add_api_route("/health", self._health)
        self.app.add_api_route("/metrics", self._scrape)
        for kind in (Refusal, InputError, HTTPException):
            self.app.add_exception_handler(kind, _refuse)

    async def _authorize(self, request: Request) -> None:
        if not self._settings.api_key:
            return
        _scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if not secrets.compare_digest(given.encode("latin-1"), self._settings.api_key.encode()):
            raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")

    async def _models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._model_card(self._listed_name)]})

    async def _model(self, name: str) -> Response:
        self._check_model(name)
        return JSONResponse(self._model_card(name))

    async def _health(self) -> Response:
        status = await self._engine.status()
        if status.outage:
            raise Refusal(503, status.outage)
        return JSONResponse({"status": "ok"})

    async def _scrape(self) -> Response:
        status = await self._engine.status()
        metrics = self._engine.metrics
        metrics.set_gauges(status.loads)
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _complete(self, request: Request) -> Response:
        return await self._answer(request, CompletionRequest)

    async def _chat(self, request: Request) -> Response:
        return await self._answer(request, ChatCompletionRequest)

    def _model_card(self, name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._started_s,
            "owned_by": "headway",
            "max_model_len": self._engine.facts.longest_request,
        }

    def _check_model(self, name: str) -> None:
        if name not in self._settings.names:
            message = f"this server has only the model {self._listed_name}"
            raise Refusal(404, message, param="model", code="model_not_found")

    async def _answer(self, request: Request, kind: type[GenerationRequest]) -> Response:
        arrival_ns = self._engine.facts.clock.now()
        raw = await self._read(request)
        if len(raw) > LONG_BODY_BYTES:
            body, prompts = await asyncio.to_thread(self._parse, raw, kind)
        else:
            body, prompts = self._parse(raw, kind)
        jobs = [self._job(body, prompt, arrival_ns) for prompt in prompts]
        inbox = Inbox()
        generations = self._engine.submit(jobs, inbox)
        watcher = asyncio.create_task(self._abort_on_disconnect(request, generations))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)

        answer = Answer(body, self._listed_name, generations, inbox)
        if not body.stream:
            return JSONResponse(await answer.whole())
        events = await answer.stream()
        headers = {"Cache-Control": "no-cache"}
        return StreamingResponse(events, headers=headers, media_type="text/event-stream")

    async def _read(self, request: Request) -> bytes:
        limit = self._settings.max_body_bytes
        raw = bytearray()
        try:
            async for piece in request.stream():
                raw += piece
                if len(raw) > limit:
                    raise Refusal(413, f"the body is over {limit:,} bytes (server.max_body_bytes)")
        except ClientDisconnect:
            raise Refusal(400, "the body was cut short") from None
        return bytes(raw)

    def _parse(
        self, raw: bytes, kind: type[GenerationRequest]
    ) -> tuple[GenerationRequest, list[list[int]]]:
        """Returns the body, and the token ids of each of its prompts. Any thread may call it."""
        body = kind.parse(raw)
        if body.model is not None:
            self._check_model(body.model)
        tokenizer = self._engine.tokenizer
        vocab = self._engine.facts.vocab
        return body, [encode_prompt(prompt, tokenizer, vocab) for prompt in body.prompts()]

    def _job(self, body: GenerationRequest, prompt: list[int], arrival_ns: int) -> Job:
        facts = self._engine.facts
        room = facts.longest_request - len(prompt)
        # Too long a request still goes to the engine, to be rejected there and so be on record.
        # Its prompt does not, since reading a huge one would delay a step.
        token_ids = tuple(prompt) if room > 0 else None
        return Job(
            id=str(next(self._ids)),
            prompt_tokens=len(prompt),
            output_tokens=body.max_tokens or max(1, room, body.min_tokens),
            arrival_ns=arrival_ns,
            priority=body.priority,
            tenant=body.user or body.safety_identifier,
            tier=facts.tier,
            token_ids=token_ids,
            stop_at_eos=not body.ignore_eos,
            min_tokens=body.min_tokens,
            sampling=body.sampling(),
            max_tokens=body.max_tokens,
        )

    async def _abort_on_disconnect(self, request: Request, generations: list[Generation]) -> None:
        # The message also comes once the answer has been sent. If one prompt's refusal was that
        # answer, this aborts the others.
        while (await request.receive())["type"] != "http.disconnect":
            pass
        for generation in generations:
            self._engine.abort(generation)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # such as an unknown route
        error = Refusal(error.status_code, error.detail)
    if isinstance(error, InputError):
        error = Refusal(400, str(error))
    assert isinstance(error, Refusal)
    headers = {"Retry-After": str(RETRY_AFTER_S)} if error.status == 503 else None
    return Response(json.dumps(error.body), error.status, headers, media_type="application/json")
