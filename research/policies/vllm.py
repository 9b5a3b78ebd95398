from typing import Literal

from research import Policy
from research.settings import Natural


class VLLM(Policy):
    """The V1 scheduler of vLLM 0.19 (Kwon et al., SOSP 2023), with its server defaults for an H100.

    vLLM serves running requests in admission order without sorting decodes first. That is the same plan as
    ours, because an unfinished prompt takes the rest of the budget and so is always the last one admitted.
    It plans each step while the one before runs, so an arrival can wait one step more.

    Deviations: a block can be hit from the step after the one that writes it, not in the same step; and a
    finished request's seat is free in the very next step. vLLM reserves one block: set `kv.blocks` to one
    less than it reports.
    """

    max_batch_size = 1024
    token_budget = 8192
    chunk_prefill = True
    plan_ahead = True
    order: Literal["fcfs", "priority"] = "fcfs"
    long_prefill_token_threshold: Natural = 0
