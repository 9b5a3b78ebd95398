"""Block numbers, which the engine uses as places in its KV tensors."""


class BlockNumbers:
    """Numbers are made only as they are needed, so a vast pool costs nothing until it is used."""

    def __init__(self) -> None:
        self.made = 0
        self.empty: list[int] = []  # those whose blocks hold nothing

    def collect(self, count: int) -> list[int]:
        """`count` must be 1 or more."""
        blocks = self.empty[-count:]
        del self.empty[-count:]
        missing = count - len(blocks)
        if missing:
            blocks += range(self.made, self.made + missing)
            self.made += missing
        return blocks
