"""The client as an asyncio actor: plays a workload against a replica in real time."""

import asyncio
import gc
from collections.abc import Callable

from engines.deployment import Deployment
from engines.output import Output
from engines.prompts import prompt_ids
from engines.replica import Mailbox, Replica
from engines.text import TextStream, Tokenizer
from research.client import Client, Workload
from research.core.sequence import Sequence
from research.costs import Costs
from research.errors import HeadwayError
from research.job import Job
from research.policy import Policy
from research.record import Record


class ClientActor:
    def __init__(
        self,
        replica: Replica,
        workload: Workload,
        vocab: int,
        seed: int,
        tokenizer: Tokenizer | None,
        progress: Callable[[int], None],
    ) -> None:
        self._replica, self._client, self._mailbox = replica, Client(workload), Mailbox()
        self._vocab, self._seed, self._tokenizer, self._progress = vocab, seed, tokenizer, progress
        self._followed = {job.follows for job in workload.jobs}
        self._histories: dict[str | None, list[int]] = {}
        self.texts: dict[str, str] = {}  # of requests with stop strings, whose text ends before their tokens do
        replica.tell_ended = self._hear

    async def run(self) -> None:
        replica = self._replica
        while not (self._client.done or replica.failure):
            self._send()
            await self._mailbox.wait(self._client.next_ns, replica.now())
        replica.close()

    def add(self, job: Job, now: int) -> None:
        context = self._replica.scheduler.roster.limits.context_tokens
        history = self._histories.pop(job.follows, None)
        prompt = prompt_ids(job, self._vocab, self._seed, history) if job.prompt_tokens < context else []
        if job.id in self._followed:
            self._histories[job.id] = prompt  # the replica appends the output to it
        stream = (
            TextStream(self._tokenizer.decode, job.sampling.stop, prompt)
            if job.sampling.stop and self._tokenizer
            else None
        )
        self._replica.add(job, prompt, self._replica.now(), stream)

    def abort(self, request_id: str, now: int) -> None:
        self._replica.abort(request_id, self._replica.now())

    def expect_arrivals(self, expected: bool) -> None:
        self._replica.scheduler.expect_arrivals(expected)

    def _send(self) -> None:
        if not self._replica.failure:
            self._client.send_due(self, self._replica.now())

    def _hear(self, sequence: Sequence, output: Output) -> None:
        if sequence.job.sampling.stop:
            self.texts[sequence.job.id] = output.text
        self._progress(1)
        self._client.hear([sequence], self._replica.now())
        self._send()  # now, so that a closed-loop client's next request is there for the very next step
        self._mailbox.ring()


def play(
    deployment: Deployment,
    workload: Workload,
    policy: Policy,
    *,
    costs: Costs | None = None,
    seed: int = 0,
    tokenizer: Tokenizer | None = None,
    progress: Callable[[int], None] = lambda ended: None,
) -> tuple[Record, dict[str, str]]:
    """Returns the record, and the texts that stop strings cut."""
    for job in workload.jobs:
        if job.token_ids is not None:
            deployment.check_prompt(f"the prompt of request {job.id!r}", job.token_ids)
    replica = deployment.replica(policy, costs)
    client = ClientActor(replica, workload, deployment.network.shape.vocab, seed, tokenizer, progress)

    async def both() -> None:
        replica.restart_clock()
        sending = asyncio.create_task(client.run())
        await asyncio.sleep(0)  # the first arrivals are there for the first step
        serving = asyncio.create_task(replica.run())
        await asyncio.wait([sending, serving], return_when=asyncio.FIRST_COMPLETED)
        replica.close()
        await serving
        if sending.done():
            sending.result()
        sending.cancel()

    gc.freeze()  # a full collection over torch's objects would stall a step by a tenth of a second
    try:
        asyncio.run(both())
    finally:
        gc.unfreeze()
    if isinstance(replica.failure, HeadwayError):
        raise replica.failure
    if replica.failure:
        raise HeadwayError(
            f"the engine failed: {type(replica.failure).__name__}: {replica.failure}"
        ) from replica.failure
    return replica.scheduler.record, client.texts
