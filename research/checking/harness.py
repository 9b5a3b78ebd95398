"""Runs one small case on the fake model, step by step, checking every invariant as it goes."""

from collections import Counter, deque
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from research.checking import invariants
from research.checking.fake_model import FakeModel, expected_output, require, take_tokens
from research.clock import NEVER, NS_PER_S
from research.cluster.cluster import Cluster, Fleet
from research.core import Activity, Grant, Limits, Outcome, Record, Sequence, Step, Transfer
from research.costs import Shape
from research.policy import Policy
from research.workloads.client import Client, Workload
from research.workloads.job import Job

STEP_NS = 10_000_000
TRANSFER_NS = 15_000_000
# The cases are tiny: so many steps with no token mean that a policy is going round in circles.
PATIENCE_STEPS = 3_000


@dataclass(frozen=True)
class Case:
    jobs: list[Job]  # each with `token_ids`
    limits: Limits
    settings: dict[str, Any] = field(default_factory=dict)  # of the policy

    def __str__(self) -> str:
        defaults = asdict(Limits(blocks=0))
        chosen = dict(self.settings)
        for name, value in asdict(self.limits).items():
            if value != defaults[name]:
                chosen[name] = value
        lines = [", ".join(f"{name}={value}" for name, value in chosen.items())]
        lines += [_describe(job) for job in self.jobs]
        return "\n".join(f"  {line}" for line in lines)


def _describe(job: Job) -> str:
    parts = [
        f"request {job.id}: prompt {job.prompt_tokens}",
        f"output {job.output_tokens}",
    ]
    if job.follows:
        parts.append(f"arrives {job.think_ns / NS_PER_S:g} s after {job.follows} ends")
    else:
        parts.append(f"arrives at {job.arrival_ns / NS_PER_S:g} s")
    if job.session:
        parts.append(f"session {job.session}")
    if job.max_tokens:
        parts.append(f"max_tokens {job.max_tokens}")
    if job.extra:
        parts.append(f"extra {job.extra}")
    if job.priority:
        parts.append(f"priority {job.priority:g}")
    if job.tenant:
        parts.append(f"tenant {job.tenant}")
    if job.tier.name != "default":
        parts.append(f"tier {job.tier.name}")
    if job.stop_at_eos:
        parts.append("may stop early")
    if job.cancel_after_ns is not None:
        parts.append(f"cancelled {job.cancel_after_ns / NS_PER_S:g} s later")
    return ", ".join(parts)


@dataclass
class CaseRun:
    record: Record
    steps: list[Step]

    @property
    def schedule(self) -> str:
        return format_steps(self.steps)


def format_steps(steps: list[Step]) -> str:
    """Such as `A4 | A1 B7 | A1 !B`: each step's tokens for each request, and who was preempted."""
    described = []
    for step in steps:
        grants = [
            f"{sequence.job.id}{grant.tokens + grant.drafts}"
            for sequence, grant in step.grants.items()
        ]
        victims = [f"!{sequence.job.id}" for sequence in step.preempted]
        described.append(" ".join(grants + victims))
    return " | ".join(described)


class _Estimates:
    """Costs that let `auto` go either way: swapping is the cheaper from six tokens up."""

    def step_s(self, shape: Shape) -> float:
        return 0.01 + 0.001 * (shape.decodes + sum(tokens for tokens, _ in shape.chunks))

    def swap_s(self, tokens: int) -> float:
        return 0.0024


class _FakeLaunch(NamedTuple):
    grants: dict[Sequence, Grant]
    sampled: dict[Sequence, list[int]]
    preemptions: dict[Sequence, int]  # of each of its requests, as it was launched


@dataclass
class _FakeDevice:
    model: FakeModel
    in_flight: deque[_FakeLaunch] = field(default_factory=deque)
    commit_ns: int = NEVER  # when the oldest step in flight ends
    plan_ns: int = NEVER


