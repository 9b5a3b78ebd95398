"""The core's only way to a policy. It checks every answer, so a policy cannot corrupt the books."""

import math
from collections.abc import Collection, Hashable, Iterable
from numbers import Integral, Real
from typing import Any, NoReturn

from research.clock import NEVER, NS_PER_S, Stopwatch, to_ns
from research.core.overrides import own_hooks
from research.core.queue import Queue, by_place
from research.core.record import Record
from research.core.sequence import RequestView, Sequence, sequence_of
from research.errors import InputError, PolicyError
from research.policy import Policy
from research.views import Progress

# These may be generators, which run as they are read.
RETURN_REQUESTS = frozenset(["sit_out", "displace", "shed"])
EVERY_STEP = frozenset(["on_step", "shed", "sit_out", "budget"])
ASKED_AHEAD = frozenset(["shed", "sit_out", "budget", "chunk"])  # by the shortcut
WHOLE = (int, Integral)  # the first is much quicker to test for


class Hooks:
    """Each method gives the policy's answer, or the default. Times are nanoseconds on this side.

    Any of them raises `PolicyError` if the hook raises, or if its answer breaks a rule.
    """

    def __init__(self, policy: Policy, record: Record, stopwatch: Stopwatch) -> None:
        self.policy = policy
        # Hooks left at their defaults are never called, so a policy pays only for what it uses.
        self.own = own_hooks(policy)
        self.watch_every_step = bool(self.own & EVERY_STEP)
        self.answers: dict[str, Any] = {}  # the latest of each hook, since this was cleared
        self.spent_ns = 0  # of real time, in all of them but `start`
        self._hook_ns = record.hook_ns
        self._stopwatch = stopwatch
        self._kept: dict[str, Any] = {}
        self._last_ranks: dict[str, Any] = {}  # by hook

    def fail(self, rule: str) -> NoReturn:
        """Blames the policy for breaking a rule."""
        raise PolicyError(f"policy {type(self.policy).__name__}: {rule}")

    def start(self) -> None:
        self._call("start")
        self.spent_ns = 0
        self._hook_ns.clear()

    def notify(self, hook: str, sequence: Sequence, now: int) -> None:
        """Calls `on_arrival`, `on_admit` or `on_end`."""
        if hook in self.own:
            self._call(hook, sequence.view, now / NS_PER_S)

    def on_step(self, batch: list[Progress], start_ns: int, now: int) -> None:
        """This is `_call` cut to the least, since a run has millions of steps."""
        spent_before_ns = self.spent_ns
        began_ns = self._stopwatch()
        try:
            self.policy.on_step(batch, (now - start_ns) / NS_PER_S, now / NS_PER_S)
        except Exception as error:
            self._blame("on_step", error)
        spent_ns = spent_before_ns + self._stopwatch() - began_ns
        self._hook_ns["on_step"] += spent_ns - self.spent_ns
        self.spent_ns = spent_ns

    def keep_answers(self) -> None:
        """Has the next call of each hook that was asked ahead give its latest answer, unasked.

        The shortcut asks ahead of the planner, and a policy must not hear any question twice.
        """
        self._kept = {hook: self.answers[hook] for hook in ASKED_AHEAD & self.answers.keys()}

    def rank(self, sequence: Sequence, now: int) -> Any:
        if "rank" not in self.own:
            return 0
        return self._rank("rank", sequence.view, now / NS_PER_S)

    def rank_lane(self, lane: Hashable, now: int) -> Any:
        if "rank_lane" not in self.own:
            return 0
        return self._rank("rank_lane", lane, now / NS_PER_S)

    def lane(self, sequence: Sequence) -> Hashable:
        if "lane" not in self.own:
            return None
        lane: Hashable = self._call("lane", sequence.view)
        try:
            hash(lane)
        except TypeError:
            self.fail(f"lane() must return something hashable, not {lane!r}")
        return lane

    def admit(self, queue: Queue, now: int) -> Sequence | None:
        if "admit" not in self.own:
            return queue.head()
        heads = queue.heads()
        answer = self._call("admit", [head.view for head in heads], now / NS_PER_S)
        if answer is None:
            return None
        return self._one_of(heads, answer, "admit() must return one of the heads or None")

    def wake_ns(self, now: int) -> int:
        if "wake_at" not in self.own:
            return NEVER
        now_s = now / NS_PER_S
        answer = self._call("wake_at", now_s)
        if answer is None or answer == math.inf:
            return NEVER
        if not isinstance(answer, Real) or not now_s < float(answer) < NEVER / NS_PER_S:
            self.fail(f"wake_at() must return None or a time after now ({now_s}), not {answer!r}")
        wake_ns = to_ns(float(answer))
        if wake_ns / NS_PER_S < float(answer):
            return wake_ns + 1  # never early, whatever the rounding
        return wake_ns

    def budget(self, now: int) -> int:
        if "budget" in self._kept:
            return int(self._kept.pop("budget"))  # a hook may have changed `token_budget` since
        most = self.policy.token_budget
        if "budget" not in self.own:
            return most
        answer = self._call("budget", now / NS_PER_S)
        if not isinstance(answer, WHOLE) or not 1 <= int(answer) <= most:
            self.fail(
                f"budget() must return a whole number from 1 to token_budget ({most}), "
                f"not {answer!r}"
            )
        return int(answer)

    def chunk(self, sequence: Sequence, owed: int, left: int, now: int) -> int:
        """How many of the `owed` tokens the policy wants in this step."""
        if "chunk" not in self.own:
            return owed
        return min(owed, self._tokens("chunk", sequence.view, left, now / NS_PER_S))

    def reserve(self, sequence: Sequence, most: int) -> int:
        if "reserve" not in self.own:
            return 0
        return min(most, self._tokens("reserve", sequence.view))

    def sit_out(self, running: Collection[Sequence], now: int) -> Collection[Sequence]:
        return self._some_of(running, "running", "sit_out", now / NS_PER_S)

    def displace(
        self, sequence: Sequence, running: Collection[Sequence], now: int
    ) -> Collection[Sequence]:
        if "displace" not in self.own:
            return ()
        return self._some_of(running, "running", "displace", sequence.view, now / NS_PER_S)

    def victim(self, candidates: Collection[Sequence], now: int) -> Sequence:
        if "victim" not in self.own:
            return max(candidates, key=by_place)
        views = [sequence.view for sequence in sorted(candidates, key=by_place)]
        answer = self._call("victim", views, now / NS_PER_S)
        return self._one_of(candidates, answer, "victim() must return one of the candidates")

    def shed(self, waiting: Collection[Sequence], now: int) -> Collection[Sequence]:
        return self._some_of(waiting, "waiting", "shed", now / NS_PER_S)

    def retained_until_ns(self, sequence: Sequence, now: int) -> int:
        """It is 0 if the policy does not retain the sequence's blocks."""
        if "retain" not in self.own:
            return 0
        answer = self._call("retain", sequence.view, now / NS_PER_S)
        if not isinstance(answer, Real) or not float(answer) >= 0:
            self.fail(f"retain() must return seconds, 0 or more, not {answer!r}")
        if not answer:
            return 0
        return min(now + to_ns(min(float(answer), NEVER / NS_PER_S)), NEVER)

    def _call(self, hook: str, *args: Any) -> Any:
        if hook in self._kept:
            self.answers[hook] = self._kept.pop(hook)
            return self.answers[hook]
        stopwatch = self._stopwatch
        spent_before_ns = self.spent_ns
        began_ns = stopwatch()
        try:
            answer = getattr(self.policy, hook)(*args)
            if hook in RETURN_REQUESTS and isinstance(answer, Iterable):
                answer = list(answer)
        except Exception as error:
            self._blame(hook, error)
        spent_ns = spent_before_ns + stopwatch() - began_ns
        # One hook can set off another, as `rerank` does, whose time has been counted already.
        self._hook_ns[hook] += spent_ns - self.spent_ns
        self.spent_ns = spent_ns
        self.answers[hook] = answer
        return answer

    def _blame(self, hook: str, error: Exception) -> NoReturn:
        if isinstance(error, InputError | PolicyError):
            raise error
        raise PolicyError.raised(f"policy {type(self.policy).__name__}", hook, error) from error

    def _rank(self, hook: str, *args: Any) -> Any:
        rank = self._call(hook, *args)
        if not _is_orderable(rank, self._last_ranks.get(hook, rank)):
            self.fail(
                f"{hook}() must return numbers or tuples that compare with each other, not {rank!r}"
            )
        self._last_ranks[hook] = rank
        return rank

    def _tokens(self, hook: str, *args: Any) -> int:
        answer = self._call(hook, *args)
        if not isinstance(answer, WHOLE) or int(answer) < 0:
            self.fail(f"{hook}() must return a whole number of tokens, not {answer!r}")
        return int(answer)

    def _one_of(self, allowed: Collection[Sequence], answer: Any, rule: str) -> Sequence:
        if not isinstance(answer, RequestView) or sequence_of(answer) not in allowed:
            self.fail(f"{rule}, not {answer!r}")
        return sequence_of(answer)

    def _some_of(
        self, allowed: Collection[Sequence], kind: str, hook: str, *args: Any
    ) -> dict[Sequence, None]:
        answer = self._call(hook, *args)
        rule = f"{hook}() must return a list of {kind} requests"
        if not isinstance(answer, list):
            self.fail(f"{rule}, not {answer!r}")
        return dict.fromkeys(self._one_of(allowed, request, rule) for request in answer)


def _is_orderable(rank: Any, other: Any) -> bool:
    parts = rank if isinstance(rank, tuple) else (rank,)
    try:
        for part in parts:
            # NaN is the one value that fails this, and it would silently scramble the heap.
            if not part <= part:
                return False
        return bool(rank <= other or rank > other)
    except (TypeError, ValueError):
        return False
