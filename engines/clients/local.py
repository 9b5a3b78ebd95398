"""The client as an asyncio actor: plays a workload against the engine in real time."""

import asyncio
import gc
from collections.abc import Callable

from engines.clients.prompts import Prompts, check_prompt
from engines.executor.deployment import Devices
from engines.models.text import Tokenizer
from engines.runtime.output import Output
from engines.runtime.realtime import Mailbox
from engines.runtime.service import Service
from research.cluster.cluster import Fleet
from research.core.sequence import Sequence
from research.costs import Costs
from research.errors import HeadwayError
from research.policy import Policy
from research.results.record import Record
from research.workloads.client import Client, Workload
from research.workloads.job import Job


class ClientActor:
    def __init__(
        self,
        service: Service,
        workload: Workload,
        seed: int,
        tokenizer: Tokenizer | None,
        progress: Callable[[int], None],
    ) -> None:
        self._service, self._client, self._mailbox = service, Client(workload), Mailbox()
        self._prompts = Prompts(workload.jobs, service.devices.shape.vocab, seed)
        self._tokenizer, self._progress = tokenizer, progress
        self.texts: dict[
            str, str
        ] = {}  # of requests with stop strings, whose text ends before their tokens do
        service.tell_ended = self._hear

    async def run(self) -> None:
        service = self._service
        while not (self._client.done or service.failure):
            self._send()
            service.report()
            await self._mailbox.wait(self._client.next_ns, service.now())

    def add(self, job: Job, now: int) -> None:
        prompt = (
            self._prompts.of(job)
            if job.prompt_tokens < self._service.devices.limits.context_tokens
            else []
        )
        if (
            job.hashes and prompt
        ):  # hashes only describe the content, and a wrong cache hit would give wrong tokens
            job = job.replace(token_ids=tuple(prompt))
        stop, tokenizer = job.sampling.stop, self._tokenizer
        self._service.add(
            job, prompt, tokenizer.stream(stop, prompt) if stop and tokenizer else None
        )

    def abort(self, request_id: str, now: int) -> None:
        self._service.abort(request_id)

    def expect_arrivals(self, expected: bool) -> None:
        self._service.cluster.expect_arrivals(expected)

    def _send(self) -> None:
        if not self._service.failure:
            self._client.send_due(self, self._service.now())

    def _hear(self, sequence: Sequence, output: Output) -> None:
        if sequence.job.sampling.stop:
            self.texts[sequence.job.id] = output.text
        self._progress(1)
        self._client.hear([sequence], self._service.now())
        self._send()  # now, so that a closed-loop client's next request is there for the very next step
        self._mailbox.ring()


def play(
    devices: Devices,
    workload: Workload,
    policy: Policy | Fleet,
    *,
    costs: Costs | None = None,
    seed: int = 0,
    tokenizer: Tokenizer | None = None,
    progress: Callable[[int], None] = lambda ended: None,
) -> tuple[Record, dict[str, str]]:
    """Returns the record, and the texts that stop strings cut."""
    for job in workload.jobs:
        if job.token_ids is not None:
            check_prompt(f"the prompt of request {job.id!r}", job.token_ids, devices.shape.vocab)
    service = Service(devices, Fleet.of(policy), costs)
    client = ClientActor(service, workload, seed, tokenizer, progress)

    async def both() -> None:
        service.clock.restart()
        sending = asyncio.create_task(client.run())
        await asyncio.sleep(0)  # the first arrivals are there for the first step
        serving = asyncio.create_task(service.run())
        await asyncio.wait([sending, serving], return_when=asyncio.FIRST_COMPLETED)
        if sending.done():
            service.close()
        await serving
        if not service.failure:
            await (
                sending
            )  # if every worker has died, the requests still to come fail as they arrive
        sending.cancel()

    gc.freeze()  # a full collection over torch's objects would stall a step by a tenth of a second
    try:
        asyncio.run(both())
    finally:
        gc.unfreeze()
    if isinstance(failure := service.failure, HeadwayError):
        raise failure
    if failure:
        raise HeadwayError(f"the engine failed: {type(failure).__name__}: {failure}") from failure
    return service.cluster.record(), client.texts
