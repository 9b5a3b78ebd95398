"""What every real-time actor needs: a clock, a way to be woken, and room for its connections."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from engines.signals import on_first_stop_signal
from research.clock import NEVER, NS_PER_S

INTERRUPTED = "the run was interrupted"  # why the requests in flight then fail


class Clock:
    """Nanoseconds since it was made or restarted."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._origin_ns = time.perf_counter_ns()
        self._last_ns = -1

    def now(self) -> int:
        """It is never the same twice, so that recorded times alone say what came first."""
        self._last_ns = max(time.perf_counter_ns() - self._origin_ns, self._last_ns + 1)
        return self._last_ns


class Mailbox:
    """Lets an actor sleep until a message comes or a time is reached."""

    def __init__(self) -> None:
        self._rung = asyncio.Event()

    def ring(self) -> None:
        """Ends the current `wait`, or else the next."""
        self._rung.set()

    async def wait(self, until_ns: int, now: int) -> None:
        timeout_s = None if until_ns == NEVER else (until_ns - now) / NS_PER_S
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._rung.wait()
        self._rung.clear()


class Interruption:
    """Lets a signal end a run early but in good order. Whoever makes one must check `came`."""

    def __init__(self) -> None:
        self.came = False

    @contextlib.contextmanager
    def ringing(self, mailbox: Mailbox) -> Iterator[None]:
        """During the block, a signal to stop only sets `came` and rings the mailbox."""
        loop = asyncio.get_running_loop()

        def take_note() -> None:
            self.came = True
            loop.call_soon_threadsafe(mailbox.ring)

        with on_first_stop_signal(take_note):
            yield


def allow_many_sockets() -> None:
    """Each request in flight takes a file descriptor, and the usual limit of 1,024 caps them."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
