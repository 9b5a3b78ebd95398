"""Runs one small case step by step, checking every invariant as it goes."""

from collections import Counter
from dataclasses import dataclass, field, fields
from typing import Any

from research.checking.fake_model import FakeModel, expected_output, require
from research.client import Client, Workload
from research.clock import NEVER, NS_PER_S
from research.core.limits import Limits
from research.core.roster import Roster
from research.core.scheduler import Scheduler
from research.core.step import Step
from research.costs import Shape
from research.job import Job
from research.policy import Policy
from research.record import Record

STEP_NS = 10_000_000
MAX_STEPS = 20_000  # the cases are tiny: a policy that gets here is going round in circles


@dataclass(frozen=True)
class Case:
    jobs: list[Job]  # each with `token_ids`
    limits: Limits
    settings: dict[str, Any] = field(default_factory=dict)  # of the policy

    def __str__(self) -> str:
        default = Limits(blocks=0)
        limits = {
            f.name: value for f in fields(Limits) if (value := getattr(self.limits, f.name)) != getattr(default, f.name)
        }
        lines = [", ".join(f"{name}={value}" for name, value in (self.settings | limits).items())]
        for job in self.jobs:
            line = f"request {job.id}: prompt {job.prompt_tokens}, output {job.output_tokens}"
            line += f", arrives at {job.arrival_ns / NS_PER_S:g} s"
            line += f", priority {job.priority:g}" if job.priority else ""
            line += f", tenant {job.tenant}" if job.tenant else ""
            line += f", tier {job.tier.name}" if job.tier.name != "default" else ""
            line += f", cancelled {job.cancel_after_ns / NS_PER_S:g} s later" if job.cancel_after_ns is not None else ""
            lines.append(line)
        return "\n".join(f"  {line}" for line in lines)


class _Estimates:
    """Lets `auto` go either way: swapping is the cheaper from six tokens up."""

    def step_s(self, shape: Shape) -> float:
        return 0.01 + 0.001 * (shape.decodes + sum(tokens for tokens, _ in shape.chunks))

    def swap_s(self, tokens: int) -> float:
        return 0.0024


@dataclass
class Outcome:
    record: Record
    steps: list[Step]

    @property
    def schedule(self) -> str:
        """Such as `A4 | A1 B7 | A1 !B`: the tokens computed for each request in each step, and who was preempted."""
        return " | ".join(
            " ".join(
                [f"{sequence.job.id}{grant.tokens + grant.drafts}" for sequence, grant in step.grants.items()]
                + [f"!{sequence.job.id}" for sequence in step.preempted]
            )
            for step in self.steps
        )


def run_case(policy: Policy, case: Case, steps: list[Step] | None = None) -> Outcome:
    """Every step takes 10 ms. Pass `steps` to keep those that ran before a failure."""
    scheduler = Scheduler(policy, case.limits, _Estimates())
    roster, model, client = scheduler.roster, FakeModel(case.limits), Client(Workload(case.jobs))
    outcome = Outcome(scheduler.record, [] if steps is None else steps)
    endings: Counter[int] = Counter()
    now = 0
    while not client.done:
        require(len(outcome.steps) < MAX_STEPS, "once arrivals stop, every request ends")
        client.send_due(scheduler, now)
        if step := scheduler.schedule(now):
            outcome.steps.append(step)
            _check_step(step, roster, policy)
            results = model.run(step)
            now += STEP_NS
            while client.next_ns < now:  # messages that come while the step is in flight
                client.send_due(scheduler, client.next_ns)
            scheduler.commit(step, now, results)
        elif not roster.ended:
            now = min(scheduler.wake_ns(now), client.next_ns)
            require(now != NEVER, "with work present, a step computes or a timer is pending")
        _check_books(roster)
        model.poison([block for block in roster.kv.pool.free_blocks() if not roster.kv.pool.is_cached(block)])
        ended = scheduler.take_ended()
        endings.update(sequence.order for sequence in ended)
        client.hear(ended, now)

    require(sorted(endings.elements()) == list(range(len(case.jobs))), "each request gets one final event")
    require(
        roster.kv.pool.free == case.limits.blocks and roster.kv.host.free == case.limits.swap_blocks,
        "nothing is held at the end",
    )
    for sequence in scheduler.record.sequences:
        job, made = sequence.job, sequence.output_ids
        length = job.output_tokens if sequence.status == "finished" else sequence.generated
        require(made == expected_output(job.token_ids or (), length), "output does not depend on the schedule")
    return outcome


def _check_step(step: Step, roster: Roster, policy: Policy) -> None:
    caps = [sequence.job.tier.max_batch_size or NEVER for sequence in roster.running]
    require(len(roster.running) <= min([policy.max_batch_size, *caps]), "the batch stays within its cap")
    _check_books(roster)
    widths = []
    for sequence, grant in step.grants.items():
        owed = sequence.known - sequence.computed
        require(sequence in roster.running, "only running requests get tokens")
        require(grant.tokens + grant.padding >= 1 and grant.tokens <= owed, "a grant is 1 or more, within what is owed")
        require(grant.drafts <= max(sequence.remaining - 1, 0), "drafts stay within the output limit")
        require(grant.samples == (grant.tokens == owed), "a token is emitted only when computed reaches known")
        widths.append(grant.tokens + grant.drafts)
    if sum(widths) > policy.token_budget and not policy.padded:
        prompts = sum(not sequence.decoding for sequence in step.grants)
        require(not policy.chunk_prefill and prompts == 1, "only a lone unchunked prompt may exceed the budget")


def _check_books(roster: Roster) -> None:
    sequences, pool, host = roster.record.sequences, roster.kv.pool, roster.kv.host
    held, free = Counter(block for sequence in sequences for block in sequence.blocks), pool.free_blocks()
    require(
        sorted([*held, *free]) == list(range(pool.total)) and len(free) == pool.free, "free + cached + in use = total"
    )
    require(all(pool.holders(block) == count for block, count in held.items()), "reference counts match the tables")
    on_host = [block for sequence in sequences for block in sequence.host_blocks]
    require(sorted(on_host + host.free_blocks()) == list(range(host.total)), "host blocks are free or held once")
    waiting = set(roster.queue.waiting)
    for sequence in sequences:
        places = sequence in roster.running, sequence in waiting
        require(places == (sequence.status == "running", sequence.status == "waiting"), "a request is in one state")
        require(
            not sequence.blocks or places[0] or sequence in roster.paused, "only running or paused requests hold blocks"
        )
