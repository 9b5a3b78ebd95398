"""A cluster at work in real time: its replicas' actors, their clock, and each request's output."""

import asyncio
from collections.abc import Callable
from time import perf_counter_ns

from engines.executor.deployment import Devices
from engines.executor.transport import receive_kv, send_kv
from engines.models.text_stream import TextStream
from engines.runtime.output import Output, Token
from engines.runtime.realtime import Clock
from engines.runtime.replica import AsyncReplica
from research.cluster.cluster import Cluster, Fleet
from research.core import Outcome, Sequence, Transfer
from research.costs import Costs
from research.errors import HeadwayError
from research.workloads.job import Job


class Service:
    """Takes requests, and calls `tell_ended` once for each. It is the cluster's `Driver`."""

    def __init__(self, devices: Devices, fleet: Fleet, costs: Costs | None = None) -> None:
        self.devices = devices
        costs = costs or devices.roofline
        self.cluster = Cluster(
            fleet, devices.limits, costs, self, stopwatch=perf_counter_ns, shortcut=True
        )
        self.clock = Clock()
        self._held_ns: int | None = None  # the time, while an outcome is being passed on
        self.outputs: dict[Sequence, Output] = {}  # of the requests that have not ended
        self.tell_ended: Callable[[Sequence, Output], None] = lambda sequence, output: None
        # Hears of each step's tokens, and whose each is, before it hears of any who end with them.
        self.tell_tokens: Callable[[list[Sequence], list[int]], None] = lambda owners, tokens: None
        self.failure: Exception | None = None  # that stopped every replica
        self._replicas = [AsyncReplica(self, index) for index in range(len(fleet.policies))]
        self._transfers: set[asyncio.Task[None]] = set()

    def now(self) -> int:
        return self.clock.now() if self._held_ns is None else self._held_ns

    async def run(self) -> None:
        """Serves until `close`, or until every replica has failed."""
        await asyncio.gather(*(replica.run() for replica in self._replicas))
        await asyncio.gather(*self._transfers)

    def close(self, reason: str = "the engine was closed") -> None:
        """Stops after the steps in flight. The requests that are then left fail with `reason`."""
        for replica in self._replicas:
            replica.stop(reason)

    # For clients

    def add(
        self,
        job: Job,
        prompt: list[int],
        stream: TextStream | None = None,
        listener: Callable[[Token], None] | None = None,
    ) -> Sequence:
        """Takes a request. Call `announce_ended` afterwards, since it may have been rejected."""
        sequence = self.cluster.add(job, self.now())
        self.outputs[sequence] = Output(job, prompt, self.devices.eos, stream, listener)
        return sequence

    def abort(self, request_id: str) -> None:
        """Cancels a request, unless it has ended."""
        self.cluster.abort(request_id, self.now())

    def stop(self, sequence: Sequence) -> None:
        """Has a request finish with its next token, unless it has ended."""
        if sequence in self.outputs:
            self.outputs[sequence].stops_next = True

    def announce_ended(self) -> None:
        """Calls `tell_ended` for each request that has ended, also while it is being called."""
        while ended := self.cluster.take_ended():
            for sequence in ended:
                self.tell_ended(sequence, self.outputs.pop(sequence))

    # For replicas

    def take_tokens(self, owners: list[Sequence], token_ids: list[int]) -> list[Sequence]:
        """Gives each of a step's tokens to its owner. Returns those who stop early with one."""
        takers = []
        taken = []
        stopped = []
        for sequence, token_id in zip(owners, token_ids, strict=True):
            output = self.outputs.get(sequence)
            # A request that stopped or ended after this step was planned has no use for its token.
            if output is None or output.finish_reason:
                continue
            output.append(token_id)
            sequence.output_ids.append(token_id)
            takers.append(sequence)
            taken.append(token_id)
            if output.finish_reason == "stop":
                stopped.append(sequence)
        self.tell_tokens(takers, taken)
        return stopped

    def dispatch(self, outcome: Outcome, called_ns: int) -> None:
        """Passes on what a replica's scheduler returned from a call at `called_ns`.

        What clients send in answer counts as sent 1 ns later. A replay can then tell that the next
        plan saw it, even if that plan came to nothing and so has no time on record.
        """
        self._held_ns = called_ns + 1
        try:
            self.cluster.dispatch(outcome, self.now())
            self.announce_ended()
        finally:
            self._held_ns = None

    def fault(self, replica: int, error: Exception) -> None:
        """A cluster outlives a worker, but not a broken policy or router."""
        if len(self._replicas) > 1 and not isinstance(error, HeadwayError):
            cause = f"{type(error).__name__}: {error}"
            self._replicas[replica].stop(f"the worker of replica {replica} failed: {cause}")
        else:
            self.abandon(error)

    # As the cluster's driver

    def frontend_ns(self, job: Job) -> int:
        return 0  # whatever it took has already passed

    def wake(self, replica: int, at_ns: int = 0) -> None:
        self._replicas[replica].mailbox.ring()

    def move(self, transfer: Transfer) -> None:
        task = asyncio.create_task(self._move(transfer))
        self._transfers.add(task)
        task.add_done_callback(self._transfers.discard)

    def catch_up(self, replica: int) -> None:
        """Every step is committed as it ends."""

    def abandon(self, error: Exception) -> None:
        self.failure = self.failure or error
        self.close(f"the engine failed: {error}")

    async def _move(self, transfer: Transfer) -> None:
        """The target is asked only once the KV is on its way, so it never waits for the source."""
        source = transfer.source
        target = transfer.target
        failure = ""
        try:
            if transfer.to_blocks:
                sending = self.devices.submit(source, send_kv, transfer.from_blocks, target)
                await self._replicas[source].wait_for(sending)
                receiving = self.devices.submit(target, receive_kv, transfer.to_blocks, source)
                await self._replicas[target].wait_for(receiving)
        except Exception as error:
            failure = f"its KV was lost between workers {source} and {target}: {error}"
        self.cluster.land(transfer, self.now(), failure)
