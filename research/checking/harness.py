"""Runs one small case step by step, checking every invariant as it goes."""

from collections import Counter, deque
from dataclasses import dataclass, field, fields
from typing import Any

from research.checking.fake_model import FakeModel, expected_output, require
from research.clock import NEVER, NS_PER_S
from research.cluster.cluster import Cluster, Fleet
from research.core.handoff import Transfer
from research.core.limits import Limits
from research.core.roster import Roster
from research.core.sequence import Sequence
from research.core.step import Result, Step
from research.costs import Shape
from research.policy import Policy
from research.results.record import Record
from research.workloads.client import Client, Workload
from research.workloads.job import Job

STEP_NS = 10_000_000
TRANSFER_NS = 15_000_000
MAX_STEPS = 20_000  # the cases are tiny: a policy that gets here is going round in circles


@dataclass(frozen=True)
class Case:
    jobs: list[Job]  # each with `token_ids`
    limits: Limits
    settings: dict[str, Any] = field(default_factory=dict)  # of the policy

    def __str__(self) -> str:
        default = Limits(blocks=0)
        limits = {
            f.name: value
            for f in fields(Limits)
            if (value := getattr(self.limits, f.name)) != getattr(default, f.name)
        }
        lines = [", ".join(f"{name}={value}" for name, value in (self.settings | limits).items())]
        for job in self.jobs:
            line = f"request {job.id}: prompt {job.prompt_tokens}, output {job.output_tokens}"
            line += f", arrives at {job.arrival_ns / NS_PER_S:g} s"
            line += f", priority {job.priority:g}" if job.priority else ""
            line += f", tenant {job.tenant}" if job.tenant else ""
            line += f", tier {job.tier.name}" if job.tier.name != "default" else ""
            line += (
                f", cancelled {job.cancel_after_ns / NS_PER_S:g} s later"
                if job.cancel_after_ns is not None
                else ""
            )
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
                [
                    f"{sequence.job.id}{grant.tokens + grant.drafts}"
                    for sequence, grant in step.grants.items()
                ]
                + [f"!{sequence.job.id}" for sequence in step.preempted]
            )
            for step in self.steps
        )


class _Rig:
    """The cluster's backend: a fake model for each replica, and steps and transfers that take a fixed time."""

    def __init__(self, fleet: Fleet, limits: Limits, steps: list[Step]) -> None:
        self.now, self.steps = 0, steps
        self.cluster = Cluster(fleet, limits, _Estimates(), self)
        self.models = [FakeModel(limits) for _ in fleet.policies]
        self.due_ns = [0] * len(self.models)  # when each replica's step ends, or it next plans
        self.in_flight: dict[int, tuple[Step, dict[Sequence, Result]]] = {}
        self.transfers: deque[tuple[int, Transfer]] = deque()

    def frontend_ns(self, job: Job) -> int:
        return 0

    def wake(self, replica: int, at_ns: int = 0) -> None:
        if replica not in self.in_flight:
            self.due_ns[replica] = self.now

    def catch_up(self, replica: int) -> None:
        pass

    def abandon(self, error: Exception) -> None:
        raise error

    def move(self, transfer: Transfer) -> None:
        self.transfers.append((self.now + TRANSFER_NS, transfer))

    def end_what_is_due(self) -> None:
        while self.transfers and self.transfers[0][0] <= self.now:
            transfer = self.transfers.popleft()[
                1
            ]  # copied at the last moment, so a block freed early shows
            self.models[transfer.source].send(
                transfer.from_blocks, self.models[transfer.target], transfer.to_blocks
            )
            self.cluster.land(transfer, self.now)
        for index in [index for index in self.in_flight if self.due_ns[index] <= self.now]:
            step, results = self.in_flight.pop(index)
            self.cluster.schedulers[index].commit(step, self.now, results)
            self._check(index)

    def plan_what_is_due(self) -> None:
        for index, scheduler in enumerate(self.cluster.schedulers):
            if self.due_ns[index] > self.now:
                continue
            if step := scheduler.schedule(self.now):
                self.steps.append(step)
                _check_step(step, scheduler.roster, scheduler.hooks.policy)
                self.in_flight[index], self.due_ns[index] = (
                    (step, self.models[index].run(step)),
                    self.now + STEP_NS,
                )
            else:
                self.due_ns[index] = (
                    self.now if scheduler.roster.ended else scheduler.wake_ns(self.now)
                )
            self._check(index)

    def _check(self, index: int) -> None:
        self.cluster.collect(index, self.now)
        roster = self.cluster.schedulers[index].roster
        _check_books(
            roster,
            index,
            [each for other in self.cluster.schedulers for each in other.record.sequences],
        )
        self.models[index].poison(
            [block for block in roster.kv.pool.free_blocks() if not roster.kv.pool.is_cached(block)]
        )


