from research import Request
from research.policies.sjf import SJF


class SRPT(SJF):
    """Shortest predicted remaining work first: an arrival displaces a request with more left.

    Schrage and Miller (1966), applied to LLM serving as in TRAIL (Shahout et al., ICLR 2025) but
    with no limit on late preemptions. A displaced request keeps its KV until the blocks are needed.
    """

    predictor = "learned"
    pause_displaced = True

    def rank(self, request: Request, now: float) -> float:
        output_left = max(self._predicted[request] - request.generated_tokens, 1)
        return self.size(request, request.owed_tokens, output_left)

    def displace(self, request: Request, now: float) -> list[Request]:
        remaining = {other: self.rank(other, now) for other in self.replica.running}
        longer = [other for other, work in remaining.items() if work > request.rank]
        longer.sort(key=lambda other: remaining[other])
        return longer[::-1]

    def victim(self, candidates: list[Request], now: float) -> Request:
        return max(reversed(candidates), key=lambda request: self.rank(request, now))
