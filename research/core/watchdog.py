"""Stops a policy that would wait, or go round in circles, for ever."""

from research.clock import NEVER
from research.core.intake import Intake
from research.core.lifecycle import Lifecycle
from research.errors import Stranded

MAX_FRUITLESS_PLANS = 100_000


class Watchdog:
    def __init__(self, lifecycle: Lifecycle, intake: Intake) -> None:
        self.fruitless_plans = 0  # that have idled or preempted since the last token or arrival
        self._lifecycle = lifecycle
        self._intake = intake
        self._hooks = lifecycle.hooks
        self._batch = lifecycle.batch

    def idle_until_ns(self, now: int) -> int:
        """When to plan again after an empty plan. Raises `Stranded` if no plan will ever run."""
        lifecycle = self._lifecycle
        wake_ns = self._intake.next_due_ns()
        stalled = len(lifecycle.queue.waiting) + len(self._batch.running)
        if not stalled:
            return wake_ns
        self.fruitless_plans += 1
        wake_ns = min(wake_ns, self._hooks.wake_ns(now))
        expects_message = self._intake.expects_arrivals or lifecycle.lent or self._batch.receiving
        if wake_ns == NEVER and not expects_message:
            why = "With no more arrivals, a step must run something or wake_at() must give a time"
        elif self.fruitless_plans > MAX_FRUITLESS_PLANS:
            why = f"It planned {MAX_FRUITLESS_PLANS:,} times in a row without yielding a token"
        else:
            return wake_ns
        first = next(iter(lifecycle.present))
        raise Stranded(
            f"policy {type(self._hooks.policy).__name__}: it left {stalled} requests stranded, "
            f"such as {first.job.id!r}, which is {first.status} with "
            f"{first.known - first.computed} tokens to compute. {why}"
        )

    def count_preempting_plan(self) -> None:
        self.fruitless_plans += 1
        if self.fruitless_plans > MAX_FRUITLESS_PLANS:
            self._hooks.fail(
                f"it idled or preempted {MAX_FRUITLESS_PLANS:,} times in a row "
                "without yielding a token"
            )
