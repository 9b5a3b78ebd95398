from bisect import bisect_left
from typing import Annotated

from research import Policy, Request

NO_BUCKET = -1


def _rises(bounds: list[int]) -> bool:
    return all(isinstance(bound, int) for bound in bounds) and list(bounds) == sorted(set(bounds))


Bounds = Annotated[list[int] | tuple[int, ...], "a rising list of token counts", _rises]


class LengthBucketed(Policy):
    """Each step runs only requests whose contexts fall in one bucket, and the buckets take turns.

    Length bucketing as in BucketServe (Zheng et al., 2025), with fixed bounds, and by step and not
    by batch.
    """

    bucket_tokens: Bounds = (2048,)  # the longest context of each bucket but the last

    def start(self) -> None:
        self._turn = NO_BUCKET

    def bucket(self, request: Request) -> int:
        return bisect_left(self.bucket_tokens, request.known_tokens)

    def sit_out(self, now: float) -> list[Request]:
        running = self.replica.running
        ready = running + [head for head in self.replica.heads if self.replica.has_room_for(head)]
        buckets = {self.bucket(request) for request in ready}
        later = {bucket for bucket in buckets if bucket > self._turn}
        self._turn = min(later or buckets, default=NO_BUCKET)
        return [request for request in running if self.bucket(request) != self._turn]

    def admit(self, heads: list[Request], now: float) -> Request | None:
        return heads[0] if self.bucket(heads[0]) == self._turn else None
