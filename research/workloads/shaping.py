"""From requests to a workload: arrival times, tiers, tenants and scaled lengths."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from research.clock import NS_PER_S, to_ns
from research.errors import InputError
from research.settings import Positive, check
from research.workloads.client import Workload
from research.workloads.job import DEFAULT_TIER, BlockHashes, Job, Tier
from research.workloads.settings import MAX_SPAN_S, MAX_TOKENS, Traffic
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
) -> Workload:
    """Changes `jobs` in place. `timed` says that they come with arrival times of their own."""
    notes = []
    if traffic.length_scale != 1:
        for job in jobs:
            _scale(job, traffic.length_scale)
        notes.append(f"lengths scaled by {traffic.length_scale:g}")
    if traffic.clip and (clipped := sum(_clip(job, context_tokens) for job in jobs)):
        notes.append(f"{clipped:,} clipped to a context of {context_tokens:,}")
    _label(jobs, traffic, tiers, seed)

    openers = [job for job in jobs if job.follows is None]
    if traffic.concurrency:
        pace = f"{traffic.concurrency:,} closed-loop clients"
    else:
        own_s = np.array([job.arrival_ns for job in openers]) / NS_PER_S if timed else None
        arrival_s = _arrivals(len(openers), traffic, own_s, seed)
        if (span_s := float(arrival_s.max())) > MAX_SPAN_S:
            raise InputError(
                f"the arrivals would span more than {MAX_SPAN_S:g} s; raise workload.rate or .speedup"
            )
        for job, arrival_ns in zip(
            openers, np.rint(arrival_s * NS_PER_S).astype(np.int64).tolist(), strict=True
        ):
            job.arrival_ns = arrival_ns
        pace = (
            f"over {span_s:,.1f} s ({(len(openers) - 1) / span_s:.3g}/s)"
            if span_s
            else "all at once"
        )

    def percentiles(lengths: list[int]) -> str:
        return "/".join(f"{value:,.0f}" for value in np.percentile(lengths, [50, 90, 99, 100]))

    prompts, outputs = (
        percentiles([job.prompt_tokens for job in jobs]),
        percentiles([job.output_tokens for job in jobs]),
    )
    parts = [
        f"{source}: {len(jobs):,} requests, {pace}",
        f"p50/p90/p99/max prompt {prompts}, output {outputs}",
        *notes,
    ]
    return Workload(jobs, traffic.concurrency, "; ".join(parts))


def _arrivals(
    count: int, traffic: Traffic, own_s: NDArray[np.float64] | None, seed: int
) -> NDArray[np.float64]:
    """A trace keeps its own pattern, stretched to any `rate`, unless `arrivals` names another."""
    rate = traffic.rate
    if own_s is not None and own_s.max() > 0:
        own_rate = (count - 1) / own_s.max()
        if traffic.arrivals is None and traffic.end_rate is None:
            return own_s if rate is None else own_s * (own_rate / rate)
        rate = rate or own_rate
    if traffic.arrivals == "all_at_once" or (
        rate is None and traffic.arrivals is None and traffic.end_rate is None
    ):
        return np.zeros(count)
    if rate is None:
        raise InputError("workload.rate must be set for these arrivals")

    if traffic.arrivals == "uniform":
        gaps = np.ones(count)
    else:
        variance = traffic.burstiness**2 if traffic.arrivals == "gamma" else 1.0
        gaps = stream(seed, "arrivals").gamma(1 / variance, variance, count)
    expected: NDArray[np.float64] = np.cumsum(gaps) - gaps[0]  # arrivals at unit rate
    if traffic.end_rate is None or traffic.end_rate == rate or count == 1:
        return expected / rate
    # With the rate linear in time, the count so far is quadratic in it: solve for the time.
    slope = (traffic.end_rate**2 - rate**2) / (2 * expected[-1])
    return np.asarray(2 * expected / (rate + np.sqrt(rate**2 + 2 * slope * expected)))


def _label(jobs: list[Job], traffic: Traffic, tiers: Sequence[Tier], seed: int) -> None:
    """Draws a tier and a tenant for each conversation that has none."""
    tenants = traffic.tenants or {"": 1}
    for name, share in tenants.items():
        check(f"workload.tenants.{name}", share, Positive)
    names = [str(name) for name in tenants]

    def draw(purpose: str, shares: list[float]) -> list[int]:
        return (
            stream(seed, purpose)
            .choice(len(shares), len(jobs), p=np.divide(shares, sum(shares)))
            .tolist()
        )  # type: ignore[no-any-return]

    drawn = zip(
        draw("tiers", [tier.share for tier in tiers]),
        draw("tenants", list(tenants.values())),
        strict=True,
    )
    tier, tenant = 0, 0
    for job, labels in zip(jobs, drawn, strict=True):
        if job.follows is None:
            tier, tenant = labels
        if job.tier is DEFAULT_TIER:
            job.tier = tiers[tier]
        job.priority += job.tier.priority
        job.tenant = job.tenant or names[tenant]
        if traffic.cancel_after_s and job.cancel_after_ns is None:
            job.cancel_after_ns = to_ns(traffic.cancel_after_s)


def _scale(job: Job, factor: float) -> None:
    def scaled(tokens: int) -> int:
        return min(max(1, round(tokens * factor)), MAX_TOKENS)

    if job.token_ids is not None and factor > 1:
        raise InputError(
            "workload.length_scale cannot be above 1 for prompts given as text or token ids"
        )
    described, prompt = job.hashes, job.prompt_tokens
    # Scale the total, so that a later turn's prompt still holds all of this one.
    job.prompt_tokens, job.output_tokens = (
        scaled(prompt),
        max(1, scaled(prompt + job.output_tokens) - scaled(prompt)),
    )
    job.token_ids = job.token_ids and job.token_ids[: job.prompt_tokens]
    if described:
        size = described.block_tokens * Fraction(str(factor))
        tokens = min(round(described.tokens * factor), int(size * len(described.values)))
        job.hashes = BlockHashes(described.values, size, tokens)


def _clip(job: Job, context_tokens: int) -> bool:
    """Cuts the end off the prompt, and the output too if that takes more than half the context."""
    if job.prompt_tokens + job.output_tokens <= context_tokens:
        return False
    job.output_tokens = min(
        job.output_tokens, max(context_tokens // 2, context_tokens - job.prompt_tokens)
    )
    job.prompt_tokens = context_tokens - job.output_tokens
    job.token_ids = job.token_ids and job.token_ids[: job.prompt_tokens]
    job.hashes = job.hashes and job.hashes._replace(
        tokens=min(job.hashes.tokens, job.prompt_tokens)
    )
    return True
