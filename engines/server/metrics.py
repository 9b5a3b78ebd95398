"""What `/metrics` shows to Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from research.clock import NS_PER_S
from research.cluster.cluster import Cluster
from research.core.sequence import Sequence

BUCKETS_S = [scale * 10.0**power for power in range(-3, 3) for scale in (1, 2.5, 5)]


class Metrics:
    def __init__(self, cluster: Cluster) -> None:
        self.registry = registry = CollectorRegistry()
        self._cluster = cluster

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(
                f"headway_{name}_seconds", meaning, buckets=BUCKETS_S, registry=registry
            )

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"headway_{name}", meaning, ["replica"], registry=registry)

        self.ttft = histogram("ttft", "From arrival to the first token")
        self._e2e = histogram("e2e", "From arrival to the finish, of finished requests")
        self._requests = Counter(
            "headway_requests", "Requests that have ended", ["status"], registry=registry
        )
        self._tokens = Counter(
            "headway_tokens", "Tokens of requests that have ended", ["kind"], registry=registry
        )
        self._preemptions = Counter(
            "headway_preemptions", "Of requests that have ended", registry=registry
        )
        self._running = gauge("requests_running", "Requests with a seat")
        self._waiting = gauge("requests_waiting", "Requests without one")
        self._kv = gauge("kv_usage_ratio", "Share of the KV pool in use")

    def note(self, sequence: Sequence) -> None:
        """It has ended."""
        self._requests.labels(sequence.status).inc()
        self._preemptions.inc(sequence.preemptions)
        if sequence.scheduled_ns is not None:
            self._tokens.labels("prompt").inc(sequence.job.prompt_tokens)
            self._tokens.labels("cached").inc(sequence.cached_tokens)
            self._tokens.labels("output").inc(sequence.generated)
        if sequence.status == "finished" and sequence.ended_ns:
            self._e2e.observe((sequence.ended_ns - sequence.job.arrival_ns) / NS_PER_S)

    def refresh(self) -> None:
        for index, scheduler in enumerate(self._cluster.schedulers):
            roster = scheduler.roster
            self._running.labels(index).set(len(roster.running))
            self._waiting.labels(index).set(roster.backlog)
            self._kv.labels(index).set(1 - roster.kv.pool.free / roster.kv.pool.total)
