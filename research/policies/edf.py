import math
import sys
from bisect import bisect_right

from research import Policy, Request, Shape
from research.settings import Count


def deadline_s(request: Request) -> float:
    """When its next token is due: the first after `ttft_s`, and each later one `tpot_s` on."""
    tier = request.tier
    tokens = request.generated_tokens
    if tokens == 0:
        return request.arrival_s + (tier.ttft_s or math.inf)
    return request.arrival_s + (tier.ttft_s or 0) + tokens * (tier.tpot_s or math.inf)


class EDF(Policy):
    """Earliest deadline first, with the largest chunk that lets every decode meet its deadline.

    Niyama's deadlines and dynamic chunking (Goel et al., 2025), without its hybrid priority and
    relegation. A prompt that has started is finished before the next one starts.
    """

    token_budget = 2048
    chunk_prefill = True
    min_chunk_tokens: Count = 128  # prompts move on even when a deadline is already lost

    __decodes: list[Request] | None = None  # when they were last counted

    def rank(self, request: Request, now: float) -> float:
        return deadline_s(request)

    def victim(self, candidates: list[Request], now: float) -> Request:
        return max(reversed(candidates), key=deadline_s)

    def budget(self, now: float) -> int:
        running = self.replica.running
        # Most steps have only the last one's decodes. One that has started again would come last.
        if not running or (
            running == self.__decodes and running[-1].decoding and not self.replica.waiting
        ):
            return self.token_budget
        decodes = []
        prompt_context = 0
        for request in running:
            if request.decoding:
                decodes.append(request)
            else:
                prompt_context = max(prompt_context, request.known_tokens - request.owed_tokens)
        self.__decodes = decodes
        if not decodes or (decodes == running and not self.replica.waiting):
            return self.token_budget

        contexts = [request.known_tokens - 1 for request in decodes]
        decode_context = sum(contexts)
        longest_context = max(contexts)

        def step_s(chunk: int) -> float:
            chunks = [(chunk, prompt_context)]
            logits = len(decodes) + 1
            shape = Shape(chunks, len(decodes), decode_context, longest_context, logits)
            return self.replica.costs.step_s(shape)

        slack_s = min(map(deadline_s, decodes)) - now
        sizes = range(1, min(self.token_budget + 1, sys.maxsize))
        if step_s(sizes[-1]) <= slack_s:
            return self.token_budget
        chunk = bisect_right(sizes, slack_s, key=step_s)
        return min(len(decodes) + max(chunk, self.min_chunk_tokens), self.token_budget)
