from typing import Literal

from research import Policy, Request
from research.settings import Natural


class VLLM(Policy):
    """The V1 scheduler of vLLM 0.35 (Kwon et al., SOSP 2023), with its defaults for an H100.

    Running requests are served in order of admission, then waiting ones, under one budget. A prompt
    must fit the pool to be admitted, but takes its blocks chunk by chunk. Each step is planned
    while the one before runs.

    vLLM keeps one block back, so set `kv.blocks` to one less than it reports.
    """

    max_batch_size = 1024
    token_budget = 8192
    chunk_prefill = True
    reserve_prompt = False
    plan_ahead = True

    order: Literal["fcfs", "priority"] = "fcfs"  # vLLM's --scheduling-policy
    long_prefill_token_threshold: Natural = 0  # the most of one prompt in a step; 0 is no limit

    _admissions = 0

    @property
    def ignores(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if self.chunk_prefill else ("long_prefill_token_threshold",)

    def rank(self, request: Request, now: float) -> float:
        if self.order != "priority":
            return 0  # requests are then admitted in their order of arrival
        if request in self.replica.running:
            self._admissions += 1
            return self._admissions
        return request.priority

    def on_admit(self, request: Request, now: float) -> None:
        # Priority gets a request its seat, but no more of the budget once it has one.
        if self.order == "priority":
            self.replica.rerank(request)

    def victim(self, candidates: list[Request], now: float) -> Request:
        if self.order != "priority":
            return candidates[-1]
        return max(reversed(candidates), key=lambda request: (request.priority, request.arrival_s))

    def chunk(self, request: Request, left: int, now: float) -> int:
        # The threshold keeps a long prompt from starving others, so it spares one that is alone.
        if self.long_prefill_token_threshold and self.chunk_prefill and not self._has_one_request():
            return self.long_prefill_token_threshold
        return request.owed_tokens

    def _has_one_request(self) -> bool:
        return len(self.replica.running) + self.replica.waiting == 1
