"""Guesses at how long a request's output will be."""

import math
import random
from collections import defaultdict
from typing import Literal

from research import Replica, Request

PredictorName = Literal["prompt", "learned", "noisy_oracle", "oracle"]


class Predictor:
    """Takes the output to be as long as the prompt."""

    def predict(self, request: Request) -> float:
        return request.prompt_tokens

    def learn(self, request: Request) -> None:
        """The request has finished."""


class Learned(Predictor):
    """The mean output of finished requests from the same tenant with a prompt in the same power of two.

    Until there is one, it is the mean of all finished requests, and before any, the prompt's length.
    """

    def __init__(self) -> None:
        self._totals: dict[object, list[int]] = defaultdict(lambda: [0, 0])

    def predict(self, request: Request) -> float:
        for group in self._groups(request):
            tokens, count = self._totals[group]
            if count:
                return tokens / count
        return request.prompt_tokens

    def learn(self, request: Request) -> None:
        for group in self._groups(request):
            self._totals[group][0] += request.generated_tokens
            self._totals[group][1] += 1

    def _groups(self, request: Request) -> tuple[object, ...]:
        return (request.tenant, request.prompt_tokens.bit_length()), "all"


class Oracle(Predictor):
    """The true length, times a lognormal error whose log has standard deviation `noise`."""

    def __init__(self, replica: Replica, noise: float) -> None:
        self._replica, self._noise = replica, noise

    def predict(self, request: Request) -> float:
        tokens = self._replica.oracle_output_tokens(request)
        if not self._noise:
            return tokens
        # Seeded by the request, so that every policy and backend gets the same guess for it.
        return tokens * math.exp(random.Random(f"{request.id} {tokens}").gauss(0, self._noise))


def make_predictor(name: PredictorName, replica: Replica, noise: float) -> Predictor:
    if name in ("oracle", "noisy_oracle"):
        return Oracle(replica, noise if name == "noisy_oracle" else 0)
    return Learned() if name == "learned" else Predictor()
