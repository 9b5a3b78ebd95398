from research import Request
from research.policies.static import Static
from research.settings import NonNegative


class Dynamic(Static):
    """A padded batch that leaves when it is full, or its oldest request has waited `window_s`.

    Delayed batching as in Clipper (Crankshaw et al., NSDI 2017) and Triton Inference Server.
    """

    window_s: NonNegative = 0.05

    def ready_to_leave(self, oldest: Request, now: float) -> bool:
        is_full = self.replica.waiting >= self.max_batch_size
        return is_full or now >= oldest.arrival_s + self.window_s

    def wake_at(self, now: float) -> float:
        return self.replica.heads[0].arrival_s + self.window_s
