import math
from bisect import bisect_right

from research import Policy, Request, Shape
from research.settings import Count


def deadline_s(request: Request) -> float:
    """When its next token is due: the first after `ttft_s`, and each later one `tpot_s` on."""
    tier, tokens = request.tier, request.generated_tokens
    if (tier.tpot_s if tokens else tier.ttft_s) is None:
        return math.inf
    return request.arrival_s + (tier.ttft_s or 0) + tokens * (tier.tpot_s or 0)


class EDF(Policy):
    """Earliest deadline first, with the largest chunk that still lets every decoding request meet its deadline.

    Niyama's deadlines and dynamic chunking (Goel et al., 2025), without its hybrid priority and relegation.
    A prompt that has started is finished before the next one starts.
    """

    token_budget = 2048
    chunk_prefill = True
    min_chunk_tokens: Count = 128  # prompts move on even when a deadline is already lost

    def rank(self, request: Request, now: float) -> float:
        return deadline_s(request)

    def victim(self, candidates: list[Request], now: float) -> Request:
        return max(reversed(candidates), key=deadline_s)

    def budget(self, now: float) -> int:
        running = self.replica.running
        decodes = [request for request in running if request.decoding]
        if not decodes or (len(decodes) == len(running) and not self.replica.waiting):
            return self.token_budget
        slack_s = min(map(deadline_s, decodes)) - now
        contexts = [request.known_tokens - 1 for request in decodes]
        rest = len(decodes), sum(contexts), max(contexts), len(decodes) + 1
        done = max(
            (other.known_tokens - other.owed_tokens for other in running if not other.decoding),
            default=0,
        )

        def step_s(chunk: int) -> float:
            return self.replica.costs.step_s(Shape([(chunk, done)], *rest))

        chunk = bisect_right(range(1, self.token_budget + 1), slack_s, key=step_s)
        return min(len(decodes) + max(chunk, self.min_chunk_tokens), self.token_budget)
