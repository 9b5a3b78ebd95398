"""Replicas behind a router, with hand-offs from a prefill pool to a decode pool. One replica is a cluster too.

Like the scheduler it has no clock. A backend gives each replica an actor, and tells the cluster what happened.
"""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, Protocol

from research.clock import NS_PER_S
from research.cluster.router import Destination, Router
from research.core.handoff import Transfer
from research.core.limits import Limits
from research.core.scheduler import Scheduler
from research.core.sequence import Sequence
from research.costs import Costs
from research.errors import InputError, PolicyError
from research.policy import Policy
from research.results.record import Record
from research.settings import check_attributes
from research.workloads.job import Job


@dataclass(frozen=True)
class Fleet:
    """Who runs what. Replicas are numbered from 0, the prefill pool first."""

    policies: list[Policy]  # one for each replica
    prefill_replicas: int = 0
    router: Router | None = None  # each pool gets a copy; a pool of one replica needs none
    seed: int = 0

    @classmethod
    def of(cls, given: "Policy | Fleet") -> "Fleet":
        return given if isinstance(given, Fleet) else cls([given])


class Backend(Protocol):
    def frontend_ns(self, job: Job) -> int:
        """From when a request is routed until its replica's scheduler has it."""

    def wake(self, replica: int, at_ns: int = 0) -> None:
        """It has a message, so it must schedule as soon as it can from that time on."""

    def abandon(self, error: Exception) -> None:
        """The run cannot go on. It may raise the error, or stop every replica."""

    def move(self, transfer: Transfer) -> None:
        """Starts to copy the KV. Call `Cluster.land` when that is over."""

    def catch_up(self, replica: int) -> None:
        """Commits any steps that have ended unnoticed: a router is about to look."""


