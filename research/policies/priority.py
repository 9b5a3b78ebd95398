from research import Policy, Request
from research.settings import NonNegative


class Priority(Policy):
    """FCFS within each priority, the lowest number first. An arrival may displace a strictly less urgent request.

    Priority scheduling with ageing (Kleinrock, "A delay dependent queue discipline", 1964, in its additive form).
    """

    displacement: bool = True
    ageing_per_s: NonNegative = 0.0  # priority levels gained for each second since arrival

    def rank(self, request: Request, now: float) -> float:
        # Everyone ages at one rate, so charging for lateness gives the same order and never needs re-ranking.
        return request.priority + self.ageing_per_s * request.arrival_s

    def displace(self, request: Request, now: float) -> list[Request]:
        if not self.displacement:
            return []
        priority, rank = request.priority, request.rank
        lesser = [
            other
            for other in self.replica.running
            if other.priority > priority and other.rank > rank
        ]
        return sorted(lesser, key=lambda other: (other.rank, other.arrival_s))[::-1]
