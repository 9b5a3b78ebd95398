"""A replica as an asyncio actor.

Its model runs on another thread or in a worker process, so the event loop never blocks.
"""

import asyncio
from collections import deque
from collections.abc import Mapping
from concurrent.futures import BrokenExecutor, Future
from typing import NamedTuple, Protocol, TypeVar

from engines.executor.deployment import Devices
from engines.executor.step_input import StepOutput
from engines.runtime.output import Output
from engines.runtime.realtime import Mailbox
from engines.runtime.step_writer import StepWriter
from research.clock import NEVER
from research.cluster.cluster import Cluster
from research.core import Outcome, Sample, Sequence, Step

T = TypeVar("T")


class Host(Protocol):
    """What a replica needs of the `Service` that it belongs to."""

    devices: Devices
    cluster: Cluster

    @property
    def outputs(self) -> Mapping[Sequence, Output]: ...
    def now(self) -> int: ...
    def take_tokens(self, owners: list[Sequence], token_ids: list[int]) -> list[Sequence]: ...
    def dispatch(self, outcome: Outcome, called_ns: int) -> None: ...
    def announce_ended(self) -> None: ...
    def fault(self, replica: int, error: Exception) -> None: ...


class _InFlight(NamedTuple):
    step: Step
    sampling: list[Sequence]  # those who sample in it, in the order of its tokens
    future: Future[StepOutput]


class AsyncReplica:
    """Drives one scheduler: plans and launches steps, and commits each when its tokens are back."""

    def __init__(self, service: Host, index: int) -> None:
        self.mailbox = Mailbox()
        self._service = service
        self._index = index
        self._scheduler = service.cluster.schedulers[index]
        self._writer = StepWriter(self._scheduler.limits, service.outputs)
        self._in_flight: deque[_InFlight] = deque()
        self._sentinels = service.devices.sentinels[index : index + 1]  # none without workers
        self._stopped_because = ""

    async def run(self) -> None:
        """Serves until it is stopped or something fails. Every request left then fails."""
        service = self._service
        for sentinel in self._sentinels:
            asyncio.get_running_loop().add_reader(sentinel, self._on_worker_death)
        try:
            while not self._stopped_because:
                wake_ns = self._fill_pipeline()
                if self._in_flight:
                    await self._commit_oldest()
                else:
                    await self.mailbox.wait(wake_ns, service.now())
            while self._in_flight:
                await self._commit_oldest()
        except Exception as error:  # from the model or the policy: nobody may be left waiting
            service.fault(self._index, error)
        service.cluster.fail(self._index, self._stopped_because, service.now())
        service.announce_ended()

    def stop(self, reason: str) -> None:
        """Plans no more steps. Those in flight are still committed."""
        self._stopped_because = self._stopped_because or reason
        self.mailbox.ring()

    async def wait_for(self, future: Future[T]) -> T:
        """The result of work that was given to this replica's device."""
        try:
            return await asyncio.wrap_future(future)
        except BrokenExecutor:
            self._on_worker_death()
            raise

    def _fill_pipeline(self) -> int:
        """Launches as many steps as may be in flight. Returns when to wake, if there are none."""
        while len(self._in_flight) < self._scheduler.max_in_flight:
            now = self._service.now()
            outcome = self._scheduler.schedule(now)
            if outcome.step is not None:
                self._launch(outcome.step)
            self._service.dispatch(outcome, now)
            if outcome.step is None:
                return outcome.wake_ns
        return NEVER

    def _launch(self, step: Step) -> None:
        in_lockstep = self._scheduler.decodes_in_lockstep()
        future = self._service.devices.launch(self._index, self._writer.write(step, in_lockstep))
        granted = [sequence for sequence, grant in step.grants.items() if grant.samples]
        self._in_flight.append(_InFlight(step, [*in_lockstep, *granted], future))

    async def _commit_oldest(self) -> None:
        step, sampling, future = self._in_flight.popleft()
        output = await self.wait_for(future)
        if output.verdicts:
            samples = self._take_drafted(step, sampling, output)
        else:
            stopped = self._service.take_tokens(sampling, output.token_ids)
            samples = dict.fromkeys(stopped, Sample(stopped=True))
        now = self._service.now()
        self._service.dispatch(self._scheduler.commit(now, samples), now)

    def _take_drafted(
        self, step: Step, sampling: list[Sequence], output: StepOutput
    ) -> dict[Sequence, Sample]:
        verdicts = dict(zip(sampling, output.verdicts, strict=True))
        owners = []
        for sequence, verdict in verdicts.items():
            owners += [sequence] * (1 + verdict.accepted)
        stopped = self._service.take_tokens(owners, output.token_ids)
        return {
            sequence: Sample(
                tokens=len(sequence.output_ids) - sequence.emitted,
                stopped=sequence in stopped,
                untried_drafts=step.grants[sequence].drafts - verdict.tried,
            )
            for sequence, verdict in verdicts.items()
        }

    def _on_worker_death(self) -> None:
        self.stop(f"the worker of replica {self._index} died")
        for sentinel in self._sentinels:
            asyncio.get_running_loop().remove_reader(sentinel)
