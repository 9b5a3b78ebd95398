from dataclasses import dataclass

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

    def start(self) -> None:
        self._decode_s = self.replica.costs.step_s(Shape(decodes=1, logits=1))
        self._standing: dict[Request, Standing] = {}
        if self.starvation_s and not self.rerank_every_s:
            self.rerank_every_s = max(self.starvation_s / 2, CLOCK_TICK_S)

    def on_arrival(self, request: Request, now: float) -> None:
        prefill_s = self.replica.costs.step_s(Shape([(request.prompt_tokens, 0)], logits=1))
        level = 0
        while level < self.levels - 1 and self._quantum_s(level) < prefill_s:
            level += 1
        self._standing[request] = Standing(level, since_s=now, last_run_s=now)

    def on_step(self, batch: list[Progress], duration_s: float, now: float) -> None:
        for request, _, emitted_tokens in batch:
            standing = self._standing[request]
            standing.used_s += duration_s
            standing.last_run_s = now
            # Only a token ends a turn: else promoted requests could undo each other's prompts.
            if not emitted_tokens or standing.level == self.levels - 1:
                continue
            if standing.used_s >= self._quantum_s(standing.level):
                self._standing[request] = Standing(standing.level + 1, since_s=now, last_run_s=now)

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
        level = self._standing[request].level
        lower = [other for other in self.replica.running if self._standing[other].level > level]
        lower.sort(key=lambda other: self.rank(other, now))
        return lower[::-1]

    def victim(self, candidates: list[Request], now: float) -> Request:
        return max(reversed(candidates), key=lambda request: self.rank(request, now))

    def _quantum_s(self, level: int) -> float:
        return self._decode_s * (1 << level)
