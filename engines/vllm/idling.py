"""When to plan while nothing runs. vLLM asks about once a millisecond while anyone waits."""

from research.clock import NEVER
from research.errors import Stranded

MAX_IDLE_PLANS = 50_000  # about a minute


class Idling:
    """Leaves a policy alone until its `wake_at`, and gives up on one that idles with none.

    The core's own count starts again with each arrival, so it would not end on a server in use.
    """

    def __init__(self) -> None:
        self.wake_ns = 0
        self._plans = 0

    def wake(self) -> None:
        """Something has happened to a request, so the policy may now answer otherwise."""
        self.wake_ns = 0

    def reset(self) -> None:
        """A step is in flight, or nobody waits."""
        self._plans = 0

    def count(self, wake_ns: int, now: int) -> None:
        """Notes a plan that ran nothing. Raises `Stranded` after too many with no time to wake."""
        if now < wake_ns < NEVER:
            self.wake_ns = wake_ns
            return
        self._plans += 1
        if self._plans > MAX_IDLE_PLANS:
            raise Stranded(
                f"requests are stranded: nothing has run in {MAX_IDLE_PLANS:,} plans, "
                "and the policy's wake_at() gives no time to wait for"
            )
