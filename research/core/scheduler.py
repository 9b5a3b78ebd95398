"""The loop that every backend drives: `schedule` a step, run it, `commit` it.

    while there is work:
        while fewer than `max_in_flight` steps are in flight, and there is one to plan:
            launch(scheduler.schedule(now).step)
        scheduler.commit(now, collect the oldest step)

`schedule` advances each request as though the step had run, and counts the token that it will
sample as a placeholder. So under `plan_ahead` a second step can be planned while the first runs.
`commit` fills the placeholders in. Both return an `Outcome`, which is all that a backend needs.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from research.clock import NEVER, Stopwatch, stopped, to_ns
from research.core.batch import RunningBatch, by_admission
from research.core.hooks import Hooks
from research.core.intake import Intake
from research.core.lifecycle import Lifecycle
from research.core.limits import Limits
from research.core.memory.interface import Memory
from research.core.memory.paged import PagedMemory
from research.core.overruling import Overruling
from research.core.padded import PaddedPlanner
from research.core.planner import Planner
from research.core.record import Record
from research.core.replica_view import ReplicaView
from research.core.request_costs import RequestCosts
from research.core.sequence import Sequence, Transfer, sequence_of
from research.core.shortcut.lockstep import Lockstep
from research.core.shortcut.repeats import Repeats
from research.core.shortcut.watched import WatchedRepeats
from research.core.step import Grant, Outcome, Sample, Step
from research.core.watchdog import Watchdog
from research.costs import Costs
from research.policy import Policy
from research.settings import check_attributes
from research.views import Request

ONE_TOKEN = Sample()
NO_SAMPLES: Mapping[Sequence, Sample] = {}


class Load(NamedTuple):
    """How busy a replica is."""

    running: int
    waiting: int  # in the queue or on their way to it
    free_kv_tokens: int
    total_kv_tokens: int


class Scheduler:
    """Schedules one replica. Times are integer nanoseconds, and never go back between calls.

    `stopwatch` times the policy's hooks, and has no effect on a decision.
    `shortcut` turns on `shortcut/`: requests that only decode then get no grants.
    `memory` keeps the KV in place of our paged pool, for a backend that has one of its own.
    """

    def __init__(
        self,
        policy: Policy,
        limits: Limits,
        costs: Costs,
        *,
        seed: int = 0,
        stopwatch: Stopwatch = stopped,
        shortcut: bool = False,
        memory: Memory | None = None,
    ) -> None:
        check_attributes(policy, "policy")
        limits = _limits_under(policy, limits)
        self.limits = limits
        self.record = Record()
        self._hooks = Hooks(policy, self.record, stopwatch)
        self._memory = memory or PagedMemory(limits)
        self._batch = RunningBatch(policy)
        self._lockstep = Lockstep(self._batch, self._memory, self.record)
        self._repeats = Repeats(self._batch, self._memory, self._lockstep, self.record)
        self._lifecycle = Lifecycle(
            hooks=self._hooks,
            limits=limits,
            costs=RequestCosts(costs, limits),
            memory=self._memory,
            batch=self._batch,
            lockstep=self._lockstep,
            record=self.record,
        )
        self._intake = Intake(self._lifecycle)
        self._watchdog = Watchdog(self._lifecycle, self._intake)
        self.overrule = Overruling(self._lifecycle, self._lockstep)
        planner = PaddedPlanner if policy.padded else Planner
        self._planner = planner(self._lifecycle, self._lockstep)

        policy.replica = ReplicaView(self._lifecycle, self._intake, self._planner, seed)
        self._hooks.start()
        self._watched = WatchedRepeats(
            self._lifecycle, self._planner, self._lockstep, self._repeats
        )

        # Where a step's drafts start depends on how many of the last step's were accepted.
        self.max_in_flight = 2 if policy.plan_ahead and not limits.draft_tokens else 1
        visits_everyone = policy.padded or limits.draft_tokens
        self._shortcut = shortcut and not visits_everyone
        self._rerank_ns = NEVER if policy.rerank_every_s is None else 0

    # Messages. They may come at any time, and take effect in the next `schedule`.

    def add(self, sequence: Sequence, now: int, frontend_ns: int = 0) -> Outcome:
        """Takes a new or handed-off request. A new one reaches the queue after `frontend_ns`.

        The outcome has it as ended if it is rejected, and otherwise says when to schedule.
        """
        self._watchdog.fruitless_plans = 0
        if sequence.transfer:
            self._intake.add_handed_off(sequence, now)
        else:
            self._intake.add(sequence, now, frontend_ns)
        outcome = self._take_outcome()
        outcome.wake_ns = self._intake.next_due_ns()
        return outcome

    def abort(self, sequence: Sequence, now: int) -> None:
        """Cancels a request. It will end as "aborted", unless a step finishes it first."""
        self._intake.abort(sequence, now)

    def expect_arrivals(self, expected: bool) -> None:
        """False says that nothing more will arrive unless a request ends."""
        self._intake.expects_arrivals = expected

    def land(self, transfer: Transfer, now: int, failure: str = "") -> None:
        """On a transfer's target: it is over. `failure` says why, if the KV was lost."""
        self._intake.land(transfer.sequence, now, failure)

    def take_back(self, transfer: Transfer) -> None:
        """On a transfer's source: its blocks are no longer needed."""
        self._lifecycle.take_back(transfer)

    # The step pipeline

    def schedule(self, now: int) -> Outcome:
        """Plans the next step. Call it only with fewer than `max_in_flight` steps in flight.

        The backend must launch the step, and `commit` it when it has run.
        If the outcome has no step, there is none to plan before the next `commit`; or, with no
        step in flight, before a message comes or its `wake_ns`.
        """
        return self.confirm(self.plan(now))

    def plan(self, now: int) -> Step:
        """The first half of `schedule`, for a backend that may `overrule` the step."""
        assert len(self._batch.in_flight) < self.max_in_flight
        lifecycle = self._lifecycle
        hooks = self._hooks
        lifecycle.now = now
        if now >= self._intake.due_ns:
            self._intake.settle(now)
        if now >= self._rerank_ns:
            self._rerank(now)

        step = Step(now)
        moves_before = lifecycle.moves
        hooks.answers.clear()
        if "shed" in hooks.own:
            lifecycle.shed(now)
        if "retain" in hooks.own:
            self._memory.pool.end_retentions(now)
        self._planner.plan(step)
        if self._memory.copies:
            step.copies = self._memory.copies.copy()
            self._memory.copies.clear()

        if hooks.watch_every_step or ("chunk" in hooks.own and step.grants):
            step.watched = True
        elif hooks.answers:
            step.repeatable = False  # the policy may answer otherwise next time
        if lifecycle.moves != moves_before:
            self._note_moves(step)
        return step

    def confirm(self, step: Step) -> Outcome:
        """The second half: puts the step in flight, unless it is empty."""
        outcome = self._take_outcome()
        if step.grants or self._lockstep.members or step.copies:
            self._advance(step)
            outcome.step = step
        elif not self._batch.in_flight:
            now = step.planned_ns
            if step.moved or outcome.ended:
                outcome.wake_ns = now  # whoever has left may have been all that was in the way
            else:
                outcome.wake_ns = self._watchdog.idle_until_ns(now)
        return outcome

    def commit(self, now: int, samples: Mapping[Sequence, Sample] = NO_SAMPLES) -> Outcome:
        """Ends the oldest step in flight.

        A request that samples in it and is not in `samples` yielded one token, and goes on.
        """
        for sequence, sample in samples.items():
            if sample.stopped:
                self._lockstep.discard(sequence)
        step = self._batch.in_flight.popleft()
        self._lifecycle.now = now
        if step.shape.logits:
            self._watchdog.fruitless_plans = 0

        leaving = self._commit_grants(step, samples) if step.grants else ()
        self.record.log_step(step, now)
        for sequence in step.deferred_frees:
            self._memory.release(sequence)
        if step.watched:
            self._watched.report(step, now)
        if leaving:
            self._let_go(leaving, now)
        if self.max_in_flight > 1:
            self._start_next(now)
        return self._take_outcome()

    def fail_all(self, reason: str, now: int) -> Outcome:
        """Ends every request, for a backend that cannot go on. Steps in flight are abandoned."""
        self._hooks.own.clear()  # the policy may be what failed
        self._intake.end_cancelled(now)
        for sequence in list(self._lifecycle.present):
            self._lifecycle.end(sequence, "failed", now, reason)
        while self._batch.in_flight:
            for sequence in self._batch.in_flight.popleft().deferred_frees:
                self._memory.release(sequence)
        return self._take_outcome()

    # The shortcut

    def decodes_in_lockstep(self) -> dict[Sequence, int]:
        """Who decodes in the step just planned without a grant, and at which position.

        A backend that computes tokens calls this as it launches the step. The token that each of
        them computes is the one that it sampled in the step before.
        """
        return self._lockstep.positions(self._batch.in_flight[-1])

    def update_books(self) -> None:
        """Brings the sequences and the record up to date with the steps committed so far."""
        self._lockstep.dissolve(self._batch.running)

    def max_repeats(self) -> int:
        """How many times the oldest step in flight can `repeat`, if no message comes."""
        in_flight = self._batch.in_flight
        step = in_flight[0]
        if not (self._shortcut and step.repeatable and len(in_flight) == self.max_in_flight):
            return 0
        return self._watched.limit() if step.watched else self._repeats.limit()

    def next_timer_ns(self) -> int:
        """A step that ends at or after this time must be committed, not repeated."""
        timer_ns = self._intake.due_ns
        if self._rerank_ns < timer_ns:
            timer_ns = self._rerank_ns
        if "retain" in self._hooks.own:
            return min(timer_ns, self._memory.pool.retention_end_ns)
        return timer_ns

    def repeat(self, end_ns: list[int]) -> int:
        """Does what a `commit` and a `schedule` would have done at each of these times.

        A `watched` step's repeats call the policy, so nothing else may have happened since they
        ended. Returns how many it did. If that is not all, the policy wants another step at the
        next of them, and the backend must `commit` and `schedule` at once.
        """
        if self._batch.in_flight[0].watched:
            return self._watched.run(end_ns)
        self._repeats.run(end_ns)
        return len(end_ns)

    # For routers and metrics

    @property
    def requests(self) -> int:
        """How many have been sent here, and have not ended or been handed off."""
        return len(self._lifecycle.present)

    @property
    def hooks_ns(self) -> int:
        """The real time that the policy's hooks have taken so far."""
        return self._hooks.spent_ns

    @property
    def steps_in_flight(self) -> int:
        return len(self._batch.in_flight)

    def load(self) -> Load:
        return Load(
            running=len(self._batch.running),
            waiting=self._intake.backlog,
            free_kv_tokens=self._memory.free_tokens,
            total_kv_tokens=self.limits.kv_tokens,
        )

    def cached_tokens(self, request: Request) -> int:
        """How much of a request that is not yet here the prefix cache holds."""
        return self._memory.cached_prefix(sequence_of(request)).tokens

    # Planning

    def _advance(self, step: Step) -> None:
        """Puts a step in flight, and moves its requests on as though it had run."""
        batch = self._batch
        lockstep = self._lockstep
        lockstep.measure(step)
        step.running = len(batch.running)
        step.waiting = len(self._lifecycle.queue.waiting)
        step.kv_blocks = self.limits.blocks - self._memory.pool.free // self.limits.block_bytes
        if not batch.in_flight:
            step.start_ns = step.planned_ns
        batch.in_flight.append(step)

        for sequence, grant in step.grants.items():
            sequence.computed += grant.tokens
            if sequence.window_blocks:
                self._memory.slide(sequence)
            if not grant.samples:
                continue
            step.repeatable = False
            sequence.known += 1
            sequence.placeholders += 1
            if self.limits.hands_off or sequence.known == sequence.length:
                del batch.runnable[sequence]  # this is its last step here
            elif self._shortcut:
                lockstep.join(sequence)
        lockstep.advance()

    def _rerank(self, now: int) -> None:
        period_ns = to_ns(self._hooks.policy.rerank_every_s or 0)
        if not period_ns:  # a hook has turned it off
            self._rerank_ns = NEVER
            return
        self._rerank_ns = (now // period_ns + 1) * period_ns
        self._lifecycle.rerank_all(now)

    def _note_moves(self, step: Step) -> None:
        step.moved = True
        # Only admissions are harmless to repeats, and one planned ahead needs a commit to log it.
        if step.preempted or step.copies or self.max_in_flight > 1:
            step.repeatable = False
        if step.preempted:
            self._watchdog.count_preempting_plan()

    # Committing

    def _commit_grants(self, step: Step, samples: Mapping[Sequence, Sample]) -> list[Sequence]:
        """Returns those who have now done all that they will on this replica."""
        record = self.record
        leaving = []
        for sequence, grant in step.grants.items():
            if sequence.ended_ns is not None:
                continue  # its grant was wasted
            if grant.samples and not sequence.complete:
                self._fill_in(sequence, grant, samples.get(sequence, ONE_TOKEN), step)
                if sequence.complete or self.limits.hands_off:
                    leaving.append(sequence)
            tokens = grant.tokens + grant.drafts
            record.log_span(sequence, grant.activity, record.steps, 1, tokens, grant.emitted)
        return leaving

    def _fill_in(self, sequence: Sequence, grant: Grant, sample: Sample, step: Step) -> None:
        """Replaces a grant's placeholder with what was sampled."""
        grant.emitted = sample.tokens
        sequence.placeholders -= 1
        if grant.drafts or sample.tokens != 1:
            self._settle_drafts(sequence, grant, sample, step)
        if sample.stopped:
            sequence.drop_placeholders()
            sequence.complete = True
        elif sequence.known == sequence.length and not sequence.placeholders:
            sequence.complete = True

    def _settle_drafts(self, sequence: Sequence, grant: Grant, sample: Sample, step: Step) -> None:
        """Accepted drafts have their KV. The slots of the others are given back."""
        accepted = sample.tokens - 1
        sequence.known += accepted
        if not sequence.computed:
            return  # it has been evicted since
        sequence.computed += accepted
        self._memory.trim(sequence, max(sequence.computed, sequence.reserved))
        grant.drafts -= sample.untried_drafts
        step.decode_tokens -= sample.untried_drafts

    def _let_go(self, leaving: list[Sequence], now: int) -> None:
        """Finishes those that are complete, and hands the others off to a decode replica."""
        complete = []
        for sequence in leaving:
            if sequence.complete:
                complete.append(sequence)
            # One that was preempted while its token was in flight first has to run here again.
            elif sequence.status == "running" and sequence.cancelled_ns is None:
                self._lifecycle.hand_off(sequence, now)
        # The order in which they free their blocks is the order of eviction.
        complete.sort(key=by_admission)
        for sequence in self._planner.ready_to_end(complete):
            self._lifecycle.end(sequence, "finished", now)

    def _start_next(self, now: int) -> None:
        """What was planned ahead takes effect now, without those who have just finished."""
        self._lifecycle.log_moves(now)
        for step in self._batch.in_flight:
            step.start_ns = now
            step.running = len(self._batch.running)

    def _take_outcome(self) -> Outcome:
        outcome = self._lifecycle.outcome
        self._lifecycle.outcome = Outcome()
        return outcome


def _limits_under(policy: Policy, limits: Limits) -> Limits:
    """A replica's limits, without what its policy rules out."""
    limits = replace(limits, layout=limits.layout.in_lowest_terms())
    if policy.padded:
        limits = replace(limits, prefix_cache=False, draft_tokens=0)
    elif policy.chunk_prefill:
        limits = replace(limits, chunk_tokens=policy.token_budget)
    if not limits.prefix_cache:
        limits = replace(limits, host_cache_blocks=0)
    return limits
