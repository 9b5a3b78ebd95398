"""vLLM's scheduler, shown in each step only what a policy has granted.

vLLM's own `schedule` still allocates every block and builds what its workers get, so models,
parallelism and sampling stay as they are.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from vllm.logger import init_logger
from vllm.v1.core.sched import async_scheduler, scheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import FCFSRequestQueue
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.request import Request, RequestStatus

from engines.vllm.bridge import Bridge, Plan
from engines.vllm.checks import check_internals, check_policy, notices
from engines.vllm.options import Options

T = TypeVar("T")

QUEUES = ("waiting", "skipped_waiting")  # only some versions have the second

# vLLM prints only what is logged under its own name.
logger = init_logger("vllm.headway")


class Scheduler(scheduler.Scheduler):
    """Runs the policy that `--additional-config` names. See docs/vllm.md."""

    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> "Scheduler":
        if cls is Scheduler and vllm_config.scheduler_config.async_scheduling:
            return object.__new__(AsyncScheduler)
        return object.__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_internals(self, scheduler.Scheduler)
        options = Options.read(self.vllm_config.additional_config)
        check_policy(options, self)
        for notice in notices(options, self):
            logger.warning("Headway: %s", notice)
        self._bridge: Bridge | None = Bridge(options, self)
        self._plan: Plan | None = None  # while vLLM carries it out
        self._has_mamba_split = self.need_mamba_block_aligned_split
        self._rejected: dict[Request, str] = {}  # each with why, until its client is told
        logger.info("Headway: policy %s decides who runs", type(options.policy).__name__)

    # Each step

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        plan = self._tell(Bridge.plan)
        if plan is None:
            return super().schedule(*args, **kwargs)
        with self._showing(plan):
            output = super().schedule(*args, **kwargs)
        if rejected := self._tell(Bridge.follow, output):
            self._rejected |= rejected
            ids = [request.request_id for request in rejected]
            self.finish_requests(ids, RequestStatus.FINISHED_ERROR)
        return output

    def update_from_output(
        self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any
    ) -> dict[int, EngineCoreOutputs]:
        by_client = super().update_from_output(scheduler_output, *args, **kwargs)
        if scheduler_output.total_num_scheduled_tokens:
            self._tell(Bridge.commit)
        if not self._rejected:
            return by_client
        by_client = defaultdict(EngineCoreOutputs, by_client)
        for request, reason in self._rejected.items():
            by_client[request.client_index].outputs.append(_rejection(request, reason))
        self._rejected.clear()
        return dict(by_client)

    @contextmanager
    def _showing(self, plan: Plan) -> Iterator[None]:
        """Has vLLM see a queue of just the admitted, and ask how many tokens each request gets."""
        queues = [name for name in QUEUES if hasattr(self, name)]
        shown: dict[str, Any] = {name: FCFSRequestQueue() for name in queues}
        shown["waiting"].extend(plan.admitted)
        shown["need_mamba_block_aligned_split"] = True
        shown["scheduler_reserve_full_isl"] = False  # the planner has seen to that
        shown["_plan"] = plan
        hidden = {name: getattr(self, name) for name in shown}
        if plan.admitted:
            for name in queues:
                hidden[name].remove_requests(plan.admitted)

        self.__dict__.update(shown)
        yield
        self.__dict__.update(hidden)

        for name in queues:  # those whom vLLM has turned back or preempted
            self.waiting.prepend_requests(shown[name])

    def _mamba_block_aligned_split(self, request: Request, tokens: int, *hits: int) -> int:
        """Cuts a request's tokens to its grant. This is vLLM's only call that can do so for all."""
        granted = tokens if self._plan is None else self._plan.tokens_for(request, tokens)
        if not granted or not self._has_mamba_split:
            return granted
        # vLLM rounds such a model's chunks down to whole blocks, which must not leave nothing.
        if request.num_computed_tokens < request.num_tokens - 1:
            granted = min(tokens, max(granted, self.cache_config.block_size))
        return super()._mamba_block_aligned_split(request, granted, *hits)

    # What happens to a request

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        self._tell(Bridge.add, request)

    def _preempt_request(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super()._preempt_request(request, *args, **kwargs)
        self._tell(Bridge.preempted, request)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._tell(Bridge.ended, request)
        return super()._free_request(request, *args, **kwargs)

    def _tell(self, method: Callable[..., T], *args: Any) -> T | None:
        """Calls the bridge. If that ever fails, vLLM goes on alone: it has every request."""
        bridge = self._bridge
        if bridge is None:
            return None
        try:
            return method(bridge, *args)
        except Exception as error:
            logger.exception("Headway: %s. From here on, vLLM's own order decides who runs", error)
            self._bridge = None
            bridge.close()
            return None


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):
    """What `Scheduler` makes when vLLM schedules asynchronously."""


def _rejection(request: Request, reason: str) -> EngineCoreOutput:
    output = EngineCoreOutput(
        request_id=request.request_id,
        new_token_ids=[],
        finish_reason=request.get_finished_reason(),
        events=request.take_events(),
        trace_headers=request.trace_headers,
    )
    if hasattr(output, "error"):  # older versions answer 500, with no reason
        from vllm.outputs import RequestError

        output.error = RequestError(code="rejected", message=reason, retryable=True)
    return output
