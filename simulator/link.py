"""The network that carries KV from prefill replicas to decode replicas."""

from collections import defaultdict

from research.clock import to_ns
from research.core.handoff import Transfer


class Links:
    """Each replica has one link. A transfer needs both ends' links, and they serve first come, first served."""

    def __init__(self, block_s: float = 0.0, latency_s: float = 0.0) -> None:
        self._block_s, self._latency_ns = block_s, to_ns(latency_s)
        self._free_ns: dict[int, int] = defaultdict(int)

    def book(self, transfer: Transfer, now: int) -> int:
        """When it will have landed."""
        free_ns, ends = self._free_ns, (transfer.source, transfer.target)
        sent_ns = max(now, *(free_ns[end] for end in ends)) + to_ns(
            self._block_s * len(transfer.to_blocks)
        )
        free_ns.update(dict.fromkeys(ends, sent_ns))
        return sent_ns + self._latency_ns
