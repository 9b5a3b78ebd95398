from research import Policy


class Sequential(Policy):
    """No batching: one request at a time, as a plain `generate` loop serves them."""

    max_batch_size = 1
    ignores = ("max_batch_size",)

    def start(self) -> None:
        self.max_batch_size = 1
