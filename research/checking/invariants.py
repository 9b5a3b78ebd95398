"""The rules that a scheduler keeps after every call. This is the one outsider that looks inside."""

from collections import Counter
from collections.abc import Iterable

from research.checking.fake_model import require
from research.core import Activity, Scheduler, Sequence, Step


def check_step(step: Step, scheduler: Scheduler) -> None:
    """Checks a step that has just been planned against the policy's limits."""
    policy = scheduler._hooks.policy
    running = scheduler._batch.running
    require(scheduler.steps_in_flight <= (2 if policy.plan_ahead else 1), "few steps are in flight")
    require(len(running) <= policy.max_batch_size, "the batch stays within its cap")
    for sequence in running:
        cap = sequence.job.tier.max_batch_size
        require(cap is None or len(running) <= cap, "the batch stays within its tiers' caps")
    for sequence, grant in step.grants.items():
        require(sequence in running, "only running requests get tokens")
        require(grant.drafts <= sequence.remaining, "a grant stays within the output limit")

    tokens = sum(grant.tokens + grant.drafts for grant in step.grants.values())
    if tokens > policy.token_budget and not policy.padded:
        prompts = [grant for grant in step.grants.values() if grant.activity != Activity.DECODE]
        is_lone_prompt = len(prompts) == 1 and not policy.chunk_prefill
        require(is_lone_prompt, "only a lone unchunked prompt may exceed the budget")


def check_books(scheduler: Scheduler, here: list[Sequence], lent: list[Sequence]) -> None:
    """`here` are all who were last sent to this replica, and `lent` hold tables for others."""
    pool = scheduler._memory.pool
    held = Counter(block for sequence in here + lent for block in sequence.blocks)
    free = pool.free_blocks()
    require(len(free) == pool.free, "the count of free blocks is right")
    require(sorted([*held, *free]) == list(range(pool.total)), "free + cached + in use = total")
    for block, holders in held.items():
        require(pool.holders(block) == holders, "reference counts match the tables")

    host = scheduler._memory.host
    on_host = [block for sequence in here for block in sequence.host_blocks]
    every_block = sorted(on_host + host.free_blocks())
    require(every_block == list(range(host.total)), "host blocks are free or held once")

    for sequence in here:
        _check_place(sequence, scheduler)


def check_still_held(scheduler: Scheduler, blocks: Iterable[int]) -> None:
    """`blocks` are those that steps in flight write for requests that have not been preempted."""
    free = set(scheduler._memory.pool.free_blocks())
    require(free.isdisjoint(blocks), "no block is freed while a step in flight can write it")


def check_nothing_is_held(scheduler: Scheduler) -> None:
    for pool in (scheduler._memory.pool, scheduler._memory.host):
        require(pool.free == pool.total, "nothing is held at the end")


def unreadable_blocks(scheduler: Scheduler) -> list[int]:
    """The blocks that nobody holds or can find, whose content must never be read again."""
    pool = scheduler._memory.pool
    return [block for block in pool.free_blocks() if not pool.is_cached(block)]


def _check_place(sequence: Sequence, scheduler: Scheduler) -> None:
    batch = scheduler._batch
    status = sequence.status
    is_queued = status in ("waiting", "paused", "landed")
    rule = "a request is in one state"
    require((sequence in scheduler._lifecycle.queue.waiting) == is_queued, rule)
    require((sequence in batch.running) == (status == "running"), rule)
    require((sequence in batch.receiving) == (status == "receiving"), rule)

    awaits_free = sequence.ended_ns is not None and batch.last_step_with(sequence) is not None
    may_hold = awaits_free or status in ("running", "paused", "receiving", "landed")
    require(may_hold or not sequence.blocks, "only requests with KV on the device hold blocks")
