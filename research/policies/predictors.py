"""Guesses at how long a request's output will be."""

import math
import random
from collections import Counter
from typing import Annotated, Literal

from research import Replica, Request

PredictorName = Literal["prompt", "learned", "noisy_oracle", "oracle"]
Noise = Annotated[float, "a number from 0 to 100", lambda noise: 0 <= noise <= 100]


class Predictor:
    """Takes the output to be as long as the prompt."""

    def predict(self, request: Request) -> float:
        return request.prompt_tokens

    def learn(self, request: Request) -> None:
        """Called with each request that has finished, whose output length is then known."""


class Learned(Predictor):
    """The mean output of finished requests of the same tenant and prompt size, to a power of two.

    Until there is one, it is the mean of all finished requests, and before any, the prompt length.
    """

    def __init__(self) -> None:
        self._requests: Counter[object] = Counter()
        self._output_tokens: Counter[object] = Counter()

    def predict(self, request: Request) -> float:
        for group in self._groups(request):
            if self._requests[group]:
                return self._output_tokens[group] / self._requests[group]
        return request.prompt_tokens

    def learn(self, request: Request) -> None:
        for group in self._groups(request):
            self._requests[group] += 1
            self._output_tokens[group] += request.generated_tokens

    def _groups(self, request: Request) -> tuple[object, ...]:
        return (request.tenant, request.prompt_tokens.bit_length()), "all"


class Oracle(Predictor):
    """The true length, times a lognormal error whose log has standard deviation `noise`."""

    def __init__(self, replica: Replica, noise: float) -> None:
        self._replica = replica
        self._noise = noise

    def predict(self, request: Request) -> float:
        tokens = self._replica.oracle_output_tokens(request)
        if not self._noise:
            return tokens
        # Seeded by the request, so that every policy and backend gets the same guess for it.
        return tokens * math.exp(random.Random(f"{request.id} {tokens}").gauss(0, self._noise))


def make_predictor(name: PredictorName, replica: Replica, noise: float) -> Predictor:
    if name == "oracle":
        return Oracle(replica, noise=0)
    if name == "noisy_oracle":
        return Oracle(replica, noise)
    if name == "learned":
        return Learned()
    return Predictor()
