"""The engine's side of the link. It runs between steps, so it does as little as it can."""

from engines.runtime.journal import Journal
from engines.runtime.output import Output
from engines.runtime.service import Service
from engines.server.link import (
    Abort,
    AskStatus,
    Drained,
    Ended,
    Link,
    Status,
    Stop,
    Submit,
    Tokens,
    Unserved,
)
from research.core import Sequence
from research.errors import HeadwayError
from research.workloads.job import Job


class Relay:
    """Gives the front's jobs to a `Service`, and tells the front what becomes of them."""

    def __init__(self, service: Service, journal: Journal, link: Link) -> None:
        self._service = service
        self._journal = journal
        self._link = link
        self._open: dict[str, Sequence] = {}
        service.tell_tokens = self._on_tokens
        service.tell_ended = self._on_ended
        # No workload will say when it has ended, so no policy may wait for more requests.
        service.cluster.expect_arrivals(False)

    async def run(self) -> None:
        """Returns once the front has drained. If it dies, the service fails."""
        try:
            await self._obey_front()
        except Exception as error:
            self._service.abandon(error)

    async def _obey_front(self) -> None:
        cluster = self._service.cluster
        async for message in self._link.messages():
            match message:
                case Submit(job):
                    self._submit(job)
                case Stop(request_id) if request_id in self._open:
                    self._service.stop(self._open[request_id])
                case Abort(request_id):
                    self._service.abort(request_id)
                case AskStatus():
                    loads = [scheduler.load() for scheduler in cluster.schedulers]
                    self._link.send(Status(cluster.outage, loads))
                case Drained():
                    return
        raise HeadwayError("the process that serves HTTP died")

    def _submit(self, job: Job) -> None:
        outage = self._service.cluster.outage
        if outage:
            self._link.send(Unserved(job.id, outage))
            return
        self._open[job.id] = self._service.add(job, list(job.token_ids or ()))
        self._service.announce_ended()

    def _on_tokens(self, owners: list[Sequence], tokens: list[int]) -> None:
        if tokens:
            ids = [owner.job.id for owner in owners]
            cached_tokens = [owner.cached_tokens for owner in owners]
            self._link.send(Tokens(ids, tokens, cached_tokens))

    def _on_ended(self, sequence: Sequence, output: Output) -> None:
        job = sequence.job
        del self._open[job.id]
        assert sequence.ended_ns is not None
        ended = Ended(
            id=job.id,
            status=sequence.status,
            reason=sequence.reason,
            was_scheduled=sequence.scheduled_ns is not None,
            prompt_tokens=job.prompt_tokens,
            cached_tokens=sequence.cached_tokens,
            output_tokens=sequence.emitted,
            preemptions=sequence.preemptions,
            e2e_ns=sequence.ended_ns - job.arrival_ns,
        )
        self._link.send(ended)
        try:
            self._journal.tidy()
        except OSError as error:  # raising it would leave those who end after this one untold
            self._service.abandon(error)
