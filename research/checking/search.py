"""Generates cases until one fails, then shrinks it."""

import copy
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from research.checking.fake_model import VOCABULARY, BrokenInvariant
from research.checking.harness import STEP_NS, Case, Outcome, run_case
from research.core.limits import Limits
from research.core.step import Step
from research.errors import PolicyError
from research.policy import Policy
from research.results.record import Record
from research.workloads.job import Job, Tier

TIERS = (
    Tier(ttft_s=0.2, tpot_s=0.05),
    Tier(name="small_batch", ttft_s=0.03, tpot_s=0.015, max_batch_size=2),
)


def check_policy(policy: Policy | type[Policy], *, cases: int = 300, seed: int = 0) -> None:
    """Runs a policy on small generated workloads, checking the scheduler's invariants after every step.

    The cases vary the pool, the four common settings, priorities, tenants, tiers, drafts and cancellations.
    Raises `PolicyError` with the broken rule and the smallest failing case that it finds.
    """
    template = policy() if isinstance(policy, type) else policy
    generator = random.Random(seed)
    for _ in range(cases):
        case = random_case(generator)
        if _failure(template, case) is None:
            continue
        while smaller := next(
            (other for other in _simpler(case) if _failure(template, other)), None
        ):
            case = smaller
        error, steps = _failure(template, case) or (None, [])
        rule = (
            error
            if isinstance(error, PolicyError)
            else f"policy {type(template).__name__} broke the rule that {error}"
        )
        schedule = Outcome(Record(), steps[:30]).schedule or "none"
        raise PolicyError(
            f"{rule}\nSmallest failing case (steps take 0.01 s):\n{case}\nSteps so far: {schedule}"
        ) from error


def random_case(generator: random.Random) -> Case:
    pick, between = generator.choice, generator.randint
    stem = [generator.randrange(VOCABULARY) for _ in range(40)]
    block_size = pick([1, 2, 3, 16])
    longest = 40 if block_size == 16 else 12
    jobs = []
    for name in "ABCDEFG"[: between(1, 7)]:
        length = between(1, longest)
        shared = between(0, length)
        ids = (*stem[:shared], *(generator.randrange(VOCABULARY) for _ in range(length - shared)))
        job = Job(
            name,
            length,
            between(1, 12),
            between(0, 16) * STEP_NS // 2,
            between(0, 2),
            pick("xy"),
            token_ids=ids,
        )
        job = job.replace(tier=pick([TIERS[0], *TIERS]))
        job = job.replace(cancel_after_ns=pick([None] * 4 + [between(0, 24) * STEP_NS // 2]))
        jobs.append(job)
    needed = -(-max(job.kv_tokens for job in jobs) // block_size)
    limits = Limits(
        blocks=max(1, pick([needed - 1, needed, needed + 1, needed + 2, 2 * needed, 8 * needed])),
        block_size=block_size,
        swap_blocks=pick([0, 2, 50]),
        prefix_cache=pick([False, True]),
        max_queue=pick([None] * 5 + [3]),
        queue_timeout_ns=pick([None] * 5 + [5 * STEP_NS]),
        draft_tokens=pick([0, 0, 0, 3]),
    )
    settings = {
        "max_batch_size": pick([1, 2, 3, 8]),
        "token_budget": pick([1, 3, 8, 64]),
        "chunk_prefill": pick([False, True]),
        "preemption": pick(["recompute", "swap", "auto", "drop"]),
    }
    return Case(jobs, limits, settings)


def _failure(template: Policy, case: Case) -> tuple[Exception, list[Step]] | None:
    policy = copy.deepcopy(template)
    vars(policy).update(case.settings)
    steps: list[Step] = []
    try:
        run_case(policy, case, steps)
    except (PolicyError, BrokenInvariant) as error:
        return error, steps
    return None


def _simpler(case: Case) -> Iterator[Case]:
    """Cases that differ in one way, the biggest simplifications first."""
    jobs = case.jobs
    if len(jobs) > 1:
        yield from (replace(case, jobs=jobs[:at] + jobs[at + 1 :]) for at in range(len(jobs)))
    yield from (
        replace(case, settings={k: v for k, v in case.settings.items() if k != key})
        for key in case.settings
    )
    plain: dict[str, Any] = vars(Limits(blocks=max(case.limits.blocks, 64)))
    for name, value in plain.items():
        if getattr(case.limits, name) != value:
            yield replace(case, limits=replace(case.limits, **{name: value}))
    for at, job in enumerate(jobs):
        ids = job.token_ids or ()
        changes: list[dict[str, Any]] = [
            {"cancel_after_ns": None},
            {"arrival_ns": 0},
            {"priority": 0},
            {"tenant": ""},
        ]
        changes += [
            {"tier": TIERS[0]},
            {"output_tokens": 1},
            {"output_tokens": max(1, job.output_tokens - 1)},
        ]
        changes += [{"prompt_tokens": n, "token_ids": ids[:n]} for n in (1, max(1, len(ids) - 1))]
        for change in changes:
            if (other := job.replace(**change)) != job:
                yield replace(case, jobs=[*jobs[:at], other, *jobs[at + 1 :]])
