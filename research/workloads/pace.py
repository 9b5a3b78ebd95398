"""How a benchmark sent its requests, so that a replay can send them in the same way."""

from dataclasses import dataclass, replace

from research.workloads.settings import Traffic


@dataclass(frozen=True, kw_only=True)
class Pace:
    cap: int | None = None  # on the requests, or the sessions, in flight
    scheduled: bool = True  # each had a time to be sent at. If not, it went when the cap allowed
    # For a file without times:
    rate: float | None = None
    burstiness: float = 1.0  # the gaps' standard deviation over their mean

    def __str__(self) -> str:
        if not self.scheduled:
            return f"{self.cap:,} at a time" if self.cap else "all at once"
        text = f"{self.rate:.3g}/s" if self.rate else "at set times"
        return f"{text}, at most {self.cap:,} at a time" if self.cap else text

    def applied_to(self, traffic: Traffic, *, timed: bool) -> Traffic:
        """The settings that repeat it, but for a cap on requests that also have times."""
        if not self.scheduled:
            return replace(traffic, concurrency=self.cap)
        if timed:
            return traffic
        if not self.burstiness:
            return replace(traffic, rate=self.rate, arrivals="uniform")
        return replace(traffic, rate=self.rate, arrivals="gamma", burstiness=self.burstiness)
