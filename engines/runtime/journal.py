"""Keeps a long-lived engine's memory bounded, by moving its record to a file."""

import pickle
from typing import IO

from research.cluster.cluster import Cluster
from research.results.record import Record
from research.workloads.job import GREEDY

MAX_REQUESTS, MAX_STEPS = 256, 16_384  # that a replica's record holds between flushes


class Journal:
    def __init__(
        self, cluster: Cluster, file: IO[bytes] | None = None, *, keep_prompts: bool = False
    ) -> None:
        """Without a file, the record is thrown away. Outputs are never kept."""
        self._cluster, self._file, self._keep_prompts = cluster, file, keep_prompts
        self._records = [scheduler.record for scheduler in cluster.schedulers]
        self._flushes = 0

    def tidy(self) -> None:
        if any(
            len(record.jobs) >= MAX_REQUESTS or len(record.end_ns) >= MAX_STEPS
            for record in self._records
        ):
            self._flush()

    def record(self) -> Record:
        """Reads it all back, once every request has ended."""
        assert self._file
        self._flush()
        self._file.seek(0)
        for _ in range(self._flushes):
            for record, logs in zip(self._records, pickle.load(self._file), strict=True):
                for name, log in logs.items():
                    getattr(record, name).extend(log)
        return self._cluster.record()

    def _flush(self) -> None:
        logs = [record.take_logs() for record in self._records]
        if self._file:
            for log in logs:
                del log["sequences"]
                log["jobs"] = [
                    job.replace(
                        token_ids=job.token_ids if self._keep_prompts else None, sampling=GREEDY
                    )
                    for job in log["jobs"]
                ]
            pickle.dump(logs, self._file)
            self._flushes += 1
