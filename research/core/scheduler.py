"""The loop that both backends drive: `schedule` a step, run it, `commit` it."""

from collections.abc import Mapping
from dataclasses import replace

from research.clock import NEVER, to_ns
from research.core.hooks import Hooks
from research.core.intake import Intake
from research.core.limits import Limits
from research.core.padded import PaddedPlanner
from research.core.planner import Planner
from research.core.roster import Roster
from research.core.sequence import Sequence
from research.core.step import Grant, Result, Step
from research.costs import Costs
from research.policy import Policy
from research.results.record import Activity
from research.settings import check_attributes
from research.views import Progress, Replica

ONE_TOKEN = Result()
PREFILL, DECODE, RECOMPUTE, PADDING = map(
    int, Activity
)  # plain numbers are quicker to log and compare
MAX_FRUITLESS_PLANS = 100_000  # plans that idle or preempt, with no token or arrival between them


class Scheduler:
    """Times are integer nanoseconds. `lockstep` turns on the shortcut of `lockstep.py`."""

    def __init__(
        self, policy: Policy, limits: Limits, costs: Costs, *, lockstep: bool = False
    ) -> None:
        check_attributes(policy, "policy")
        if policy.padded:
            limits = replace(limits, prefix_cache=False, draft_tokens=0)
        self.hooks = Hooks(policy)
        self.roster = Roster(self.hooks, limits, costs)
        self.record = self.roster.record
        self.intake = Intake(self.roster)
        self._planner = (PaddedPlanner if policy.padded else Planner)(self.roster)
        self._lockstep = lockstep and not (
            policy.padded or limits.draft_tokens or "on_step" in self.hooks.own
        )
        self._horizon: int | None = None  # when planning ahead: the start of the step before
        self._fruitless_plans = 0
        policy.replica = Replica(self.roster)
        self.hooks.call("start")
        self._rerank_ns = NEVER if policy.rerank_every_s is None else 0

    def add(self, sequence: Sequence, now: int, frontend_ns: int = 0) -> None:
        self._fruitless_plans = 0
        self.intake.add(sequence, now, frontend_ns)

    def abort(self, request_id: str, now: int) -> None:
        self.intake.abort(request_id, now)

    def schedule(self, now: int) -> Step | None:
        """The next step, or None if there is nothing to do before a message comes or `wake_ns`."""
        self.intake.settle(now, now if self._horizon is None else self._horizon)
        if now >= self._rerank_ns:
            period = to_ns(self.hooks.policy.rerank_every_s or 0)
            self._rerank_ns = (now // period + 1) * period
            self.roster.rerank(now)

        step, lockstep = Step(now), self.roster.lockstep
        self._planner.plan(step)
        if not (step.grants or lockstep.members):
            self._try_again(step)
            if not (step.grants or step.copies):
                self._horizon = None
                # Those preempted cannot return in the same step, and may be all that is in the queue's way.
                return self.schedule(now) if step.preempted else None
        step.measure(len(lockstep.members), *lockstep.contexts())
        if step.preempted:
            self._count_fruitless_plan()
        elif not (
            step.grants or step.copies or self.hooks.has_a_say(len(self.roster.queue.waiting))
        ):
            step.max_repeats = lockstep.max_repeats()
        if self.hooks.policy.plan_ahead:
            self._horizon = now
        return step

    def next_timer_ns(self) -> int:
        """A step must not repeat past this time."""
        return min(self._rerank_ns, self.intake.next_timeout_ns(), self.intake.next_arrival_ns())

    def wake_ns(self, now: int) -> int:
        """After `schedule` gave None: when to call it again, if no message comes first."""
        roster, wake = (
            self.roster,
            min(self.intake.next_timeout_ns(), self.intake.next_arrival_ns()),
        )
        if not (roster.queue.waiting or roster.running):
            return wake
        self._count_fruitless_plan()
        wake = min(wake, self.hooks.wake_ns(now))
        in_transfer = roster.handoffs.lent or roster.handoffs.receiving
        if wake == NEVER and not (roster.expects_arrivals or roster.ended or in_transfer):
            self.hooks.fail(
                f"it left {len(roster.queue.waiting) + len(roster.running)} requests stranded. With work present and "
                "no more arrivals, a step must run something or wake_at() must give a time"
            )
        return wake

    def repeat(self, end_ns: list[int]) -> None:
        """The step in flight ran to each of these times, `max_repeats` of them at most, and is running once more."""
        self.record.repeats(end_ns, self.roster.lockstep.grow_through(len(end_ns)))
        if self._horizon is not None:
            self._horizon = end_ns[-1]

    def commit(
        self, step: Step, now: int, results: Mapping[Sequence, Result] | None = None
    ) -> None:
        """The step has ended. A sampling row with no entry in `results` yielded one token."""
        roster, lockstep, pool = self.roster, self.roster.lockstep, self.roster.kv.pool
        self.record.step(
            step,
            now,
            pool.total - pool.free,
            len(roster.running),
            len(roster.queue.waiting),
            len(lockstep.members),
        )
        if step.shape.logits:
            self._fruitless_plans = 0

        done = lockstep.pop_finished()
        progress, leaving = [], []
        for sequence, grant in step.grants.items():
            emitted = self._advance(
                sequence, grant, results.get(sequence, ONE_TOKEN) if results else ONE_TOKEN
            )
            if "on_step" in self.hooks.own:
                progress.append(Progress(sequence.view, grant.tokens + grant.drafts, emitted))
            if emitted and sequence.complete:
                done.append(sequence)
            elif emitted and roster.limits.hands_off:
                leaving.append(sequence)
            elif emitted and self._lockstep and lockstep.join(sequence):
                del roster.stepwise[sequence]
        if progress:
            self.hooks.on_step(progress, step.start_ns, now)
        for sequence in leaving:
            if sequence.cancelled_ns is None:
                roster.handoffs.send_off(sequence, now)
        if done:
            done.sort(key=lambda sequence: sequence.order)
            for sequence in self._planner.ready_to_end(done):
                roster.end(sequence, "finished", now)

    def fail_all(self, reason: str, now: int) -> None:
        """For a backend that cannot go on. No step may be in flight."""
        self.hooks.own.clear()  # the policy may be what failed
        roster, arriving = self.roster, [sequence for _, sequence in self.roster.arriving]
        roster.arriving.clear()
        for sequence in (
            *roster.running,
            *roster.queue.waiting,
            *roster.handoffs.receiving,
            *arriving,
        ):
            roster.end(sequence, "failed", now, reason)

    def _try_again(self, step: Step) -> None:
        """Before idling: those who were to run may be preempted, in transfer, or too new for a plan made ahead."""
        seen, pulls, now = 0, self.roster.handoffs.pulls, step.start_ns
        while not step.grants and (
            len(step.preempted) + len(pulls) > seen or self.intake.next_arrival_ns() <= now
        ):
            seen = len(step.preempted) + len(pulls)
            self.intake.settle(now, now)
            self._planner.plan(step)

    def _advance(self, sequence: Sequence, grant: Grant, result: Result) -> int:
        """Moves a sequence's books on by one grant. Returns how many tokens it emitted."""
        if sequence.decoding:
            activity = DECODE if grant.tokens else PADDING
        else:
            activity = RECOMPUTE if grant.start < sequence.lost_upto else PREFILL
        emitted = 0
        if grant.samples:
            emitted = result.tokens
            sequence.known += emitted
            sequence.computed = (
                sequence.known - 1
            )  # accepted drafts have their KV; the rest are rolled back
            sequence.complete = result.stopped or not sequence.remaining
        else:
            sequence.computed += grant.tokens
        if self.roster.limits.draft_tokens:
            self.roster.kv.trim(sequence, max(sequence.computed, sequence.reserved))
        if activity != DECODE:
            self.roster.kv.publish(sequence)
        self.record.ran(
            sequence, activity, self.record.steps - 1, 1, grant.tokens + grant.drafts, emitted
        )
        return emitted

    def _count_fruitless_plan(self) -> None:
        self._fruitless_plans += 1
        if self._fruitless_plans > MAX_FRUITLESS_PLANS:
            self.hooks.fail(
                f"it idled or preempted {MAX_FRUITLESS_PLANS:,} times in a row without yielding a token"
            )
