"""The engine's Python API."""

from __future__ import annotations

import asyncio
import random
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any, Self, TypeVar

from engines.models.checkpoint import Checkpoint
from engines.models.text import Messages, Tokenizer, encode_prompt, stream_for
from engines.runtime.output import Output, Token, why_incomplete
from engines.settings import EngineSettings
from research import core
from research.cluster.cluster import Fleet
from research.cluster.settings import KV, Admission, ServingSettings, Speculation
from research.errors import HeadwayError, InputError
from research.policies import ChunkedPrefill
from research.policy import Policy
from research.settings import Count, build, check
from research.workloads.job import Job, Sampling

if TYPE_CHECKING:
    from engines.runtime.service import Service

T = TypeVar("T")
Section = Mapping[str, Any] | None  # some keys of one section of the config
# None follows the last token. It is unbounded, so that a slow reader holds nobody up.
Inbox = asyncio.Queue[Token | None]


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
        if not isinstance(policy, Policy | None):
            raise InputError(f"policy must be an instance of Policy, such as SJF(), not {policy!r}")
        self._model = str(model)
        self._policy = policy or ChunkedPrefill()
        self._settings = _read(EngineSettings, backend, "backend")
        self._serving = ServingSettings(
            kv=_read(KV, kv, "kv"),
            admission=_read(Admission, admission, "admission"),
            speculation=_read(Speculation, speculation, "speculation"),
        )
        if self._serving.kv.dtype == "fp8":
            raise InputError("kv.dtype: the engine cannot keep fp8 KV")
        self._service: Service | None = None  # while the engine is running
        self._tokenizer: Tokenizer | None = None
        self._inboxes: dict[core.Sequence, Inbox] = {}  # of the requests that have not ended
        self._ids = count()

    async def __aenter__(self) -> Self:
        self._service = await asyncio.to_thread(self._load)
        self._service_task = asyncio.create_task(self._service.run())
        return self

    async def __aexit__(self, *error: object) -> None:
        service = self._service
        if service is None:
            return
        self._service = None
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
        service = self._running_service()
        check("max_tokens", max_tokens, Count)
        check("ignore_eos", ignore_eos, bool)
        check("priority", priority, float)
        check("tenant", tenant, str)
        sampling_keys = {
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "seed": random.getrandbits(63) if seed is None else seed,
            "stop": _as_stops(stop),
        }
        sampling = build(Sampling, sampling_keys, "sampling")

        arrival_ns = service.now()
        ids = encode_prompt(prompt, self._tokenizer, service.devices.shape.vocab)
        job = Job(
            id=str(next(self._ids)),
            prompt_tokens=len(ids),
            output_tokens=max_tokens,
            arrival_ns=arrival_ns,
            priority=priority,
            tenant=tenant,
            token_ids=tuple(ids),
            stop_at_eos=not ignore_eos,
            sampling=sampling,
            max_tokens=max_tokens,
        )
        inbox = Inbox()
        sequence = service.add(job, ids, stream_for(job, self._tokenizer), inbox.put_nowait)
        self._inboxes[sequence] = inbox
        service.announce_ended()
        try:
            while token := await inbox.get():
                yield token
        finally:
            service.abort(job.id)
        if sequence.status != "finished":
            raise HeadwayError(why_incomplete(sequence.status, sequence.reason))

    def _running_service(self) -> Service:
        if self._service is None:
            raise HeadwayError(
                "the engine is not running: use it as `async with Engine() as engine`"
            )
        outage = self._service.cluster.outage
        if outage:
            raise HeadwayError(f"the engine has stopped: {outage}")
        return self._service

    def _load(self) -> Service:
        """Imports torch and loads the model. It blocks, so it runs off the event loop."""
        from engines.executor.deployment import Deployment
        from engines.runtime.service import Service

        checkpoint = Checkpoint.open(self._model)
        swaps = self._policy.preemption in ("swap", "auto")
        deployment = Deployment(checkpoint, self._settings, self._serving, swaps=swaps)
        self._tokenizer = deployment.tokenizer
        service = Service(deployment, Fleet([self._policy]))
        (scheduler,) = service.cluster.schedulers

        def on_ended(sequence: core.Sequence, output: Output) -> None:
            self._inboxes.pop(sequence).put_nowait(None)
            scheduler.record.take_logs()  # nobody reads them, and they would fill the memory

        service.tell_ended = on_ended
        # No workload will say when it has ended, so no policy may wait for more requests.
        service.cluster.expect_arrivals(False)
        return service


def _read(cls: type[T], section: Section, name: str) -> T:
    values = section or {}
    return build(cls, dict(values) if isinstance(values, Mapping) else values, name)


def _as_stops(stop: object) -> object:
    """Returns one stop string, or several, as a tuple. Anything else is left to be refused."""
    if isinstance(stop, str):
        return (stop,)
    return tuple(stop) if isinstance(stop, Iterable) else stop
