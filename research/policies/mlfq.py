from dataclasses import dataclass

from research import Policy, Progress, Request, Shape
from research.settings import Count, Duration


@dataclass
class Standing:
    level: int
    since_s: float  # when it joined this level
    last_run_s: float
    used_s: float = 0.0


class MLFQ(Policy):
    """Skip-join multi-level feedback queue: a request joins at the level its prompt's cost fits, and sinks as it runs.

    FastServe (Wu et al., 2023). Deviations: KV is moved when blocks are needed, not ahead of time, and only a
    request of a strictly higher level displaces, so those of one level do not trade seats.
    """

    levels: Count = 12  # the first level's quantum is one decode step, and each next one doubles
    starvation_s: Duration | None = (
        None  # promote a request that has not run for this long; re-ranks the queue
    )
    pause_displaced = True

    def start(self) -> None:
        self._quantum_s = self.replica.costs.step_s(Shape(decodes=1, logits=1))
        self._standing: dict[Request, Standing] = {}
        if self.starvation_s and not self.rerank_every_s:
            self.rerank_every_s = self.starvation_s / 2

    def on_arrival(self, request: Request, now: float) -> None:
        prefill_s = self.replica.costs.step_s(Shape([(request.prompt_tokens, 0)], logits=1))
        level = next(
            (n for n in range(self.levels) if self._quantum_s * 2**n >= prefill_s), self.levels - 1
        )
        self._standing[request] = Standing(level, now, now)

    def on_step(self, batch: list[Progress], duration_s: float, now: float) -> None:
        for request, _, emitted_tokens in batch:
            standing = self._standing[request]
            standing.used_s += duration_s
            standing.last_run_s = now
            # Only a token ends a turn: else promoted requests could undo each other's prompts for ever.
            spent = emitted_tokens and standing.used_s >= self._quantum_s * 2**standing.level
            if spent and standing.level < self.levels - 1:
                self._standing[request] = Standing(standing.level + 1, now, now)

    def on_end(self, request: Request, now: float) -> None:
        del self._standing[request]

    def rank(self, request: Request, now: float) -> tuple[int, float]:
        standing = self._standing[request]
        if self.starvation_s and standing.level and now - standing.last_run_s >= self.starvation_s:
            standing = self._standing[request] = Standing(0, standing.last_run_s, now)
        return standing.level, standing.since_s

    def displace(self, request: Request, now: float) -> list[Request]:
        level = self._standing[request].level
        lower = [other for other in self.replica.running if self._standing[other].level > level]
        return sorted(lower, key=lambda other: self.rank(other, now))[::-1]

    def victim(self, candidates: list[Request], now: float) -> Request:
        return max(reversed(candidates), key=lambda request: self.rank(request, now))
