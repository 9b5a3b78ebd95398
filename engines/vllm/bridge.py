"""Keeps the core's books on vLLM's requests.

The core plans each step, and then follows what vLLM made of the plan. vLLM may give a request less
or preempt it, for reasons that the core does not know, such as an encoder's budget.
"""

import time
from collections import deque
from collections.abc import Collection
from itertools import count
from typing import Any, NamedTuple

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request, RequestStatus

from engines.vllm.costs import costs_of
from engines.vllm.idling import Idling
from engines.vllm.jobs import job_of
from engines.vllm.memory import VllmMemory, limits_of
from engines.vllm.options import Options
from research.clock import NEVER, to_ns
from research.core import Activity, Outcome, Sample, Scheduler, Sequence, Step
from research.errors import InputError

CUT_SHORT = (RequestStatus.FINISHED_ABORTED, RequestStatus.FINISHED_ERROR)


class Plan(NamedTuple):
    """A step as vLLM is shown it."""

    step: Step
    in_lockstep: Collection[Sequence]
    sequences: dict[str, Sequence]
    admitted: list[Request]

    def tokens_for(self, request: Request, wanted: int) -> int:
        """How many a request gets of the tokens that vLLM would give it."""
        sequence = self.sequences[request.request_id]
        if sequence in self.in_lockstep:
            return wanted
        grant = self.step.grants.get(sequence)
        if grant is None:
            return 0
        if grant.samples and request.status != RequestStatus.RUNNING:
            return wanted  # all of its prompt, however much of it vLLM finds in the cache
        return min(wanted, grant.tokens + grant.drafts)


