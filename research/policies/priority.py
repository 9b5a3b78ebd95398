from research import Policy, Request
from research.settings import NonNegative


class Priority(Policy):
    """FCFS within each priority, lowest first. An arrival may displace a less urgent request.

    Priority scheduling with ageing (Kleinrock, "A delay dependent queue discipline", 1964, in its
    additive form).
    """

    displacement: bool = True
    ageing_per_s: NonNegative = 0.0  # priority levels gained for each second since arrival

    def rank(self, request: Request, now: float) -> float:
        # Everyone ages at one rate, so a charge for lateness gives that order with no re-ranking.
        return request.priority + self.ageing_per_s * request.arrival_s

    def displace(self, request: Request, now: float) -> list[Request]:
        if not self.displacement:
            return []
        less_urgent = [other for other in self.replica.running if other.priority > request.priority]
        outranked = [other for other in less_urgent if other.rank > request.rank]
        outranked.sort(key=lambda other: (other.rank, other.arrival_s))
        return outranked[::-1]
