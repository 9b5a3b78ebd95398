"""Virtual time on SimPy: integer nanoseconds, and a fixed order of turns within each instant."""

import simpy

from research.clock import NEVER, NS_PER_S
from research.errors import InputError

MAX_TIME_S = 4 * 10**9  # 127 years. The record holds 64-bit nanoseconds, and adds them in pairs


class VirtualClock:
    """SimPy's own time counts ticks, of which each nanosecond has one for each turn.

    So events at one instant happen in the order of their turns. A turn that has already gone by
    comes at once.
    """

    def __init__(self, turns: int) -> None:
        self.env = simpy.Environment()
        self.now = 0  # in nanoseconds
        self._turns = turns
        self._last_tick = MAX_TIME_S * NS_PER_S * turns
        self._event_tick = 0  # SimPy's `now`
        self._tick = 0  # ahead of that after a `skip_to`
        self._next_event_tick: float = 0

    def has_passed(self, time_ns: int, turn: int) -> bool:
        return time_ns * self._turns + turn < self._tick

    def quiet_until_ns(self, turn: int) -> int:
        """Before this time, such a turn comes ahead of every event that is due."""
        return -((turn - int(self._next_event_tick)) // self._turns)

    def alarm(self, time_ns: int, turn: int) -> simpy.Event:
        """An event that sets the clock to that time before anyone else hears of it."""
        if time_ns == NEVER:
            event = self.env.event()
        else:
            tick = time_ns * self._turns + turn
            if tick < self._tick:
                tick = self._tick
            if tick < self._next_event_tick:
                self._next_event_tick = tick
            event = self.env.timeout(tick - self._event_tick)
        event.callbacks.append(self._ring)
        return event

    def skip_to(self, time_ns: int, turn: int) -> bool:
        """Moves straight on to that time and returns True, unless an event comes first.

        It spares the running process an alarm, which costs about as much as a simple step.
        """
        tick = time_ns * self._turns + turn
        if not self._tick <= tick < self._next_event_tick:
            return False
        self._tick = tick
        self.now = time_ns
        return True

    def _ring(self, event: simpy.Event) -> None:
        self._event_tick = int(self.env.now)
        self._tick = self._event_tick
        if self._tick > self._last_tick:
            raise InputError(
                f"the run would last more than {MAX_TIME_S:,} simulated seconds; "
                "check the times and speeds in its settings, and their units"
            )
        self.now = self._tick // self._turns
        self._next_event_tick = min(self.env.peek(), self._last_tick)


class Actor:
    """A process that sleeps until an alarm, which a message can bring forward."""

    def __init__(self, clock: VirtualClock) -> None:
        self.clock = clock
        self._alarm = clock.env.event()
        self._alarm_ns = NEVER
        self._turn = 0

    def sleep_until(self, time_ns: int, turn: int) -> simpy.Event:
        """The event for the process to yield."""
        self._alarm = self.clock.alarm(time_ns, turn)
        self._alarm_ns = time_ns
        self._turn = turn
        return self._alarm

    def wake_by(self, time_ns: int) -> None:
        """Does nothing unless the process is asleep until later than that."""
        sleepers = self._alarm.callbacks
        if sleepers and time_ns < self._alarm_ns:
            self._alarm.callbacks = []
            self.sleep_until(time_ns, self._turn).callbacks = sleepers
