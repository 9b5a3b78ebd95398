"""A cluster at work in real time: its replicas' actors, their clock, and each request's output."""

import asyncio
from collections.abc import Callable

from engines.executor.deployment import Devices
from engines.executor.transport import receive_kv, send_kv
from engines.models.text import TextStream
from engines.runtime.output import Output, Token
from engines.runtime.realtime import Clock
from engines.runtime.replica import Replica
from research.cluster.cluster import Cluster, Fleet
from research.core.handoff import Transfer
from research.core.sequence import Sequence
from research.costs import Costs
from research.errors import HeadwayError
from research.workloads.job import Job


class Service:
    def __init__(self, devices: Devices, fleet: Fleet, costs: Costs | None = None) -> None:
        self.devices = devices
        self.cluster = Cluster(fleet, devices.limits, costs or devices.roofline, self)
        self.tell_ended: Callable[[Sequence, Output], None] = lambda sequence, output: None
        self.failure: Exception | None = None  # that stopped every replica
        self.outputs: dict[Sequence, Output] = {}
        self.known: dict[Sequence, list[int]] = {}  # each request's prompt and output so far
        self._replicas = [Replica(self, index) for index in range(len(fleet.policies))]
        self._moving: set[asyncio.Task[None]] = set()
        self.clock = Clock()
        self.now = self.clock.now

    def add(
        self,
        job: Job,
        prompt: list[int],
        stream: TextStream | None = None,
        listener: Callable[[Token], None] | None = None,
    ) -> Sequence:
        """Call `report` afterwards: the request may have been turned away."""
        sequence = self.cluster.add(job, self.now())
        self.known[sequence] = prompt
        self.outputs[sequence] = Output(sequence, prompt, self.devices.eos, stream, listener)
        return sequence

    def abort(self, request_id: str) -> None:
        self.cluster.abort(request_id, self.now())

    def close(self, reason: str = "the engine was closed") -> None:
        for replica in self._replicas:
            replica.stop(reason)

    async def run(self) -> None:
        await asyncio.gather(*(replica.run() for replica in self._replicas))
        await asyncio.gather(*self._moving)

    def report(self, replica: int | None = None) -> None:
        if replica is not None:
            self.cluster.collect(replica, self.now())
        while self.cluster.ended:
            sequence = self.cluster.ended.pop(0)
            del self.known[sequence]
            self.tell_ended(sequence, self.outputs.pop(sequence))

    def fault(self, replica: int, error: Exception) -> None:
        """A cluster outlives a worker, but not a broken policy or router."""
        if len(self._replicas) > 1 and not isinstance(error, HeadwayError):
            self._replicas[replica].stop(
                f"the worker of replica {replica} failed: {type(error).__name__}: {error}"
            )
        else:
            self.abandon(error)

    def abandon(self, error: Exception) -> None:
        self.failure = self.failure or error
        self.close(f"the engine failed: {error}")

    def frontend_ns(self, job: Job) -> int:
        return 0  # whatever it took has passed

    def wake(self, replica: int, at_ns: int = 0) -> None:
        self._replicas[replica].mailbox.ring()

    def catch_up(self, replica: int) -> None:
        """Every step is committed as it ends."""

    def move(self, transfer: Transfer) -> None:
        task = asyncio.create_task(self._move(transfer))
        self._moving.add(task)
        task.add_done_callback(self._moving.discard)

    async def _move(self, transfer: Transfer) -> None:
        """The target is asked only once the KV is on its way, so it never waits for a prefill step to end."""
        failure = ""
        try:
            if transfer.to_blocks:
                await self._replicas[transfer.source].call(
                    send_kv, transfer.from_blocks, transfer.target
                )
                await self._replicas[transfer.target].call(
                    receive_kv, transfer.to_blocks, transfer.source
                )
        except Exception as error:
            failure = (
                f"its KV was lost between workers {transfer.source} and {transfer.target}: {error}"
            )
        self.cluster.land(transfer, self.now(), failure)
