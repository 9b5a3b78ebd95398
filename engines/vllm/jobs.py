"""What a policy sees of one of vLLM's requests."""

from collections.abc import Mapping

from vllm.v1.request import Request

from research.workloads.job import Job, Tier


def job_of(request: Request, arrival_ns: int, tiers: Mapping[str, Tier], context: int) -> Job:
    """Clients choose what is in `vllm_xargs`, so no value there may raise."""
    extra = dict(request.sampling_params.extra_args or {})
    tenant = extra.pop("tenant", "")
    tier = extra.pop("tier", "default")
    session = extra.pop("session", "")
    turn = extra.pop("turn", 0)
    room = context - request.num_prompt_tokens
    cap = extra.pop("client_max_tokens", request.max_tokens)
    # For a client that sets no cap, vLLM fills in the rest of the context.
    is_capped = isinstance(cap, int) and 0 < cap < room
    return Job(
        id=request.request_id,
        prompt_tokens=request.num_prompt_tokens,
        output_tokens=max(min(request.max_tokens, room), 1),
        arrival_ns=arrival_ns,
        priority=request.priority,
        tenant=str(tenant),
        tier=tiers.get(str(tier), tiers["default"]),
        session=str(session),
        turn=turn if isinstance(turn, int) else 0,
        max_tokens=cap if is_capped else None,
        extra=extra,
    )