class Cluster:
    def __init__(
        self,
        fleet: Fleet,
        limits: Limits,
        costs: Costs,
        backend: Backend,
        *,
        lockstep: bool = False,
    ) -> None:
        split = fleet.prefill_replicas
        if split and any(policy.padded for policy in fleet.policies):
            raise InputError(
                "cluster.prefill_replicas cannot apply to padded batches, which start and end together"
            )
        self.schedulers = [
            Scheduler(policy, replace(limits, hands_off=index < split), costs, lockstep=lockstep)
            for index, policy in enumerate(fleet.policies)
        ]
        self.disaggregated = split > 0
        self.ended: list[Sequence] = []  # for the backend to take
        self._backend = backend
        views = [
            Destination(n, each, partial(backend.catch_up, n))
            for n, each in enumerate(self.schedulers)
        ]
        self._pools = [
            Pool(members, fleet) for members in (views[:split], views[split:]) if members
        ]
        self._dead: dict[int, str] = {}
        self._open: dict[str, Sequence] = {}
        self._orders = count()
        self._expects_arrivals = True
        self._occupied: dict[int, None] = {}  # replicas that may have requests

    @property
    def outage(self) -> str:
        """Why no request can be served any more, or ""."""
        return next(
            (self._dead[pool.members[0].index] for pool in self._pools if not pool.alive), ""
        )

    def add(self, job: Job, now: int) -> Sequence:
        if job.id in self._open:
            raise InputError(f"request id {job.id!r} is already in use")
        sequence = self._open[job.id] = Sequence(job, next(self._orders), now, job.prompt_tokens)
        self._send(sequence, self._pools[0], now)
        return sequence

    def abort(self, request_id: str, now: int) -> None:
        """Does nothing if the request has ended. The id is free again at once."""
        if sequence := self._open.pop(request_id, None):
            self.schedulers[sequence.replica].abort(request_id, now)
            self._backend.wake(sequence.replica)

    def expect_arrivals(self, expected: bool) -> None:
        """False says that nothing more will arrive unless a request ends, so no policy should wait for company."""
        if expected == self._expects_arrivals:
            return
        self._expects_arrivals = expected
        self._occupied = {
            index: None for index in self._occupied if self.schedulers[index].roster.by_id
        }
        for index in self._occupied:
            roster = self.schedulers[index].roster
            roster.expects_arrivals = expected
            if not (expected or roster.lockstep.members):
                self._backend.wake(index)

    def collect(self, replica: int, now: int) -> None:
        """Takes what a replica's last `schedule` or `commit` left: endings, hand-offs and transfers to start."""
        roster = self.schedulers[replica].roster
        while roster.handoffs.outgoing:
            self._send(roster.handoffs.outgoing.pop(0), self._pools[1], now)
        while roster.handoffs.pulls:
            transfer = roster.handoffs.pulls.pop(0)
            transfer.target = replica
            if transfer.source in self._dead or replica in self._dead:
                self.land(transfer, now, self._dead.get(transfer.source) or self._dead[replica])
            else:
                self._backend.move(transfer)
        for sequence in roster.ended:
            if self._open.get(sequence.job.id) is sequence:
                del self._open[sequence.job.id]
            if sequence.transfer:
                self._release(sequence.transfer)
        self.ended += roster.ended
        roster.ended.clear()

    def take_ended(self) -> list[Sequence]:
        ended, self.ended = self.ended, []
        return ended

    def land(self, transfer: Transfer, now: int, failure: str = "") -> None:
        if transfer.sequence.ended_ns is None:
            self._release(transfer)
            self.schedulers[transfer.target].intake.land(transfer.sequence, now, failure)
            self._backend.wake(transfer.target)

    def fail(self, replica: int, reason: str, now: int) -> None:
        """Fails a replica's requests and routes no more to it. It may have no step in flight."""
        self._dead.setdefault(replica, reason)
        for pool in self._pools:
            pool.drop(self._dead)
        self.schedulers[replica].fail_all(self._dead[replica], now)
        self.collect(replica, now)

    def record(self) -> Record:
        """Call it once, at the end."""
        return Record.merge([scheduler.record for scheduler in self.schedulers])

    def _send(self, sequence: Sequence, pool: "Pool", now: int) -> None:
        try:
            index = pool.route(sequence, now)
        except PolicyError as error:
            self._backend.abandon(error)
            index = pool.members[0].index  # to fail there with everyone else
        sequence.replica, scheduler = index, self.schedulers[index]
        scheduler.roster.expects_arrivals, self._occupied[index] = self._expects_arrivals, None
        scheduler.add(sequence, now, self._backend.frontend_ns(sequence.job))
        if index in self._dead:
            self.fail(index, "", now)
        elif sequence.ended_ns is not None:  # a rejection is answered at once
            self.collect(index, now)
        else:
            self._backend.wake(index, min(sequence.received_ns, scheduler.intake.next_timeout_ns()))

    def _release(self, transfer: Transfer) -> None:
        transfer.sequence.transfer = None
        self.schedulers[transfer.source].roster.handoffs.release(transfer)
        self._backend.wake(transfer.source)


class Pool:
    """Replicas that do the same job, and their router. It checks the router's answers."""

    def __init__(self, members: list[Destination], fleet: Fleet) -> None:
        self.members = self.alive = members
        self._router = deepcopy(fleet.router)
        if len(members) > 1:
            check_attributes(self._router, "cluster.router")
            self._call("start", fleet.seed)

    def drop(self, dead: Collection[int]) -> None:
        self.alive = [member for member in self.members if member.index not in dead]

    def route(self, sequence: Sequence, now: int) -> int:
        if len(self.alive) < 2:
            return (self.alive or self.members)[0].index
        answer = self._call("route", sequence.view, self.alive.copy(), now / NS_PER_S)
        if not isinstance(answer, Destination) or answer not in self.alive:
            name = type(self._router).__name__
            raise PolicyError(
                f"router {name}: route() must return one of the replicas, not {answer!r}"
            )
        return answer.index

    def _call(self, hook: str, *args: Any) -> Any:
        try:
            return getattr(self._router, hook)(*args)
        except Exception as error:
            raise PolicyError.raised(
                f"router {type(self._router).__name__}", hook, error
            ) from error
