"""The rules that a scheduler keeps after every call. This is the one outsider that looks inside."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import Any

from research.checking.fake_model import require
from research.core import Activity, Grant, KVLayout, Limits, Scheduler, Sequence, Step

DENSE = KVLayout()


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
        # The step has been counted as run, so a window may have shrunk again since.
        if sequence.window_blocks and grant.activity == Activity.DECODE:
            read = _blocks_read(grant, scheduler.limits)
            require(read <= sequence.window_blocks, "a decode has room for its window")

    queue = scheduler._lifecycle.queue
    if queue.waiting and "rank_lane" in scheduler._hooks.own:
        require(
            queue.head() is queue.heads()[0], "a lane's rank does not fall while it has requests"
        )

    tokens = sum(grant.tokens + grant.drafts for grant in step.grants.values())
    if tokens > policy.token_budget and not policy.padded:
        prompts = [grant for grant in step.grants.values() if grant.activity != Activity.DECODE]
        is_lone_prompt = len(prompts) == 1 and not policy.chunk_prefill
        require(is_lone_prompt, "only a lone unchunked prompt may exceed the budget")


def check_books(scheduler: Scheduler, here: list[Sequence], lent: list[Sequence]) -> None:
    """`here` are all who were last sent to this replica, and `lent` hold tables for others."""
    limits = scheduler.limits
    pool = _paged(scheduler).pool
    held = Counter([block for sequence in here + lent for block in sequence.blocks])
    every_block = sorted([*held, *_free_blocks(pool)])
    require(every_block == list(range(pool.numbers.made)), "every block is free, cached or in use")
    _check_tree(scheduler, held)
    in_use = _bytes_held(here + lent, limits)
    require(in_use + pool.free == limits.pool_bytes, "free + in use = total")
    cached = sum(stretch.size_bytes for stretch in pool.unheld)
    require(cached == pool.unheld.size_bytes <= pool.free, "the pool is not overfull")

    host = _paged(scheduler).host
    tables = [sequence.host_blocks for sequence in here if sequence.host_blocks]
    every_block = sorted([*chain(*tables), *host.numbers.empty])
    require(every_block == list(range(host.numbers.made)), "host blocks are free or held once")
    on_host = sum(limits.bytes_for(len(table) * limits.block_size) for table in tables)
    require(0 <= host.free == host.total - on_host, "the host's free + in use = total")

    _check_host_cache(scheduler)
    if limits.layout == DENSE:
        fits = pool.numbers.made <= limits.blocks and host.numbers.made <= limits.swap_blocks
        require(fits, "a dense model's block numbers lie within its pools")

    for sequence in here:
        _check_place(sequence, scheduler)


def check_still_held(scheduler: Scheduler, blocks: Iterable[int]) -> None:
    """`blocks` are those that steps in flight write for requests that have not been preempted."""
    free = set(_free_blocks(_paged(scheduler).pool))
    require(free.isdisjoint(blocks), "no block is freed while a step in flight can write it")


def check_nothing_is_held(scheduler: Scheduler) -> None:
    for pool in (_paged(scheduler).pool, _paged(scheduler).host):
        require(pool.free == pool.total, "nothing is held at the end")


def unreadable_blocks(scheduler: Scheduler) -> list[int]:
    """The blocks that nobody holds or can find, whose content must never be read again."""
    pool = _paged(scheduler).pool
    findable = {block for node in _nodes(pool) for block in _blocks(node.on_device.values())}
    return [block for block in _free_blocks(pool) if block not in findable]


def _check_tree(scheduler: Scheduler, held: Counter[int]) -> None:
    """`held` says how many tables have each block."""
    holders = dict.fromkeys(held, 1)  # a block that is not published cannot be shared
    for node in _nodes(_paged(scheduler).pool):
        require(node.on_device or node.on_host or node.children, "the tree has no dead branches")
        require(node.start == node.parent.end < node.end, "a node starts where its parent ends")
        for stretch in node.on_device.values():
            require(len(stretch.blocks) == node.end - node.start, "a stretch fills its node")
            require(bool(stretch.holders) != bool(stretch.entry), "only the unheld can be evicted")
            if stretch.holders:
                holders |= dict.fromkeys(stretch.blocks, stretch.holders)
    require(holders == held, "reference counts match the tables")


def _check_host_cache(scheduler: Scheduler) -> None:
    cache = _paged(scheduler).host_cache
    made = cache.numbers.made
    every_block = sorted([*_blocks(cache.stored), *cache.numbers.empty])
    require(every_block == list(range(made)), "host cache blocks are free or used once")
    in_use = sum(stretch.size_bytes for stretch in cache.stored)
    require(in_use == cache.stored.size_bytes <= cache.total, "the host cache is not overfull")
    if scheduler.limits.layout == DENSE:
        require(made <= scheduler.limits.host_cache_blocks, "host cache blocks exist")


def _nodes(pool: Any) -> list[Any]:
    """All of the prefix tree's, but for its root."""
    nodes = list(pool.root.children.values())
    for node in nodes:
        nodes += node.children.values()
    return nodes


def _blocks(stretches: Iterable[Any]) -> list[int]:
    return [block for stretch in stretches for block in stretch.blocks]


def _free_blocks(pool: Any) -> list[int]:
    return [*pool.numbers.empty, *_blocks(pool.unheld)]


def _bytes_held(sequences: list[Sequence], limits: Limits) -> int:
    """Counted from the tables alone. A block that several share counts once."""
    full: set[int] = set()
    shared_windows: set[int] = set()
    own_windows = 0
    states = 0
    for sequence in sequences:
        full.update(sequence.blocks)
        own_windows += sequence.window_blocks
        if not sequence.window_blocks:
            shared_windows.update(sequence.blocks)
        if sequence.blocks:
            states += 1
    layout = limits.layout
    windowed = len(shared_windows) + own_windows
    per_slot = len(full) * layout.full_bytes + windowed * layout.windowed_bytes
    return per_slot * limits.block_size + states * layout.state_bytes


def _blocks_read(grant: Grant, limits: Limits) -> int:
    """How many blocks of a windowed layer a grant attends to."""
    first = max(grant.start - limits.layout.window + 1, 0)
    end = grant.start + grant.tokens + grant.drafts
    return limits.blocks_for(end) - first // limits.block_size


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


def _paged(scheduler: Scheduler) -> Any:
    """The scheduler's `PagedMemory`, which the core does not export."""
    return scheduler._memory
