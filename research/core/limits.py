"""What a replica has and what it accepts, whatever the policy."""

from dataclasses import dataclass

from research.clock import NEVER
from research.workloads.job import Job


@dataclass(frozen=True, kw_only=True)
class Limits:
    blocks: int
    block_size: int = 16
    swap_blocks: int = 0
    prefix_cache: bool = True
    context_tokens: int = NEVER
    context_name: str = "the model's context"
    max_queue: int | None = None
    queue_timeout_ns: int | None = None
    draft_tokens: int = 0
    hands_off: bool = False  # it only prefills

    @property
    def kv_tokens(self) -> int:
        return self.blocks * self.block_size

    def refusal(self, job: Job, waiting: int) -> str:
        """Why the job is turned away, or "" if it is not."""
        length = job.prompt_tokens + job.output_tokens
        if length > self.context_tokens:
            return f"its {length} tokens exceed {self.context_name} of {self.context_tokens}"
        if length > (job.tier.max_context_tokens or NEVER):
            return f"its {length} tokens exceed its tier's max_context_tokens of {job.tier.max_context_tokens}"
        if job.kv_tokens > self.kv_tokens:
            needed = -(-job.kv_tokens // self.block_size)
            return f"it needs {needed} KV blocks of {self.block_size} tokens and kv.blocks is {self.blocks}"
        if self.max_queue is not None and waiting >= self.max_queue:
            return f"the queue is full (admission.max_queue is {self.max_queue})"
        return ""
