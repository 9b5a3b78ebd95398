import math
from dataclasses import dataclass
from functools import reduce
from operator import add

from research import Policy, Progress, Request, Shape
from research.settings import Count, Duration

CLOCK_TICK_S = 1e-9


@dataclass
class Standing:
    """Where one request is in the levels."""

    level: int
    since_s: float  # when it joined this level
    last_run_s: float
    used_s: float = 0.0  # of this level's quantum


class MLFQ(Policy):
    """Skip-join multi-level feedback queue: a request sinks through the levels as it runs.

    It joins at the first level whose quantum covers its prompt. One that gives way is swapped out,
    and one that has starved is promoted to the top.

    FastServe (Wu et al., 2023). Deviations: KV is moved when blocks are needed, not ahead of time.
    Only a request of a strictly higher level displaces, so those of one level do not trade seats.
    """

    preemption = "swap"
    pause_displaced = True

    levels: Count = 12  # the first level's quantum is one decode step, and each next one doubles
    starvation_s: Duration | None = 3.0  # promote a request that has not run for this long

    __batch: list[Progress]  # what each of the uncounted steps did

    def start(self) -> None:
        self._quantum_s = self.replica.costs.step_s(Shape(decodes=1, logits=1))  # the first level's
        self._standing = {}
        if self.starvation_s and not self.rerank_every_s:
            self.rerank_every_s = max(self.starvation_s / 2, CLOCK_TICK_S)

    def on_arrival(self, request: Request, now: float) -> None:
        prefill_s = self.replica.costs.step_s(Shape([(request.prompt_tokens, 0)], logits=1))
        level = 0
        while self.__turn_s(level) < prefill_s:
            level += 1
        self.__standing[request] = Standing(level, since_s=now, last_run_s=now)

    def on_step(self, batch: list[Progress], duration_s: float, now: float) -> None:
        # Most steps do the same as the one before, so they are counted together.
        if batch != self.__batch:
            self.__count_steps()
            self.__batch = batch.copy()
        self.__durations_s.append(duration_s)
        self.__ends_s.append(now)

    def on_end(self, request: Request, now: float) -> None:
        del self._standing[request]

    def rank(self, request: Request, now: float) -> tuple[int, float]:
        standing = self._standing[request]
        idle_s = now - standing.last_run_s
        if self.starvation_s and standing.level > 0 and idle_s >= self.starvation_s:
            standing = Standing(level=0, since_s=standing.last_run_s, last_run_s=now)
            self._standing[request] = standing
        return standing.level, standing.since_s

    def displace(self, request: Request, now: float) -> list[Request]:
        standing = self._standing
        level = standing[request].level
        lower = [other for other in self.replica.running if standing[other].level > level]
        lower.sort(key=lambda other: self.rank(other, now))
        return lower[::-1]

    def victim(self, candidates: list[Request], now: float) -> Request:
        return max(reversed(candidates), key=lambda request: self.rank(request, now))

    @property
    def _standing(self) -> dict[Request, Standing]:
        """Everyone's, as of now. To a subclass it is a plain attribute."""
        self.__count_steps()
        return self.__standing

    @_standing.setter
    def _standing(self, standing: dict[Request, Standing]) -> None:
        self.__standing = standing
        self.__batch = []
        self.__durations_s: list[float] = []  # of the uncounted steps
        self.__ends_s: list[float] = []

    def __count_steps(self) -> None:
        if not self.__ends_s:
            return
        for request, _, emitted_tokens in self.__batch:
            standing = self.__standing[request]
            standing.last_run_s = self.__ends_s[-1]
            # From Python 3.12 on, `sum` rounds otherwise than adding step by step does.
            used_s = reduce(add, self.__durations_s, standing.used_s)
            # Only a token ends a turn: else promoted requests could undo each other's prompts.
            if emitted_tokens and used_s >= self.__turn_s(standing.level):
                self.__sink(standing)
            else:
                standing.used_s = used_s
        self.__durations_s.clear()
        self.__ends_s.clear()

    def __sink(self, standing: Standing) -> None:
        """Counts the steps one by one, since it goes down a level with some of them."""
        turn_s = self.__turn_s(standing.level)
        for duration_s, end_s in zip(self.__durations_s, self.__ends_s, strict=True):
            standing.used_s += duration_s
            if standing.used_s >= turn_s:
                standing.level += 1
                standing.since_s = end_s
                standing.used_s = 0.0
                turn_s = self.__turn_s(standing.level)

    def __turn_s(self, level: int) -> float:
        """A level's quantum. Nobody leaves the last."""
        return self._quantum_s * (1 << level) if level < self.levels - 1 else math.inf
