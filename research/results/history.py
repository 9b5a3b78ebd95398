"""What a run did, in the form that metrics need for any window of its time."""

from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from research.clock import NS_PER_S
from research.results.distributions import Weighted
from research.results.window import WHOLE_RUN, Window

Table = dict[str, NDArray[Any]]
STEPS_PER_PIECE = 1 << 16  # few enough to stay in the processor's cache


class History(ABC):
    """What metrics are computed from, whether a run is in memory or in its folder.

    Attributes:
        sees_steps: False for the client of someone else's server.
        end_ns: When each step ended. Steps are numbered replica by replica.
        origin_ns: The time of the first arrival, on that clock.
        replica_ends: For each replica, the number after that of its last step.
    """

    sees_steps = True
    end_ns: NDArray[np.int64]
    origin_ns: int
    replica_ends: NDArray[np.int64]

    @property
    @abstractmethod
    def requests(self) -> Table:
        """One row per request, in input order. A time that does not apply is NaN."""

    @property
    @abstractmethod
    def custom(self) -> Table:
        """One row per value that a policy logged, as `custom.py` describes."""

    @abstractmethod
    def plan_pieces(self) -> Iterator[Table]:
        """Runs of steps with the same batch, in pieces.

        Each has the work of its first step, and `first_step`, `steps`, `replica` and `start_s`.
        """

    @abstractmethod
    def emissions(self) -> Table:
        """Runs of `steps` from `first_step`, in each of which a `request` `emitted` some tokens.

        They are sorted by request, which is a row of `requests`, and then by time.
        """

    @abstractmethod
    def absences(self) -> Table:
        """Each time that a `request` was preempted or in transfer, named by its `activity`."""

    @property
    def replicas(self) -> int:
        return len(self.replica_ends)

    def replica_of(self, steps: NDArray[Any]) -> NDArray[Any]:
        return np.searchsorted(self.replica_ends, steps, "right")

    def token_gaps(self, chosen: NDArray[np.bool_]) -> Callable[[], Iterable[Weighted]]:
        """Every gap between two tokens of the chosen requests, as pieces that can be read again."""
        end_ns = self.end_ns
        emissions = self.emissions()
        is_chosen = chosen[emissions["request"]]
        request, first, steps, emitted = (
            emissions.pop(name)[is_chosen] for name in ("request", "first_step", "steps", "emitted")
        )
        last = first + steps - 1

        # There is one gap from each run of steps to the same request's next.
        same_request = request[1:] == request[:-1]
        between_ns = (end_ns[first[1:]] - end_ns[last[:-1]])[same_request]
        # Accepted drafts come out at once, with gaps of 0.
        together = (steps * (emitted - 1)).sum()
        first.sort()
        last.sort()

        def pieces() -> Iterator[Weighted]:
            yield Weighted(between_ns, np.ones_like(between_ns))
            yield Weighted(np.array([0]), np.array([together]))
            # Within a run, the gaps are those between step ends: count the runs across each.
            for start in range(0, len(end_ns) - 1, STEPS_PER_PIECE):
                gaps_ns = np.diff(end_ns[start : start + STEPS_PER_PIECE + 1])
                stop = start + len(gaps_ns)
                yield Weighted(gaps_ns, _runs_across(first, last, start, stop))

        return pieces

    def tokens_made(self, window: Window) -> NDArray[np.int64]:
        """How many tokens each request got in the window."""
        requests = self.requests
        if window == WHOLE_RUN:
            return requests["output_tokens"]
        if not self.sees_steps:
            return _made_at_an_even_pace(requests, window)
        emissions = self.emissions()
        _, inside = self._cut(emissions, self._steps_in(window))
        tokens = inside * emissions["emitted"]
        return np.bincount(emissions["request"], tokens, len(requests["id"])).astype(np.int64)

    def plans_in(self, window: Window) -> Iterator[Table]:
        """The pieces of `plan_pieces`, cut to the window.

        `steps` counts those that ended in it, `skipped` those that ended before it, and `busy_s`
        is the time that the plan took of it.
        """
        bounds = self._steps_in(window)
        for plans in self.plan_pieces():
            early, inside = self._cut(plans, bounds)
            end_s = self._seconds(self.end_ns[last_step(plans)])
            yield plans | {
                "steps": inside,
                "skipped": early,
                "busy_s": window.clip(end_s) - window.clip(plans["start_s"]),
            }

    def _steps_in(self, window: Window) -> NDArray[np.int64]:
        """For each replica, the first step that ended in the window, and the first after it."""
        bounds = []
        for first, end in pairwise([0, *self.replica_ends]):
            start = bisect_left(self.end_ns, window.start_s, first, end, key=self._seconds)
            stop = bisect_right(self.end_ns, window.end_s, start, end, key=self._seconds)
            bounds.append((start, stop))
        return np.array(bounds, np.int64)

    def _cut(self, runs: Table, bounds: NDArray[np.int64]) -> tuple[NDArray[Any], NDArray[Any]]:
        """How many of each run's steps come before its replica's bounds, and how many within."""
        first = runs["first_step"]
        start, stop = bounds[self.replica_of(first)].T
        early = np.clip(start - first, 0, runs["steps"])
        return early, np.clip(stop - first, 0, runs["steps"]) - early

    def _seconds(self, time_ns: Any) -> Any:
        return (time_ns - self.origin_ns) / NS_PER_S


def _runs_across(
    first: NDArray[np.int64], last: NDArray[np.int64], start: int, stop: int
) -> NDArray[np.int64]:
    """For each step from `start` to `stop`, how many runs have both it and the next.

    The runs' `first` and `last` steps are each sorted by themselves.
    """
    begun_before, begun = np.searchsorted(first, [start, stop])
    ended_before, ended = np.searchsorted(last, [start, stop])
    changes = np.bincount(first[begun_before:begun] - start, minlength=stop - start)
    np.subtract.at(changes, last[ended_before:ended] - start, 1)
    changes[0] += begun_before - ended_before
    return changes.cumsum(out=changes)


def last_step(runs: Table) -> NDArray[Any]:
    """The last of each run of `steps` from `first_step`."""
    return np.asarray(runs["first_step"] + runs["steps"] - 1)


def _made_at_an_even_pace(requests: Table, window: Window) -> NDArray[np.int64]:
    """A client's record has only the times of each request's first token and of its end."""
    first_s = requests["first_token_s"]
    later_tokens = requests["output_tokens"] - 1
    inside_s = window.clip(requests["ended_s"]) - window.clip(first_s)
    whole_s = requests["ended_s"] - first_s
    share = np.divide(inside_s, whole_s, out=window.holds(first_s).astype(float), where=whole_s > 0)
    return np.asarray(np.rint(window.holds(first_s) + share * later_tokens), np.int64)
