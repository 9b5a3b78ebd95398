from research import Policy, Request


class Static(Policy):
    """Waits for a full batch, pads it, and runs it until its longest output ends.

    Request-level batching as in FasterTransformer, the baseline of Orca (Yu et al., OSDI 2022).
    Padding goes through the linear layers and attention, but decoding does not attend to it.
    """

    max_batch_size = 16
    padded = True
    ignores = ("token_budget", "chunk_prefill", "preemption")

    def admit(self, heads: list[Request], now: float) -> Request | None:
        filling = bool(self.replica.running)
        return heads[0] if filling or self.ready_to_leave(heads[0], now) else None

    def ready_to_leave(self, oldest: Request, now: float) -> bool:
        return self.replica.waiting >= self.max_batch_size or not self.replica.expects_arrivals
