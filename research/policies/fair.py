from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from research import Policy, Progress, Request
from research.settings import NonNegative


class Fair(Policy):
    """Virtual token counter: the tenant that has been served least goes first.

    "Fairness in Serving Large Language Models" (Sheng et al., OSDI 2024). The paper never preempts;
    here a full pool takes the KV of the tenant served most.
    """

    output_weight: NonNegative = 2.0  # what an output token counts for, in prompt tokens

    __batch: list[Progress]  # what each of the uncounted steps did
    __weight: float  # at that time

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        # `admit` looks at every tenant, where ranking the lanes makes the same choice quickly.
        # A subclass keeps `admit`, since it may have other lanes or build on that hook.
        if type(self) is Fair:
            vars(self).update(admit=super().admit, rank_lane=self._rank_tenant)

    def start(self) -> None:
        self._served = defaultdict(float)
        self._last_admitted = ""

    def lane(self, request: Request) -> str:
        return request.tenant

    def admit(self, heads: list[Request], now: float) -> Request:
        return min(heads, key=lambda request: self._served[request.tenant])

    def victim(self, candidates: list[Request], now: float) -> Request:
        return max(reversed(candidates), key=lambda request: self._served[request.tenant])

    def on_arrival(self, request: Request, now: float) -> None:
        # A tenant that was away is lifted to the active minimum: it cannot save up service.
        floor = self._served[self._least_served_waiting()]
        self._served[request.tenant] = max(self._served[request.tenant], floor)

    def on_admit(self, request: Request, now: float) -> None:
        self._last_admitted = request.tenant
        if not request.preemptions:
            self._served[request.tenant] += request.prompt_tokens

    def on_step(self, batch: list[Progress], duration_s: float, now: float) -> None:
        # Most steps do the same as the one before, so they are counted together. Only whole
        # weights add up to the same that way.
        weight = self.output_weight
        if batch != self.__batch or weight != self.__weight or weight % 1:
            self.__count_steps()
            self.__batch = batch.copy()
            self.__weight = weight
        self.__uncounted_steps += 1

    @property
    def _served(self) -> dict[Hashable, float]:
        """Each tenant's service so far. To a subclass it is a plain attribute."""
        if self.__uncounted_steps:
            self.__count_steps()
        return self.__served

    @_served.setter
    def _served(self, served: dict[Hashable, float]) -> None:
        self.__served = served
        self.__uncounted_steps = 0
        self.__batch = []
        self.__weight = self.output_weight

    def __count_steps(self) -> None:
        if not self.__uncounted_steps:
            return
        weight = self.__weight * self.__uncounted_steps
        for request, _, emitted_tokens in self.__batch:
            self.__served[request.tenant] += weight * emitted_tokens
        self.__uncounted_steps = 0

    def _rank_tenant(self, lane: Hashable, now: float) -> float:
        return self._served[lane]

    def _least_served_waiting(self) -> str:
        """With nobody waiting, it is the tenant that was admitted last."""
        head = self.replica.head
        if head is None:
            return self._last_admitted
        if type(self) is Fair:
            return head.tenant
        return min((each.tenant for each in self.replica.heads), key=self._served.__getitem__)
