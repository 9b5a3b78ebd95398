"""Takes requests as they come, for the Python API and the HTTP server."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

from engines.clients.prompts import check_prompt
from engines.models.text import Tokenizer
from engines.runtime.journal import Journal
from engines.runtime.output import Output, Token
from engines.runtime.service import Service
from research.core.sequence import Sequence
from research.errors import HeadwayError, InputError
from research.workloads.job import DEFAULT_TIER, Job, Sampling, Tier


@dataclass(frozen=True)
class Generation:
    sequence: Sequence
    tokens: asyncio.Queue[
        Token | None
    ]  # None once it has ended. Unbounded, so a slow reader holds up nobody

    @property
    def why_incomplete(self) -> str:
        return f"the request was not completed ({self.sequence.status.replace('_', ' ')}): {self.sequence.reason}"


class Frontend:
    def __init__(
        self,
        service: Service,
        tokenizer: Tokenizer | None,
        journal: Journal,
        tier: Tier = DEFAULT_TIER,
    ) -> None:
        self.service = service
        self.tell_ended: Callable[[Sequence], None] = lambda sequence: None
        self._tokenizer, self._journal, self._tier = tokenizer, journal, tier
        self._open: dict[Sequence, Generation] = {}
        self._ids = count()
        service.tell_ended = self._hear
        service.cluster.expect_arrivals(
            False
        )  # no workload will say when it has ended, so wait for nobody

    def encode(self, prompt: Any) -> list[int]:
        """From text, token ids or chat messages. It may be called from any thread."""
        if not isinstance(prompt, str | list | tuple):
            raise InputError(
                f"the prompt must be text, token ids or chat messages, not {type(prompt).__name__}"
            )
        if prompt and isinstance(prompt[0], str | dict):
            if self._tokenizer is None:
                raise InputError("the model has no tokenizer, so the prompt must be token ids")
            prompt = self._tokenizer.encode(prompt if isinstance(prompt, str) else list(prompt))
        check_prompt("the prompt", prompt, self.service.devices.shape.vocab)
        return list(prompt)

    def submit(
        self,
        ids: list[int],
        max_tokens: int,
        sampling: Sampling,
        *,
        ignore_eos: bool,
        priority: float,
        tenant: str,
        arrival_ns: int,
    ) -> Generation:
        service = self.service
        if outage := service.cluster.outage:
            raise HeadwayError(f"the engine has stopped: {outage}")
        if sampling.stop and self._tokenizer is None:
            raise InputError("the model has no tokenizer, so stop strings cannot apply")
        job = Job(
            str(next(self._ids)), len(ids), max_tokens, arrival_ns, priority, tenant, self._tier
        )
        job = job.replace(token_ids=tuple(ids), stop_at_eos=not ignore_eos, sampling=sampling)
        tokens: asyncio.Queue[Token | None] = asyncio.Queue()
        stream = self._tokenizer.stream(sampling.stop, ids) if self._tokenizer else None
        sequence = service.add(job, ids, stream, tokens.put_nowait)
        self._open[sequence] = generation = Generation(sequence, tokens)
        service.report()  # a rejection need not wait for the step in flight
        return generation

    def abort(self, generation: Generation) -> None:
        """Does nothing if it has ended."""
        self.service.abort(generation.sequence.job.id)

    def _hear(self, sequence: Sequence, output: Output) -> None:
        self._open.pop(sequence).tokens.put_nowait(None)
        self._journal.tidy()
        self.tell_ended(sequence)
