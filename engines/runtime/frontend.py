"""Takes requests as they come, for the Python API."""

import asyncio
from dataclasses import dataclass
from itertools import count
from typing import Any

from engines.models.text import Tokenizer, encode_prompt, stream_for
from engines.runtime.journal import Journal
from engines.runtime.output import Output, Token, why_incomplete
from engines.runtime.service import Service
from research.core import Sequence
from research.errors import HeadwayError
from research.workloads.job import Job, Sampling


@dataclass(frozen=True)
class Generation:
    """A submitted request, for its sender to read."""

    sequence: Sequence
    # None follows the last token. It is unbounded, so that a slow reader holds nobody up.
    tokens: asyncio.Queue[Token | None]

    @property
    def why_incomplete(self) -> str:
        return why_incomplete(self.sequence.status, self.sequence.reason)


class Frontend:
    """Turns prompts into jobs for a `Service`, and gives each sender a queue of its tokens."""

    def __init__(self, service: Service, tokenizer: Tokenizer | None, journal: Journal) -> None:
        self.service = service
        self._tokenizer = tokenizer
        self._journal = journal
        self._open: dict[Sequence, Generation] = {}
        self._ids = count()
        service.tell_ended = self._on_ended
        # No workload will say when it has ended, so no policy may wait for more requests.
        service.cluster.expect_arrivals(False)

    def encode(self, prompt: Any) -> list[int]:
        """Checked token ids, from text, token ids or chat messages. Any thread may call it."""
        return encode_prompt(prompt, self._tokenizer, self.service.devices.shape.vocab)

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
        """Starts a request from what `encode` gave. A rejected one comes back already ended."""
        outage = self.service.cluster.outage
        if outage:
            raise HeadwayError(f"the engine has stopped: {outage}")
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
        stream = stream_for(job, self._tokenizer)
        tokens: asyncio.Queue[Token | None] = asyncio.Queue()
        sequence = self.service.add(job, ids, stream, tokens.put_nowait)
        generation = Generation(sequence, tokens)
        self._open[sequence] = generation
        self.service.announce_ended()
        return generation

    def abort(self, generation: Generation) -> None:
        """Cancels a request, unless it has ended."""
        self.service.abort(generation.sequence.job.id)

    def _on_ended(self, sequence: Sequence, output: Output) -> None:
        self._open.pop(sequence).tokens.put_nowait(None)
        self._journal.tidy()
