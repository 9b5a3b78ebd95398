"""A replica as an asyncio actor. The model runs on another thread or in a worker, so the event loop never blocks."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from engines.executor.runner import Runner
from engines.executor.work import works_of
from engines.runtime.realtime import Mailbox

if TYPE_CHECKING:
    from engines.runtime.service import Service

T = TypeVar("T")


class Replica:
    def __init__(self, service: Service, index: int) -> None:
        self.mailbox = Mailbox()
        self._service, self._index = service, index
        self._scheduler = service.cluster.schedulers[index]
        self._sentinels = service.devices.sentinels[index : index + 1]
        self._stopped_because = ""

    def stop(self, reason: str) -> None:
        """After the step in flight. Requests that are left fail."""
        self._stopped_because = self._stopped_because or reason
        self.mailbox.ring()

    async def call(self, function: Callable[..., T], *args: Any) -> T:
        """Runs `function(runner, *args)` where this replica's model is."""
        try:
            return await asyncio.wrap_future(
                self._service.devices.submit(self._index, function, *args)
            )
        except BrokenExecutor:
            self._mourn()
            raise

    async def run(self) -> None:
        service = self._service
        for sentinel in self._sentinels:
            asyncio.get_running_loop().add_reader(sentinel, self._mourn)
        try:
            while not self._stopped_because:
                await self._step()
            self._scheduler.intake.settle(service.now(), -1)
        except Exception as error:  # from the model or the policy: nobody may be left waiting
            service.fault(self._index, error)
        service.cluster.fail(self._index, self._stopped_because, service.now())
        service.report(self._index)

    def _mourn(self) -> None:
        self.stop(f"the worker of replica {self._index} died")
        for sentinel in self._sentinels:
            asyncio.get_running_loop().remove_reader(sentinel)

    async def _step(self) -> None:
        service, scheduler = self._service, self._scheduler
        step = scheduler.schedule(now := service.now())
        wake_ns = now if step or scheduler.roster.ended else scheduler.wake_ns(now)
        service.report(self._index)
        if step is None:
            if wake_ns > now:
                await self.mailbox.wait(wake_ns, service.now())
            return
        works = works_of(step, service.known, scheduler.roster.limits.draft_tokens > 0)
        yields, results = await self.call(Runner.run, step.copies, works), {}
        for (sequence, grant), (tokens, drafted) in zip(step.grants.items(), yields, strict=True):
            grant.drafts = drafted
            if tokens:
                results[sequence] = service.outputs[sequence].extend(tokens)
        scheduler.commit(step, service.now(), results)
        service.report(self._index)
