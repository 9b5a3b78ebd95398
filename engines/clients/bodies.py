"""The JSON that asks an OpenAI-compatible server for each of a workload's jobs."""

import math
from typing import Any

from engines.clients.prompts import Prompts, freshened
from engines.clients.texts import Texts, as_chat
from engines.settings import RemoteSettings
from research.workloads.job import Job

PRIORITY_LIMIT = 2**31  # vLLM takes a signed 32-bit integer
INTEGER_LIMIT = 2**63  # of a seed, and of a number in `vllm_xargs`


class Bodies:
    """Ask for each job's once, in the order in which they are sent."""

    def __init__(
        self, settings: RemoteSettings, jobs: list[Job], vocab: int, seed: int, texts: Texts | None
    ) -> None:
        self.route = "chat/completions" if settings.prompts == "chat" else "completions"
        self._settings = settings
        self._vocab = vocab
        self._texts = texts
        self._prompts = Prompts(jobs, vocab, seed)
        self._fresh_seed = seed if settings.fresh_prompts else None
        self._priorities = whole_priorities(jobs)
        self._own_texts: dict[str, str] = {}
        if texts:  # now, since tokenising would make the requests late
            own = [job for job in jobs if job.token_ids is not None]
            self._own_texts = {job.id: texts.own(job, self._fresh_seed) for job in own}

    def of(self, job: Job, model: str | None) -> dict[str, Any]:
        """Leaves out what the job does not need, since servers differ in what they accept."""
        sampling = job.sampling
        body: dict[str, Any] = {
            "model": model,
            **self._prompt_fields(job),
            "max_tokens": job.output_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
            "temperature": sampling.temperature,
            "priority": self._priorities[job.priority],  # SGLang ranks one without it last
        }
        if not job.stop_at_eos:
            body["ignore_eos"] = True
        if sampling.temperature > 0:
            seed = sampling.seed % INTEGER_LIMIT
            body.update(top_p=sampling.top_p, top_k=sampling.top_k, seed=seed)
        if sampling.stop:
            body["stop"] = sampling.stop
        if job.tenant:
            body["user"] = job.tenant
        body.update(self._settings.extra_body)
        if self._settings.policy_fields:
            body["vllm_xargs"] = policy_fields(job) | (body.get("vllm_xargs") or {})
        return {key: value for key, value in body.items() if value is not None}

    def _prompt_fields(self, job: Job) -> dict[str, Any]:
        if self._texts is None:
            return {"prompt": self._token_ids(job)}
        if job.token_ids is None:
            text = self._texts.made_up(self._prompts.of(job))
        else:
            text = self._own_texts.pop(job.id)
        if self._settings.prompts == "chat":
            return {"messages": as_chat(text)}
        return {"prompt": text}

    def _token_ids(self, job: Job) -> list[int]:
        if job.token_ids is not None and self._fresh_seed is not None:
            fresh = freshened(job.token_ids, range(self._vocab), self._fresh_seed)
            job = job.replace(token_ids=tuple(fresh))
        return self._prompts.of(job)


def whole_priorities(jobs: list[Job]) -> dict[float, int]:
    """Returns the integer to send for each priority: itself if all fit, and otherwise its rank."""
    priorities = sorted({job.priority for job in jobs})
    if all(each % 1 == 0 and abs(each) < PRIORITY_LIMIT for each in priorities):
        return {each: int(each) for each in priorities}
    return {each: rank for rank, each in enumerate(priorities)}


def policy_fields(job: Job) -> dict[str, str | int | float]:
    """Returns what a policy sees of a request and the API has no field for, as `vllm_xargs`."""
    fields = {
        **(job.extra or {}),
        "tenant": job.tenant,
        "session": job.session,
        "turn": job.turn,
        "tier": job.tier.name,
        # The request's own `max_tokens` is the true length, which a policy is not to see.
        "client_max_tokens": job.max_tokens or 0,
    }
    return {name: value for name, value in fields.items() if is_plain(value)}


def is_plain(value: object) -> bool:
    """Whether it is text or a number that `vllm_xargs` can carry."""
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, int):
        return abs(value) < INTEGER_LIMIT
    return isinstance(value, str)
