"""The engine's Python API."""

from __future__ import annotations

import asyncio
import random
from collections.abc import AsyncGenerator, Mapping
from collections.abc import Sequence as Series
from itertools import count
from typing import TYPE_CHECKING, Any, Self

from engines.checkpoint import Checkpoint
from engines.output import Output, Token
from engines.settings import EngineSettings
from engines.text import Messages, TextStream, Tokenizer
from research.core.sequence import Sequence
from research.errors import HeadwayError, InputError
from research.job import Job, Sampling
from research.policies import ChunkedPrefill
from research.policy import Policy
from research.serving import KV, Admission, Serving, Speculation
from research.settings import Count, build, check

if TYPE_CHECKING:
    from engines.deployment import Deployment
    from engines.replica import Replica

Section = Mapping[str, Any] | None


class Engine:
    """Serves a Hugging Face model under a policy. Entering the context loads it; leaving frees it.

    `model` is a hub name or a folder. The other arguments take the keys of the config sections they are named after:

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
        self._model, self._policy = str(model), policy or ChunkedPrefill()
        self._settings = build(EngineSettings, dict(backend or {}), "backend")
        self._serving = Serving(
            build(KV, dict(kv or {}), "kv"),
            build(Admission, dict(admission or {}), "admission"),
            build(Speculation, dict(speculation or {}), "speculation"),
        )
        self._running: tuple[Deployment, Replica, Tokenizer, asyncio.Task[None]] | None = None
        self._inboxes: dict[Sequence, asyncio.Queue[Token | None]] = {}
        self._ids = count()

    async def __aenter__(self) -> Self:
        deployment, tokenizer = await asyncio.to_thread(self._load)
        replica = deployment.replica(self._policy)
        replica.scheduler.expect_arrivals(False)  # no workload will say when it has ended, so wait for nobody
        replica.tell_ended = self._hear
        self._running = deployment, replica, tokenizer, asyncio.create_task(replica.run())
        return self

    async def __aexit__(self, *error: object) -> None:
        if self._running:
            deployment, replica, _, serving = self._running
            self._running = None
            replica.close()
            await serving
            deployment.close()

    async def generate(
        self,
        prompt: str | Series[int] | Messages,
        *,
        max_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Series[str] = (),
        ignore_eos: bool = False,
        priority: float = 0,
        tenant: str = "",
    ) -> AsyncGenerator[Token, None]:
        """Streams the tokens that follow text, token ids or chat messages. Leaving early frees the request's blocks.

        Raises `InputError` for a bad argument, and `HeadwayError` if the request is rejected, times out or fails.
        """
        if self._running is None:
            raise HeadwayError("the engine is not running: use it as `async with Engine() as engine`")
        deployment, replica, tokenizer, _ = self._running
        check("max_tokens", max_tokens, Count)
        check("priority", priority, float)
        seed = random.getrandbits(63) if seed is None else seed
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        sampling = build(
            Sampling,
            {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed, "stop": stops},
            "sampling",
        )
        if not isinstance(prompt, str | list | tuple):
            raise InputError(f"the prompt must be text, token ids or chat messages, not {type(prompt).__name__}")
        given: Any = prompt
        ids = (
            tokenizer.encode(given) if isinstance(given, str) or (given and isinstance(given[0], dict)) else list(given)
        )
        deployment.check_prompt("the prompt", ids)

        now = replica.now()
        job = Job(
            str(next(self._ids)),
            len(ids),
            max_tokens,
            now,
            priority,
            tenant,
            token_ids=tuple(ids),
            stop_at_eos=not ignore_eos,
            sampling=sampling,
        )
        inbox: asyncio.Queue[Token | None] = asyncio.Queue()
        sequence = replica.add(job, ids, now, TextStream(tokenizer.decode, stops, ids), inbox.put_nowait)
        self._inboxes[sequence] = inbox
        replica.report()  # a rejection need not wait for the step in flight
        try:
            while token := await inbox.get():
                yield token
        finally:
            replica.abort(job.id, replica.now())
        if sequence.status != "finished":
            raise HeadwayError(
                f"the request was not completed ({sequence.status.replace('_', ' ')}): {sequence.reason}"
            )

    def _load(self) -> tuple[Deployment, Tokenizer]:
        from engines.deployment import Deployment

        checkpoint, tokenizer = Checkpoint.open(self._model), Tokenizer(self._model)
        return Deployment(
            checkpoint, self._settings, self._serving, swaps=self._policy.preemption in ("swap", "auto")
        ), tokenizer

    def _hear(self, sequence: Sequence, output: Output) -> None:
        self._inboxes.pop(sequence).put_nowait(None)
