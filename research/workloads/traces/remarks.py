"""What a benchmark's or a gateway's log says beside its requests, which a replay leaves out."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from research.workloads.job import Job
from research.workloads.pace import Pace
from research.workloads.settings import Trace
from research.workloads.traces.benchmarks import Run
from research.workloads.traces.cells import label
from research.workloads.traces.formats import LOST
from research.workloads.traces.latencies import Latency
from research.workloads.traces.rows import RowGroup

NOTABLE_CACHED_SHARE = 0.05


class Remarks:
    """Gathers those of one run as its rows are read, and words them as notices."""

    def __init__(self, settings: Trace, run: Run | None, *, measuring: bool) -> None:
        self.skipped: Counter[str] = Counter()  # rows, by the reason
        self.lost_at: list[Any] = []  # the arrival of each that failed, as the file spells it
        self.models: dict[str, None] = {}  # a set that keeps the file's order
        self._cached_tokens = 0
        self._settings = settings
        self._run = run
        self._measuring = measuring

    def without_skipped(self, group: RowGroup) -> RowGroup:
        """Drops the rows that the format says are no finished requests, and counts them."""
        reasons = {}
        for (field, value), reason in group.format.skips.items():
            for at, cell in enumerate(group.cells(field)):
                if label(cell).casefold() == value:
                    reasons[at] = reason
        self.skipped.update(reasons.values())
        if self._measuring:
            arrivals = group.cells("arrival_s")
            self.lost_at += [arrivals[at] for at in reasons if reasons[at] in LOST.values()]
        return group.take([at for at in range(len(group.lines)) if at not in reasons])

    def note(self, group: RowGroup, chosen: list[int]) -> None:
        """Notes the models and the cache hits of the chosen rows."""
        models = group.columns.get("model", ())
        if self._measuring:
            models = models or group.named("model")
        if models:
            self.models |= dict.fromkeys(filter(None, (label(models[at]) for at in chosen)))
        if cached := group.columns.get("cached_tokens"):
            self._cached_tokens += sum(cached[at] for at in chosen if type(cached[at]) is int)

    def pace(self) -> Pace | None:
        """A cap hides the wait of requests that have times, and too small a fleet would pass."""
        pace = self._run.pace if self._run else None
        if pace and pace.scheduled and not self._measuring:
            return replace(pace, cap=None)
        return pace

    def notices(self, jobs: list[Job], latencies: list[Latency]) -> Iterator[str]:
        if self.skipped:
            yield f"these requests are left out: {self.reasons_for_skipping()}"
        if self._run and not self._run.pace and not self._settings.concurrency:
            yield (
                "the benchmark's summary is not beside its records, so they arrive at their "
                "recorded times; if it ran a closed loop, set workload.concurrency"
            )
        recorded = self._run.pace if self._run else None
        if recorded and recorded != self.pace() and (recorded.cap or 0) < len(jobs):
            yield (
                f"the benchmark had at most {recorded.cap:,} requests in flight; "
                "a replay has no such cap, so that all waiting counts in its latencies"
            )
        if self._run and self._run.tokens_per_step and latencies:
            yield (
                f"the server drafted tokens, and a step gave {self._run.tokens_per_step:.3g} for "
                "each request; speculation.draft_tokens and .acceptance_rate must describe that"
            )
        share = self._cached_tokens / sum(job.prompt_tokens for job in jobs)
        is_whole = len(jobs) != self._settings.requests  # or the count is of rows that were dropped
        if is_whole and share >= NOTABLE_CACHED_SHARE:
            yield (
                f"the server found {share:.0%} of these prompts' tokens in its cache, and the file "
                "does not say which prompts share them; a replay shares only a session's history"
            )
        unmeasured = sum(math.isnan(latency.e2e_s) for latency in latencies)
        if unmeasured:
            yield (
                f"{unmeasured:,} of {len(jobs):,} requests have no measured end, "
                "and are replayed for their load"
            )
        no_ttft = sum(math.isnan(each.ttft_s) and each.e2e_s > 0 for each in latencies)
        if no_ttft:
            yield (
                f"{no_ttft:,} of {len(jobs):,} requests have no TTFT, "
                "as when they were not streamed or began in a warm-up"
            )

    def reasons_for_skipping(self) -> str:
        return ", ".join(f"{count:,} that {reason}" for reason, count in self.skipped.items())
