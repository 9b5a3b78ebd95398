"""The core's only way to a policy. It checks every answer, so a policy cannot corrupt the books."""

import math
from collections.abc import Collection, Hashable, Iterable
from numbers import Integral, Real
from typing import Any, NoReturn

from research.clock import NEVER, NS_PER_S, to_ns
from research.core.queue import by_place
from research.core.sequence import Sequence
from research.errors import InputError, PolicyError
from research.policy import Policy
from research.views import Progress, Request

_HOOKS = [
    name for name, value in vars(Policy).items() if callable(value) and not name.startswith("_")
]


class Hooks:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        # Hooks left at their defaults are never called, so a policy pays only for what it uses.
        self.own = {
            name
            for name in _HOOKS
            if getattr(getattr(policy, name), "__func__", 0) is not vars(Policy)[name]
        }
        self._every_step = bool(self.own & {"budget", "sit_out"})
        self._on_queue = bool(self.own & {"admit", "displace", "reserve"})
        self._some_rank: Any = None

    def has_a_say(self, waiting: int) -> bool:
        """Whether the policy must be asked in the next step too, even if nothing has arrived or ended."""
        return self._every_step or (self._on_queue and waiting > 0)

    def fail(self, rule: str) -> NoReturn:
        raise PolicyError(f"policy {type(self.policy).__name__}: {rule}")

    def call(self, hook: str, *args: Any) -> Any:
        try:
            answer = getattr(self.policy, hook)(*args)
            return (
                list(answer)
                if hook in ("sit_out", "displace") and isinstance(answer, Iterable)
                else answer
            )
        except InputError:
            raise
        except Exception as error:
            raise PolicyError.raised(f"policy {type(self.policy).__name__}", hook, error) from error

    def notify(self, hook: str, sequence: Sequence, now: int) -> None:
        if hook in self.own:
            self.call(hook, sequence.view, now / NS_PER_S)

    def on_step(self, batch: list[Progress], start: int, now: int) -> None:
        self.call("on_step", batch, (now - start) / NS_PER_S, now / NS_PER_S)

    def rank(self, sequence: Sequence, now: int) -> None:
        rank = 0
        if "rank" in self.own:
            rank = self.call("rank", sequence.view, now / NS_PER_S)
            if not _is_orderable(rank, rank if self._some_rank is None else self._some_rank):
                self.fail(
                    f"rank() must return numbers or tuples that compare with each other, not {rank!r}"
                )
            self._some_rank = rank
        sequence.place = rank, sequence.order

    def lane(self, sequence: Sequence) -> Hashable:
        if "lane" not in self.own:
            return None
        lane: Hashable = self.call("lane", sequence.view)
        try:
            hash(lane)
        except TypeError:
            self.fail(f"lane() must return something hashable, not {lane!r}")
        return lane

    def admit(self, heads: list[Sequence], now: int) -> Sequence | None:
        if "admit" not in self.own:
            return heads[0]
        answer = self.call("admit", [head.view for head in heads], now / NS_PER_S)
        return (
            None
            if answer is None
            else self._one_of(heads, answer, "admit() must return one of the heads or None")
        )

    def wake_ns(self, now: int) -> int:
        answer = self.call("wake_at", now / NS_PER_S) if "wake_at" in self.own else None
        if answer is None or answer == math.inf:
            return NEVER
        if not isinstance(answer, Real) or not now / NS_PER_S < float(answer) < NEVER / NS_PER_S:
            self.fail(
                f"wake_at() must return None or a time after now ({now / NS_PER_S}), not {answer!r}"
            )
        wake = to_ns(float(answer))
        return (
            wake if wake / NS_PER_S >= float(answer) else wake + 1
        )  # never early, whatever the rounding

    def budget(self, now: int) -> int:
        most, answer = self.policy.token_budget, self.call("budget", now / NS_PER_S)
        if not isinstance(answer, Integral) or not 1 <= int(answer) <= most:
            self.fail(
                f"budget() must return a whole number from 1 to token_budget ({most}), not {answer!r}"
            )
        return int(answer)

    def sit_out(self, running: Collection[Sequence], now: int) -> Collection[Sequence]:
        return self._some_of(running, self.call("sit_out", now / NS_PER_S), "sit_out")

    def reserve(self, sequence: Sequence) -> int:
        if "reserve" not in self.own:
            return 0
        answer = self.call("reserve", sequence.view)
        if not isinstance(answer, Integral) or int(answer) < 0:
            self.fail(f"reserve() must return a whole number of tokens, not {answer!r}")
        return int(answer)

    def displace(
        self, sequence: Sequence, running: Collection[Sequence], now: int
    ) -> Collection[Sequence]:
        if "displace" not in self.own:
            return ()
        return self._some_of(
            running, self.call("displace", sequence.view, now / NS_PER_S), "displace"
        )

    def victim(self, candidates: Collection[Sequence], now: int) -> Sequence:
        if "victim" not in self.own:
            return max(candidates, key=by_place)
        views = [sequence.view for sequence in sorted(candidates, key=by_place)]
        answer = self.call("victim", views, now / NS_PER_S)
        return self._one_of(candidates, answer, "victim() must return one of the candidates")

    def _one_of(self, allowed: Collection[Sequence], answer: Any, rule: str) -> Sequence:
        if not isinstance(answer, Request) or answer._sequence not in allowed:
            self.fail(f"{rule}, not {answer!r}")
        return answer._sequence

    def _some_of(
        self, running: Collection[Sequence], answer: Any, hook: str
    ) -> dict[Sequence, None]:
        rule = f"{hook}() must return a list of running requests"
        if not isinstance(answer, list):
            self.fail(f"{rule}, not {answer!r}")
        return dict.fromkeys(self._one_of(running, request, rule) for request in answer)


def _is_orderable(rank: Any, other: Any) -> bool:
    try:
        # NaN is the one value that differs from itself, and it would silently scramble the heap.
        parts = rank if isinstance(rank, tuple) else (rank,)
        return all(part <= part for part in parts) and bool(rank <= other or rank > other)
    except (TypeError, ValueError):
        return False
