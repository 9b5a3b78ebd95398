"""Keeps a long-lived engine's memory bounded, by moving its record to a file."""

import pickle
from typing import IO

from research.cluster.cluster import Cluster
from research.core import Record
from research.workloads.job import GREEDY, Job

# The most that a replica's record holds between flushes.
MAX_REQUESTS = 256
MAX_STEPS = 16_384


class Journal:
    def __init__(
        self, cluster: Cluster, file: IO[bytes] | None = None, *, keep_prompts: bool = False
    ) -> None:
        """Without a file, the record is thrown away. Outputs are never kept."""
        self._cluster = cluster
        self._file = file
        self._keep_prompts = keep_prompts
        self._records = [scheduler.record for scheduler in cluster.schedulers]
        self._flushes = 0

    def tidy(self) -> None:
        """Empties the records, if any of them has grown large."""
        for record in self._records:
            if len(record.jobs) >= MAX_REQUESTS or len(record.end_ns) >= MAX_STEPS:
                self._flush()
                return

    def record(self) -> Record:
        """Reads it all back. Call it once, when every request has ended."""
        assert self._file
        self._flush()
        self._file.seek(0)
        for _ in range(self._flushes):
            for record, logs in zip(self._records, pickle.load(self._file), strict=True):
                for name, log in logs.items():
                    getattr(record, name).extend(log)
        return self._cluster.record()

    def _flush(self) -> None:
        all_logs = [record.take_logs() for record in self._records]
        if self._file is None:
            return
        for logs in all_logs:
            del logs["sequences"]
            logs["jobs"] = [self._without_text(job) for job in logs["jobs"]]
        pickle.dump(all_logs, self._file)
        self._flushes += 1

    def _without_text(self, job: Job) -> Job:
        job = job.replace(sampling=GREEDY)  # which holds its stop strings
        if self._keep_prompts:
            return job
        return job.replace(token_ids=None)