class _Rig:
    """The cluster's driver: fake models, and steps and transfers that take a fixed time."""

    def __init__(self, fleet: Fleet, case: Case, steps: list[Step], *, shortcut: bool) -> None:
        self.now = 0
        self.cluster = Cluster(fleet, case.limits, _Estimates(), self, shortcut=shortcut)
        self.endings: Counter[int] = Counter()  # by order of arrival
        self._client = Client(Workload(case.jobs))
        self._steps = steps
        self._steps_without_token = 0
        self._devices = [_FakeDevice(FakeModel(case.limits)) for _ in fleet.policies]
        self._transfers: deque[tuple[int, Transfer]] = deque()  # each with when it lands

    def run(self, patience: int) -> None:
        while not self._client.done or any(device.in_flight for device in self._devices):
            require(
                self._steps_without_token < patience,
                "requests get tokens: here they only undo each other's work",
            )
            self.now = self._next_ns()
            require(self.now != NEVER, "with work present, a step, timer or transfer is pending")
            self._land_what_is_due()
            for index, device in enumerate(self._devices):
                if device.commit_ns <= self.now:
                    self._commit(index)
            self._answer_client()
            self._client.send_due(self.cluster, self.now)
            for index, device in enumerate(self._devices):
                if device.plan_ns <= self.now:
                    self._fill_pipeline(index)
            self._answer_client()

    def frontend_ns(self, job: Job) -> int:
        return 0

    def wake(self, replica: int, at_ns: int = 0) -> None:
        device = self._devices[replica]
        if not device.in_flight:
            device.plan_ns = self.now

    def move(self, transfer: Transfer) -> None:
        self._transfers.append((self.now + TRANSFER_NS, transfer))

    def catch_up(self, replica: int) -> None:
        """Every step is committed as it ends."""

    def abandon(self, error: Exception) -> None:
        raise error

    def _next_ns(self) -> int:
        times = [self._client.next_ns()]
        times += [landing_ns for landing_ns, _ in self._transfers]
        for device in self._devices:
            times += [device.commit_ns, device.plan_ns]
        return min(times)

    def _answer_client(self) -> None:
        for sequence in self.cluster.take_ended():
            self.endings[sequence.order] += 1
            self._client.hear(sequence.job, self.now)

    def _land_what_is_due(self) -> None:
        """KV is copied at the last moment, so that a block freed too early shows."""
        while self._transfers:
            landing_ns, transfer = self._transfers[0]
            if landing_ns > self.now:
                return
            self._transfers.popleft()
            source = self._devices[transfer.source].model
            target = self._devices[transfer.target].model
            source.send(transfer.from_blocks, target, transfer.to_blocks)
            self.cluster.land(transfer, self.now)

    def _commit(self, index: int) -> None:
        device = self._devices[index]
        samples = take_tokens(device.in_flight.popleft().sampled)
        device.commit_ns = self.now + STEP_NS if device.in_flight else NEVER
        device.plan_ns = self.now
        self._dispatch(index, self.cluster.schedulers[index].commit(self.now, samples))

    def _fill_pipeline(self, index: int) -> None:
        device = self._devices[index]
        scheduler = self.cluster.schedulers[index]
        while len(device.in_flight) < scheduler.max_in_flight:
            outcome = scheduler.schedule(self.now)
            device.plan_ns = outcome.wake_ns
            if outcome.step is not None:
                self._launch(index, outcome.step)
            self._dispatch(index, outcome)
            if outcome.step is None:
                return

    def _launch(self, index: int, step: Step) -> None:
        device = self._devices[index]
        self._steps.append(step)
        self._steps_without_token = 0 if step.shape.logits else self._steps_without_token + 1
        scheduler = self.cluster.schedulers[index]
        invariants.check_step(step, scheduler)
        if not device.in_flight:
            device.commit_ns = self.now + STEP_NS

        grants = dict(step.grants)
        for sequence, position in scheduler.decodes_in_lockstep().items():
            grants[sequence] = Grant(Activity.DECODE, position, 1, sequence.blocks, samples=True)
            grants[sequence].from_placeholder = bool(device.in_flight)
        sampled = device.model.run(step.copies, grants)
        preemptions = {sequence: sequence.preemptions for sequence in grants}
        device.in_flight.append(_FakeLaunch(grants, sampled, preemptions))

    def _dispatch(self, index: int, outcome: Outcome) -> None:
        """Also checks the replica's books, and poisons what it has freed."""
        self.cluster.dispatch(outcome, self.now)
        scheduler = self.cluster.schedulers[index]
        device = self._devices[index]
        everyone = [each for other in self.cluster.schedulers for each in other.record.sequences]
        here = [sequence for sequence in everyone if sequence.replica == index]
        transfers = [sequence.transfer for sequence in everyone if sequence.transfer]
        lent = [transfer.left_behind for transfer in transfers if transfer.source == index]
        invariants.check_books(scheduler, here, lent)

        written: list[int] = []
        for launched in device.in_flight:
            for sequence, grant in launched.grants.items():
                if sequence.preemptions == launched.preemptions[sequence]:
                    written += grant.blocks
        invariants.check_still_held(scheduler, written)
        device.model.poison(invariants.unreadable_blocks(scheduler))


def run_case(
    policy: Policy | Fleet,
    case: Case,
    steps: list[Step] | None = None,
    patience: int = PATIENCE_STEPS,
    *,
    shortcut: bool = False,
) -> CaseRun:
    """Every step takes 10 ms, and every transfer 15. Raises `BrokenInvariant` or `PolicyError`.

    Pass a list as `steps` to keep those that ran before a failure. With `shortcut`, requests go in
    lockstep as they do on the engine, and then have no grants in those steps.
    """
    if steps is None:
        steps = []
    rig = _Rig(Fleet.of(policy), case, steps, shortcut=shortcut)
    rig.run(patience)

    endings = sorted(rig.endings.elements())
    require(endings == list(range(len(case.jobs))), "each request gets one final event")
    for scheduler in rig.cluster.schedulers:
        invariants.check_nothing_is_held(scheduler)
    record = rig.cluster.record()
    for sequence in record.sequences:
        expected = expected_output(sequence.job)
        if sequence.status != "finished":
            expected = expected[: sequence.emitted]
        require(sequence.output_ids == expected, "output does not depend on the schedule")
        require(sequence.emitted == len(expected), "every output token is counted once")
    return CaseRun(record, steps)
