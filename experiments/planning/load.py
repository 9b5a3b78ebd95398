"""The traffic that a fleet is planned for: at any length, and as a part of the fleet sees it."""

import math
from dataclasses import replace
from functools import cached_property

from experiments.config import Setup
from experiments.planning.settling import most_requests
from research.clock import NS_PER_S
from research.workloads.client import Workload
from research.workloads.job import Job
from research.workloads.settings import Trace

LENGTH_SAMPLE = 10_000  # requests drawn to learn how long a synthetic one can be


class Load:
    """A synthetic workload at a constant pace is `endless`: it can be made as long as needed.

    A trace, a ramp or a burst is what it is, and is judged on all its requests.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self.given = setup.workload()
        traffic = setup.settings.traffic
        self.is_trace = isinstance(traffic, Trace)
        ramps = traffic.end_rate not in (None, traffic.rate)
        paced = traffic.rate is not None and traffic.arrivals != "all_at_once" and not ramps
        self.endless = not self.is_trace and (paced or traffic.concurrency is not None)
        self.most_requests = len(self.given.jobs)
        if self.endless:
            self.most_requests = max(self.most_requests, most_requests(setup))

    @property
    def description(self) -> str:
        return self.given.description + ("; lengthened as needed" if self.endless else "")

    @cached_property
    def longest_tokens(self) -> int:
        """The longest request that the model's context allows, with its output."""
        setup = self._setup
        jobs = self.given.jobs
        if self.endless and len(jobs) < LENGTH_SAMPLE:
            jobs = setup.workload(requests=LENGTH_SAMPLE).jobs
        context_tokens, _ = setup.settings.serving.context_limit(setup.shape)
        lengths = (job.prompt_tokens + job.output_tokens for job in jobs)
        return max((tokens for tokens in lengths if tokens <= context_tokens), default=1)

    @cached_property
    def may_share_prefixes(self) -> bool:
        """Whether requests say enough of their content for the prefix cache to hit."""
        has_content = any(job.hashes or job.token_ids for job in self.given.jobs)
        return has_content and self._setup.settings.serving.kv.prefix_cache

    @property
    def rate(self) -> float | None:
        """The mean pace of conversations, or None for a closed loop or a burst."""
        if self.given.concurrency:
            return None
        if self.endless:
            return self._setup.settings.traffic.rate
        starts_ns = [job.arrival_ns for job in self.given.jobs if job.follows is None]
        span_s = (max(starts_ns) - min(starts_ns)) / NS_PER_S
        return (len(starts_ns) - 1) / span_s if span_s else None

    def at_length(self, chosen: Setup, requests: int) -> Workload:
        """Returns what `run` would send under this setup, given that `workload.requests`."""
        return self.given if self.is_trace else chosen.workload(requests=requests)

    def one_replicas_share(self, replicas: int, requests: int) -> Workload:
        """Returns so many requests of an endless load, as one of these replicas gets them.

        Conversations are dealt to the replicas in turn.
        """
        traffic = self._setup.settings.traffic
        if traffic.concurrency:
            clients = math.ceil(traffic.concurrency / replicas)
            return self._setup.workload(requests=requests, concurrency=clients)
        assert traffic.rate, "an open loop without one is a burst"
        share = {"requests": requests, "rate": traffic.rate / replicas, "end_rate": None}
        if traffic.arrivals == "uniform" or replicas == 1:
            return self._setup.workload(**share)
        # Poisson gaps are gamma gaps of burstiness 1. A sum of them is gamma too, and more even.
        burstiness = traffic.burstiness if traffic.arrivals == "gamma" else 1.0
        burstiness /= math.sqrt(replicas)
        return self._setup.workload(**share, arrivals="gamma", burstiness=burstiness)

    def dealt(self, kept: int, replicas: int) -> Workload:
        """Returns what the first `kept` of these replicas get, when dealt conversations in turn."""
        given = self.given
        openers = [job for job in given.jobs if job.follows is None]
        openers.sort(key=lambda job: job.arrival_ns)
        ids = {job.id for turn, job in enumerate(openers) if turn % replicas < kept}
        jobs: list[Job] = []
        for job in given.jobs:
            if job.id in ids or job.follows in ids:
                ids.add(job.id)
                jobs.append(job)
        clients = given.concurrency and math.ceil(given.concurrency * kept / replicas)
        return replace(given, jobs=jobs, concurrency=clients)