class Bridge:
    def __init__(self, options: Options, vllm: Any) -> None:
        """`vllm` is vLLM's scheduler."""
        self._options = options
        self._vllm = vllm
        self._began_ns = time.monotonic_ns()
        self._orders = count()
        self._sequences: dict[str, Sequence] = {}  # by id, until vLLM is done with each
        self._requests: dict[Sequence, Request] = {}  # until the core is, which may be later
        self._compiling: dict[str, Request] = {}  # each joins the queue once it has its grammar
        self._completed: list[Sequence] = []  # in the step that is being committed
        self._ended: dict[Request, str] = {}  # by the core since the last plan, each with why
        self._planned: Step | None = None  # between `plan` and `follow`
        self._in_flight: deque[Step] = deque()
        self._idling = Idling()

        limits = limits_of(vllm)
        self._memory = VllmMemory(limits, vllm, self._requests)
        self._core = Scheduler(
            options.policy,
            limits,
            costs_of(options.profile, vllm.vllm_config),
            seed=options.seed,
            shortcut=True,
            memory=self._memory,
        )
        self._core.max_in_flight = NEVER  # vLLM decides when to plan
        self._core.record.keeps_sequences = False

    def close(self) -> None:
        """Gives back whatever was set aside in vLLM's pool."""
        self._memory.close()

    # Requests

    def add(self, request: Request) -> None:
        if request.resumable:
            raise InputError("a policy cannot schedule a request whose prompt is streamed")
        if _is_compiling(request):
            self._compiling[request.request_id] = request
            return
        now = self._now()
        front_end_ns = to_ns(max(time.time() - request.arrival_time, 0))
        job = job_of(request, now - front_end_ns, self._options.tiers, self._vllm.max_model_len)
        sequence = Sequence(job, next(self._orders), now, job.prompt_tokens)
        self._sequences[job.id] = sequence
        self._requests[sequence] = request
        self._idling.wake()
        self._note(self._core.add(sequence, now))

    def preempted(self, request: Request) -> None:
        """vLLM has freed a request's blocks, for reasons of its own or because the core did."""
        sequence = self._sequences[request.request_id]
        self._idling.wake()
        if sequence.status in ("running", "paused"):
            self._core.overrule.evict(sequence, self._planned or Step(self._now()))

    def ended(self, request: Request) -> None:
        """vLLM is done with a request: it has finished or failed, or its client has left."""
        self._compiling.pop(request.request_id, None)
        sequence = self._sequences.pop(request.request_id, None)
        if sequence is None:
            return
        self._idling.wake()
        # The core lets go later, but vLLM may count on a free pool at once, to reset its cache.
        self._memory.release(sequence)
        if request.status in CUT_SHORT:
            self._core.abort(sequence, self._now())
        else:
            self._completed.append(sequence)

    # Steps

    def plan(self) -> Plan:
        for request in list(self._compiling.values()):
            if not _is_compiling(request):
                self.add(self._compiling.pop(request.request_id))
        now = self._now()
        if now < self._idling.wake_ns:
            return Plan(Step(now), (), self._sequences, [])
        step = self._planned = self._core.plan(now)
        if self._vllm.scheduler_config.disable_chunked_mm_input:
            self._keep_images_whole(step)
        in_lockstep = self._core.overrule.in_lockstep
        admitted = [each for each in step.grants if each in self._memory.joining]
        self._memory.hand_over(step, decodes=len(in_lockstep))
        requests = [self._requests[sequence] for sequence in admitted]
        return Plan(step, in_lockstep, self._sequences, requests)

    def follow(self, output: SchedulerOutput) -> dict[Request, str]:
        """Makes the plan what vLLM made of it. Returns those whom the core rejected, with why."""
        step, self._planned = self._planned, None
        if step is None:
            return {}
        overrule = self._core.overrule
        is_paused = self._vllm.pause_state != PauseState.UNPAUSED
        chose_to_idle = not (step.grants or overrule.in_lockstep or is_paused)
        scheduled = output.num_scheduled_tokens

        for sequence in list(self._memory.joining):
            if sequence.job.id not in scheduled:
                overrule.evict(sequence, step)
        if len(scheduled) < len(step.grants) + len(overrule.in_lockstep):
            planned = [*step.grants, *overrule.in_lockstep]
            overrule.skip([each for each in planned if each.job.id not in scheduled], step)
        for sequence in step.grants:
            self._follow_grant(sequence, step, output)
        self._memory.take_stock(scheduled)

        outcome = self._core.confirm(step)
        if outcome.step is not None:
            self._in_flight.append(step)
        if self._in_flight or not self._core.requests:
            self._idling.reset()
        else:
            self._idling.count(outcome.wake_ns if chose_to_idle else NEVER, step.planned_ns)
        self._core.record.take_logs()  # nobody reads them, and a server may run for months
        self._note(outcome)
        ended, self._ended = self._ended, {}
        return {request: why for request, why in ended.items() if not request.is_finished()}

    def commit(self) -> None:
        """Ends the oldest step in flight, whose tokens vLLM has just handed out."""
        step = self._in_flight.popleft()
        # Those in lockstep have no grant, and get one token each.
        samples = {sequence: Sample(stopped=True) for sequence in self._completed}
        for sequence, grant in step.grants.items():
            request = self._requests.get(sequence)
            if grant.samples and request is not None and request.status not in CUT_SHORT:
                tokens = request.num_output_tokens - sequence.emitted
                samples[sequence] = Sample(tokens, stopped=request.is_finished())
        self._completed.clear()
        self._note(self._core.commit(self._now(), samples))

    def _keep_images_whole(self, step: Step) -> None:
        """Runs a chunk on to the end of an image that vLLM cannot split, and so would never run."""
        for sequence, grant in step.grants.items():
            end = grant.start + grant.tokens
            for feature in self._requests[sequence].mm_features:
                image = feature.mm_position
                if not grant.samples and image.offset < end < image.offset + image.length:
                    tokens = image.offset + image.length - grant.start
                    self._core.overrule.resize(sequence, step, grant.start, tokens)

    def _follow_grant(self, sequence: Sequence, step: Step, output: SchedulerOutput) -> None:
        grant = step.grants[sequence]
        id = sequence.job.id
        width = output.num_scheduled_tokens[id]
        grant.drafts = len(output.scheduled_spec_decode_tokens.get(id, ()))
        if grant.activity is Activity.DECODE and sequence not in self._memory.joining:
            return
        start = self._requests[sequence].num_computed_tokens - width
        self._core.overrule.resize(sequence, step, start, width - grant.drafts)

    def _note(self, outcome: Outcome) -> None:
        for sequence in outcome.ended:
            self._ended[self._requests.pop(sequence)] = sequence.reason

    def _now(self) -> int:
        return time.monotonic_ns() - self._began_ns


def _is_compiling(request: Request) -> bool:
    structured = request.structured_output_request
    return structured is not None and structured.grammar is None
