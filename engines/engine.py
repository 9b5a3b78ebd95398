"""The engine's Python API."""

from __future__ import annotations

import asyncio
import random
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from engines.models.checkpoint import Checkpoint
from engines.models.text import Messages, tokenizer_if_any
from engines.runtime.journal import Journal
from engines.runtime.output import Token
from engines.settings import EngineSettings
from research.cluster.cluster import Fleet
from research.cluster.settings import KV, Admission, ServingSettings, Speculation
from research.errors import HeadwayError
from research.policies import ChunkedPrefill
from research.policy import Policy
from research.settings import Count, build, check
from research.workloads.job import Sampling

if TYPE_CHECKING:
    from engines.runtime.frontend import Frontend

Section = Mapping[str, Any] | None  # some keys of one section of the config


class Engine:
    """Serves a Hugging Face model under a policy. Entering the context loads it; leaving frees it.

    `model` is a hub name or a folder. `backend`, `kv`, `admission` and `speculation` take the keys
    of the config sections that they are named after:

        async with Engine(policy=SJF(), kv={"blocks": 512}) as engine:
            async for token in engine.generate("The capital of France is", max_tokens=8):
                print(token.text, end="")
    """

    def __init__(
        self,
        model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
        *,
        policy: Policy | None = None,
        backend: Section = None,
        kv: Section = None,
        admission: Section = None,
        speculation: Section = None,
    ) -> None:
        self._model = str(model)
        self._policy = policy or ChunkedPrefill()
        self._settings = build(EngineSettings, dict(backend or {}), "backend")
        self._serving = ServingSettings(
            kv=build(KV, dict(kv or {}), "kv"),
            admission=build(Admission, dict(admission or {}), "admission"),
            speculation=build(Speculation, dict(speculation or {}), "speculation"),
        )
        self._frontend: Frontend | None = None  # while the engine is running

    async def __aenter__(self) -> Self:
        self._frontend = await asyncio.to_thread(self._load)
        self._service_task = asyncio.create_task(self._frontend.service.run())
        return self

    async def __aexit__(self, *error: object) -> None:
        if self._frontend is None:
            return
        service = self._frontend.service
        self._frontend = None
        service.close()
        await self._service_task
        service.devices.close()

    async def generate(
        self,
        prompt: str | Sequence[int] | Messages,
        *,
        max_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        priority: float = 0,
        tenant: str = "",
    ) -> AsyncGenerator[Token, None]:
        """Streams the tokens that follow text, token ids or chat messages.

        Leaving early frees the request's blocks. Raises `InputError` for a bad argument, and
        `HeadwayError` if the request is rejected, times out or fails.
        """
        frontend = self._frontend
        if frontend is None:
            raise HeadwayError(
                "the engine is not running: use it as `async with Engine() as engine`"
            )
        check("max_tokens", max_tokens, Count)
        check("priority", priority, float)
        sampling_keys = {
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "seed": random.getrandbits(63) if seed is None else seed,
            "stop": (stop,) if isinstance(stop, str) else tuple(stop),
        }
        sampling = build(Sampling, sampling_keys, "sampling")

        arrival_ns = frontend.service.now()
        ids = frontend.encode(prompt)
        generation = frontend.submit(
            ids,
            max_tokens,
            sampling,
            ignore_eos=ignore_eos,
            priority=priority,
            tenant=tenant,
            arrival_ns=arrival_ns,
        )
        try:
            while token := await generation.tokens.get():
                yield token
        finally:
            frontend.abort(generation)
        if generation.sequence.status != "finished":
            raise HeadwayError(generation.why_incomplete)

    def _load(self) -> Frontend:
        """Imports torch and loads the model. It blocks, so it runs off the event loop."""
        from engines.executor.deployment import Deployment
        from engines.runtime.frontend import Frontend
        from engines.runtime.service import Service

        checkpoint = Checkpoint.open(self._model)
        tokenizer = tokenizer_if_any(self._model)
        swaps = self._policy.preemption in ("swap", "auto")
        deployment = Deployment(checkpoint, self._settings, self._serving, swaps=swaps)
        service = Service(deployment, Fleet([self._policy]))
        return Frontend(service, tokenizer, Journal(service))
