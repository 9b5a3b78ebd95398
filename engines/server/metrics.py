"""What `/metrics` shows to Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from engines.server.link import Ended
from research.clock import NS_PER_S
from research.core import Load

BUCKETS_S = [scale * 10.0**power for power in range(-3, 3) for scale in (1, 2.5, 5)]


class Metrics:
    """The server's counters, histograms and gauges, in a `registry` of their own."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"headway_{name}", meaning, labels, registry=self.registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"headway_{name}", meaning, buckets=BUCKETS_S, registry=self.registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"headway_{name}", meaning, ["replica"], registry=self.registry)

        self._ttft = histogram("ttft_seconds", "From arrival to the first token")
        self._e2e = histogram("e2e_seconds", "From arrival to the finish, of finished requests")
        self._requests = counter("requests", "Requests that have ended", "status")
        self._tokens = counter("tokens", "Tokens of requests that have ended", "kind")
        self._preemptions = counter("preemptions", "Of requests that have ended")
        self._running = gauge("requests_running", "Requests with a seat")
        self._waiting = gauge("requests_waiting", "Requests without one")
        self._kv = gauge("kv_usage_ratio", "Share of the KV pool in use")

    def count_first_token(self, ttft_ns: int) -> None:
        self._ttft.observe(ttft_ns / NS_PER_S)

    def count_ended(self, ended: Ended) -> None:
        """Adds a request to the totals. Call it once for each, whichever way it has ended."""
        self._requests.labels(ended.status).inc()
        self._preemptions.inc(ended.preemptions)
        if ended.was_scheduled:
            self._tokens.labels("prompt").inc(ended.prompt_tokens)
            self._tokens.labels("cached").inc(ended.cached_tokens)
            self._tokens.labels("output").inc(ended.output_tokens)
        if ended.status == "finished":
            self._e2e.observe(ended.e2e_ns / NS_PER_S)

    def set_gauges(self, loads: list[Load]) -> None:
        """Takes each replica's present load. Call it before every scrape."""
        for index, load in enumerate(loads):
            self._running.labels(index).set(load.running)
            self._waiting.labels(index).set(load.waiting)
            self._kv.labels(index).set(1 - load.free_kv_tokens / load.total_kv_tokens)
