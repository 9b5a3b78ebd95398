from research import Policy, Request
from research.policies.predictors import Noise, PredictorName, make_predictor
from research.settings import NonNegative


class SJF(Policy):
    """Shortest predicted job first, without displacement.

    As in "Efficient LLM Scheduling by Learning to Rank" (Fu et al., NeurIPS 2024), with simpler
    predictors and ageing in place of its starvation counter. Size is the number of steps for which
    a request needs its seat.
    """

    predictor: PredictorName = "prompt"
    predictor_noise: Noise = 0.5  # of `noisy_oracle`
    ageing_per_s: NonNegative = 0.0  # steps taken off its size for each second since arrival

    @property
    def ignores(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if self.predictor == "noisy_oracle" else ("predictor_noise",)

    def start(self) -> None:
        self._predictor = make_predictor(self.predictor, self.replica, self.predictor_noise)
        self._predicted: dict[Request, float] = {}

    def on_arrival(self, request: Request, now: float) -> None:
        self._predicted[request] = self._predictor.predict(request)

    def on_end(self, request: Request, now: float) -> None:
        del self._predicted[request]
        if request.finished:
            self._predictor.learn(request)

    def rank(self, request: Request, now: float) -> float:
        return self.size(request, request.prompt_tokens, self._predicted[request])

    def size(self, request: Request, prefill_tokens: float, output_tokens: float) -> float:
        # Everyone ages at one rate, so a charge for lateness gives that order with no re-ranking.
        lateness = self.ageing_per_s * request.arrival_s
        return prefill_tokens / self.token_budget + output_tokens + lateness
