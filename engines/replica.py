"""The replica as an asyncio actor. The model runs on its own thread, so the event loop never blocks."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection
from concurrent.futures import Executor

from engines.output import Output, Token
from engines.runner import Runner
from engines.text import TextStream
from research.clock import NEVER, NS_PER_S
from research.core.scheduler import Scheduler
from research.core.sequence import Sequence
from research.errors import HeadwayError
from research.job import Job


class Mailbox:
    """Lets an actor sleep until a message comes or a time is reached."""

    def __init__(self) -> None:
        self._rung = asyncio.Event()

    def ring(self) -> None:
        self._rung.set()

    async def wait(self, until_ns: int, now: int) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if until_ns == NEVER else (until_ns - now) / NS_PER_S):
                await self._rung.wait()
        self._rung.clear()


class Replica:
    def __init__(self, scheduler: Scheduler, runner: Runner, thread: Executor, eos: Collection[int]) -> None:
        self.scheduler = scheduler
        self.tell_ended: Callable[[Sequence, Output], None] = lambda sequence, output: None
        self.failure: BaseException | None = None
        self._runner, self._thread, self._eos = runner, thread, eos
        self._mailbox = Mailbox()
        self._outputs: dict[Sequence, Output] = {}
        self._known: dict[Sequence, list[int]] = {}
        self._closing = False
        self._last_ns = -1
        self._origin_ns = time.perf_counter_ns()

    def restart_clock(self) -> None:
        self._origin_ns, self._last_ns = time.perf_counter_ns(), -1

    def now(self) -> int:
        """Never the same twice, so that recorded times alone say what came first."""
        self._last_ns = max(time.perf_counter_ns() - self._origin_ns, self._last_ns + 1)
        return self._last_ns

    def add(
        self,
        job: Job,
        prompt: list[int],
        now: int,
        stream: TextStream | None = None,
        listener: Callable[[Token], None] | None = None,
    ) -> Sequence:
        if self.failure or self._closing:
            raise HeadwayError(f"the engine has stopped{f': {self.failure}' if self.failure else ''}")
        sequence = self.scheduler.add(job, now)
        self._known[sequence] = prompt
        self._outputs[sequence] = Output(sequence, prompt, self._eos, stream, listener)
        self._mailbox.ring()
        return sequence

    def abort(self, request_id: str, now: int) -> None:
        self.scheduler.abort(request_id, now)
        self._mailbox.ring()

    def close(self) -> None:
        """Stops after the step in flight. Requests that are left fail."""
        self._closing = True
        self._mailbox.ring()

    def report(self) -> None:
        while ended := self.scheduler.take_ended():
            for sequence in ended:
                del self._known[sequence]
                self.tell_ended(sequence, self._outputs.pop(sequence))

    async def run(self) -> None:
        try:
            while not self._closing:
                await self._step()
            self.scheduler.intake.settle(self.now(), -1)
        except Exception as error:  # from the model or the policy: nobody may be left waiting
            self.failure = error
        self._closing = True
        self.scheduler.fail_all(
            f"the engine failed: {self.failure}" if self.failure else "the engine was closed", self.now()
        )
        self.report()

    async def _step(self) -> None:
        scheduler, now = self.scheduler, self.now()
        if (step := scheduler.schedule(now)) is None:
            wake_ns = scheduler.wake_ns(now)
            if not scheduler.roster.ended:
                await self._mailbox.wait(wake_ns, self.now())
        else:
            self.report()
            new = await asyncio.get_running_loop().run_in_executor(self._thread, self._runner.run, step, self._known)
            results = {sequence: self._outputs[sequence].extend(tokens) for sequence, tokens in new.items()}
            scheduler.commit(step, self.now(), results)
        self.report()