def run_case(policy: Policy | Fleet, case: Case, steps: list[Step] | None = None) -> Outcome:
    """Every step takes 10 ms, and every transfer 15. Pass `steps` to keep those that ran before a failure."""
    rig, client = (
        _Rig(Fleet.of(policy), case.limits, [] if steps is None else steps),
        Client(Workload(case.jobs)),
    )
    cluster, endings = rig.cluster, Counter[int]()

    def hear() -> None:
        ended = cluster.take_ended()
        endings.update(sequence.order for sequence in ended)
        client.hear(ended, rig.now)

    while not client.done or rig.in_flight:
        require(len(rig.steps) < MAX_STEPS, "once arrivals stop, every request ends")
        rig.now = min(client.next_ns, *rig.due_ns, rig.transfers[0][0] if rig.transfers else NEVER)
        require(
            rig.now != NEVER, "with work present, a step computes or a timer or transfer is pending"
        )
        rig.end_what_is_due()
        hear()
        client.send_due(cluster, rig.now)
        rig.plan_what_is_due()
        hear()

    require(
        sorted(endings.elements()) == list(range(len(case.jobs))),
        "each request gets one final event",
    )
    for kv in (scheduler.roster.kv for scheduler in cluster.schedulers):
        require(
            (kv.pool.free, kv.host.free) == (kv.pool.total, kv.host.total),
            "nothing is held at the end",
        )
    record = cluster.record()
    for sequence in record.sequences:
        job, made = sequence.job, sequence.output_ids
        length = job.output_tokens if sequence.status == "finished" else sequence.generated
        require(
            made == expected_output(job.token_ids or (), length),
            "output does not depend on the schedule",
        )
    return Outcome(record, rig.steps)


def _check_step(step: Step, roster: Roster, policy: Policy) -> None:
    caps = [sequence.job.tier.max_batch_size or NEVER for sequence in roster.running]
    require(
        len(roster.running) <= min([policy.max_batch_size, *caps]), "the batch stays within its cap"
    )
    widths = []
    for sequence, grant in step.grants.items():
        owed = sequence.known - sequence.computed
        require(sequence in roster.running, "only running requests get tokens")
        require(
            grant.tokens + grant.padding >= 1 and grant.tokens <= owed,
            "a grant is 1 or more, within what is owed",
        )
        require(
            grant.drafts <= max(sequence.remaining - 1, 0), "drafts stay within the output limit"
        )
        require(
            grant.samples == (grant.tokens == owed),
            "a token is emitted only when computed reaches known",
        )
        widths.append(grant.tokens + grant.drafts)
    if sum(widths) > policy.token_budget and not policy.padded:
        prompts = sum(not sequence.decoding for sequence in step.grants)
        require(
            not policy.chunk_prefill and prompts == 1,
            "only a lone unchunked prompt may exceed the budget",
        )


def _check_books(roster: Roster, replica: int, everyone: list[Sequence]) -> None:
    sequences, pool, host = (
        [each for each in everyone if each.replica == replica],
        roster.kv.pool,
        roster.kv.host,
    )
    held, free = (
        Counter(block for sequence in sequences for block in sequence.blocks),
        pool.free_blocks(),
    )
    for transfer in (
        each.transfer for each in everyone if each.transfer and each.transfer.source == replica
    ):
        held.update(transfer.held)
    require(
        sorted([*held, *free]) == list(range(pool.total)) and len(free) == pool.free,
        "free + cached + in use = total",
    )
    require(
        all(pool.holders(block) == count for block, count in held.items()),
        "reference counts match the tables",
    )
    on_host = [block for sequence in sequences for block in sequence.host_blocks]
    require(
        sorted(on_host + host.free_blocks()) == list(range(host.total)),
        "host blocks are free or held once",
    )
    waiting = set(roster.queue.waiting)
    for sequence in sequences:
        places = sequence in roster.running, sequence in waiting
        require(
            places == (sequence.status == "running", sequence.status == "waiting"),
            "a request is in one state",
        )
        may_hold = places[0] or sequence in roster.paused or sequence in roster.handoffs.receiving
        require(
            may_hold or not sequence.blocks,
            "only running, paused or receiving requests hold blocks",
        )
