"""From jobs to a workload: scaled lengths, tiers, tenants and arrival times."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from msgspec.structs import replace  # `Job.replace`, without its cost for each of a million jobs

from research.clock import NEVER, NS_PER_S, to_ns
from research.errors import InputError
from research.settings import Positive, check
from research.workloads.arrivals import arrival_times_s
from research.workloads.client import Workload
from research.workloads.job import DEFAULT_TIER, BlockHashes, Job, Tier
from research.workloads.pace import Pace
from research.workloads.settings import MAX_SPAN_S, MAX_TENANTS, MAX_TOKENS, Trace, Traffic
from research.workloads.synthetic import stream


def shape_workload(
    jobs: list[Job],
    traffic: Traffic,
    *,
    seed: int,
    tiers: Sequence[Tier],
    context_tokens: int,
    timed: bool,
    source: str,
    recorded: Pace | None = None,
) -> Workload:
    """Applies the settings that every workload has. `timed` says that the jobs have arrivals.

    A benchmark is sent at its `recorded` pace, unless the settings give another.
    The workload takes the list over. Its items are replaced one by one, so that a large
    workload is never held twice.
    """
    notes = []
    if traffic.length_scale != 1:
        for index, job in enumerate(jobs):
            jobs[index] = _scaled(job, traffic.length_scale)
        notes.append(f"lengths scaled by {traffic.length_scale:g}")
    notices = []
    if capped := _cap_all(jobs, traffic.max_tokens):
        notices.append(f"{capped:,} of {len(jobs):,} outputs were cut to their clients' max_tokens")
    if traffic.clip:
        clipped = _clip_all(jobs, context_tokens)
        if clipped:
            notes.append(f"{clipped:,} clipped to a context of {context_tokens:,}")
    _label(jobs, traffic, tiers, seed)
    tenants = len({job.tenant for job in jobs})
    if tenants > MAX_TENANTS:
        raise InputError(f"{source} has {tenants:,} tenants, and the limit is {MAX_TENANTS:,}")
    cap = None
    if recorded and not _sets_pace(traffic, timed):
        traffic = recorded.applied_to(traffic, timed=timed)
        cap = recorded.cap
        if traffic.rate:
            notices.append(
                "the file has no start times, so arrivals are drawn at its recorded "
                f"{traffic.rate:.3g}/s, and are not the very ones that the server met"
            )
    if traffic.concurrency:
        pace = f"{traffic.concurrency:,} closed-loop clients"
    else:
        pace = _set_arrivals(jobs, traffic, timed, seed)
        if traffic.arrivals is None and _sessions_start_together(jobs):
            notices.append(
                "every session starts at time 0; workload.rate spreads them out, in sessions/s"
            )
        if cap:
            pace += f", at most {cap:,} at a time"
            for index, job in enumerate(jobs):
                if job.follows is None:
                    jobs[index] = replace(job, not_before_ns=job.arrival_ns)
    max_pause_ns = NEVER
    if traffic.max_think_s is not None:
        max_pause_ns = to_ns(traffic.max_think_s)
        if long_pauses := sum(job.think_ns > max_pause_ns for job in jobs):
            notes.append(f"{long_pauses:,} pauses cut to {traffic.max_think_s:g} s")

    prompts = _percentiles([job.prompt_tokens for job in jobs])
    outputs = _percentiles([job.output_tokens for job in jobs])
    description = [
        f"{source}: {len(jobs):,} requests, {pace}",
        f"p50/p90/p99/max prompt {prompts}, output {outputs}",
        *notes,
    ]
    clients = traffic.concurrency or cap
    return Workload(jobs, clients, "; ".join(description), max_pause_ns, tuple(notices))


def _sets_pace(traffic: Traffic, timed: bool) -> bool:
    is_sped_up = timed and isinstance(traffic, Trace) and traffic.speedup != 1
    keys = (traffic.rate, traffic.concurrency, traffic.arrivals, traffic.end_rate)
    return is_sped_up or any(keys)


def _sessions_start_together(jobs: list[Job]) -> bool:
    starts_ns = [job.arrival_ns for job in jobs if job.follows is None]
    return 1 < len(starts_ns) < len(jobs) and not any(starts_ns)


def _percentiles(lengths: list[int]) -> str:
    return "/".join(f"{value:,.0f}" for value in np.percentile(lengths, [50, 90, 99, 100]))


def _set_arrivals(jobs: list[Job], traffic: Traffic, timed: bool, seed: int) -> str:
    """Times the first turn of each conversation, and returns the pace in words."""
    own_ns = [job.arrival_ns for job in jobs if job.follows is None]
    count = len(own_ns)
    own_s = np.array(own_ns) / NS_PER_S if timed else None
    arrival_s = arrival_times_s(count, traffic, own_s, seed)
    span_s = float(arrival_s.max())
    if span_s > MAX_SPAN_S:
        raise InputError(
            f"the arrivals would span more than {MAX_SPAN_S:g} s; raise workload.rate or .speedup"
        )
    arrivals_ns = iter(np.rint(arrival_s * NS_PER_S).astype(np.int64).tolist())
    for index, job in enumerate(jobs):
        if job.follows is None:
            arrival_ns = next(arrivals_ns)
            if arrival_ns != job.arrival_ns:
                jobs[index] = replace(job, arrival_ns=arrival_ns)
    if not span_s:
        return "all at once"
    unit = "/s" if count == len(jobs) else " sessions/s"
    return f"over {span_s:,.1f} s ({(count - 1) / span_s:.3g}{unit})"


def _label(jobs: list[Job], traffic: Traffic, tiers: Sequence[Tier], seed: int) -> None:
    """Gives each conversation a tier, a tenant and a time to give up, where it has none."""
    tenants = traffic.tenants or {"": 1}
    for name, share in tenants.items():
        check(f"workload.tenants.{name}", share, Positive)
    tenant_names = [str(name) for name in tenants]
    default_cancel_ns = to_ns(traffic.cancel_after_s) if traffic.cancel_after_s else None

    def draw(purpose: str, shares: list[float]) -> list[int]:
        chances = np.array(shares, float) / float(sum(shares))
        picks = stream(seed, purpose).choice(len(shares), len(jobs), p=chances)
        return picks.tolist()  # type: ignore[no-any-return]

    tier_picks = draw("tiers", [tier.share for tier in tiers])
    tenant_picks = draw("tenants", list(tenants.values()))
    opener_of = {job.follows: 0 for job in jobs}  # its index, for each id that has a next turn
    for index, job in enumerate(jobs):
        opener = index if job.follows is None else opener_of[job.follows]
        if job.id in opener_of:
            opener_of[job.id] = opener
        drawn_tier = tiers[tier_picks[opener]]
        drawn_tenant = tenant_names[tenant_picks[opener]]
        tier = drawn_tier if job.tier is DEFAULT_TIER else job.tier
        cancel_ns = default_cancel_ns if job.cancel_after_ns is None else job.cancel_after_ns
        jobs[index] = replace(
            job,
            tier=tier,
            priority=job.priority + tier.priority,
            tenant=job.tenant or drawn_tenant,
            cancel_after_ns=cancel_ns,
        )


def _scaled(job: Job, factor: float) -> Job:
    def scale(tokens: int) -> int:
        return min(max(1, round(tokens * factor)), MAX_TOKENS)

    if job.token_ids is not None and factor > 1:
        raise InputError(
            "workload.length_scale cannot be above 1 for prompts given as text or token ids"
        )
    prompt_tokens = scale(job.prompt_tokens)
    # Scale the total, so that a later turn's prompt still holds all of this one.
    output_tokens = max(1, scale(job.prompt_tokens + job.output_tokens) - prompt_tokens)
    hashes = job.hashes
    if hashes is not None:
        block_tokens = hashes.block_tokens * Fraction(str(factor))
        tokens = min(round(hashes.tokens * factor), int(block_tokens * len(hashes.values)))
        hashes = hashes._replace(block_tokens=block_tokens, tokens=tokens)
    if job.max_tokens is not None:
        max_tokens = scale(job.max_tokens)
        if job.output_tokens <= job.max_tokens:  # rounding must not put it over its cap
            max_tokens = max(max_tokens, output_tokens)
        job = replace(job, max_tokens=max_tokens)
    return _resized(job, prompt_tokens, output_tokens, hashes)


def _cap_all(jobs: list[Job], max_tokens: int | None) -> int:
    """Gives each job the lower of its own cap and this one. Returns how many outputs it cuts."""
    count = 0
    for index, job in enumerate(jobs):
        if job.max_tokens or max_tokens:
            cap = min(job.max_tokens or MAX_TOKENS, max_tokens or MAX_TOKENS)
            count += job.output_tokens > cap
            jobs[index] = replace(job, max_tokens=cap, output_tokens=min(job.output_tokens, cap))
    return count


def _clip_all(jobs: list[Job], context_tokens: int) -> int:
    """Shortens the jobs that exceed the context, and returns how many did."""
    count = 0
    for index, job in enumerate(jobs):
        if job.prompt_tokens + job.output_tokens > context_tokens:
            jobs[index] = _clipped(job, context_tokens)
            count += 1
    return count


def _clipped(job: Job, context_tokens: int) -> Job:
    """Cuts the end off the prompt, and off the output too if that takes over half the context."""
    output_room = max(context_tokens // 2, context_tokens - job.prompt_tokens)
    output_tokens = min(job.output_tokens, output_room)
    prompt_tokens = context_tokens - output_tokens
    hashes = job.hashes
    if hashes is not None:
        hashes = hashes._replace(tokens=min(hashes.tokens, prompt_tokens))
    return _resized(job, prompt_tokens, output_tokens, hashes)


def _resized(job: Job, prompt_tokens: int, output_tokens: int, hashes: BlockHashes | None) -> Job:
    token_ids = job.token_ids
    if token_ids is not None:
        token_ids = token_ids[:prompt_tokens]
    return replace(
        job,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        token_ids=token_ids,
        hashes=hashes,
    )
