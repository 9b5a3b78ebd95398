"""The client as an asyncio actor: plays a workload against our engine in real time."""

import asyncio
import gc
from collections.abc import Callable

from engines.clients.prompts import Prompts
from engines.executor.deployment import Devices
from engines.models.text import Tokenizer, check_prompt
from engines.runtime.output import Output
from engines.runtime.realtime import INTERRUPTED, Interruption, Mailbox
from engines.runtime.service import Service
from research.cluster.cluster import Fleet
from research.core import Record, Sequence
from research.costs import Costs
from research.errors import HeadwayError
from research.policy import Policy
from research.workloads.client import Client, Workload
from research.workloads.job import Job


class LocalClient:
    """Gives a `Client` a clock, and is its `Server`: it turns each job into token ids."""

    def __init__(
        self,
        service: Service,
        workload: Workload,
        seed: int,
        tokenizer: Tokenizer | None,
        progress: Callable[[int], None],
        interruption: Interruption,
    ) -> None:
        self.texts: dict[str, str] = {}  # by id, where a stop string may have cut the text short
        self._service = service
        self._client = Client(workload)
        self._mailbox = Mailbox()
        self._prompts = Prompts(workload.jobs, service.devices.shape.vocab, seed)
        self._tokenizer = tokenizer
        self._progress = progress
        self._interruption = interruption
        service.tell_ended = self._on_ended

    async def run(self) -> None:
        """Sends until every request has been answered, or the run is cut short."""
        service = self._service
        with self._interruption.ringing(self._mailbox):
            while not (self._client.done or self._cut_short):
                self._send_due()
                service.announce_ended()
                await self._mailbox.wait(self._client.next_ns(), service.now())

    def add(self, job: Job, now: int) -> None:
        prompt = []  # for one that is too long to be accepted
        if job.prompt_tokens < self._service.devices.limits.context_tokens:
            prompt = self._prompts.of(job)
        if job.hashes and prompt:
            # Hashes only describe the content, and a wrong cache hit would give wrong tokens.
            job = job.replace(token_ids=tuple(prompt))
        stream = None
        if job.sampling.stop and self._tokenizer:
            stream = self._tokenizer.stream(job.sampling.stop, prompt)
        self._service.add(job, prompt, stream)

    def abort(self, request_id: str, now: int) -> None:
        self._service.abort(request_id)

    def expect_arrivals(self, expected: bool) -> None:
        self._service.cluster.expect_arrivals(expected)

    @property
    def _cut_short(self) -> bool:
        return self._interruption.came or self._service.failure is not None

    def _send_due(self) -> None:
        if not self._cut_short:
            self._client.send_due(self, self._service.now())

    def _on_ended(self, sequence: Sequence, output: Output) -> None:
        if sequence.job.sampling.stop:
            self.texts[sequence.job.id] = output.text
        self._progress(1)
        self._client.hear(sequence.job, self._service.now())
        # At once, so that a closed-loop client's next request is there for the very next plan.
        self._send_due()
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
    interruption: Interruption | None = None,
) -> tuple[Record, dict[str, str]]:
    """Runs a workload to its end. Returns the record, and the texts that stop strings cut.

    After a signal to stop it returns what has been sent, if it was given an `interruption` to
    note that in. Otherwise it raises `KeyboardInterrupt`.
    """
    for job in workload.jobs:
        if job.token_ids is not None:
            check_prompt(f"the prompt of request {job.id!r}", job.token_ids, devices.shape.vocab)
    service = Service(devices, Fleet.of(policy), costs)
    unwatched = Interruption()
    client = LocalClient(service, workload, seed, tokenizer, progress, interruption or unwatched)

    gc.freeze()  # a full collection over torch's objects would stall a step by a tenth of a second
    try:
        asyncio.run(_run_together(service, client))
    finally:
        gc.unfreeze()
    if unwatched.came:
        raise KeyboardInterrupt
    failure = service.failure
    if isinstance(failure, HeadwayError):
        raise failure
    if failure:
        raise HeadwayError(f"the engine failed: {type(failure).__name__}: {failure}") from failure
    return service.cluster.record(), client.texts


async def _run_together(service: Service, client: LocalClient) -> None:
    service.clock.restart()
    sending = asyncio.create_task(client.run())
    await asyncio.sleep(0)  # so that the first arrivals are there for the first step
    serving = asyncio.create_task(service.run())
    await asyncio.wait([sending, serving], return_when=asyncio.FIRST_COMPLETED)
    if sending.done():
        service.close(INTERRUPTED)  # only then is any request left
    await serving
    if not service.failure:
        await sending  # if every worker has died, the requests still to come fail as they arrive
    sending.cancel()
