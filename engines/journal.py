"""Keeps a long-lived engine's memory bounded, by moving its record to a file."""

import pickle
from dataclasses import replace
from typing import IO, Any

from research.cluster import Cluster
from research.core.sequence import Sequence
from research.job import GREEDY
from research.record import Record

MAX_REQUESTS, MAX_STEPS = 256, 16_384  # held between flushes


class Journal:
    def __init__(self, cluster: Cluster, file: IO[bytes] | None = None, *, keep_prompts: bool = False) -> None:
        """Without a file, the record is thrown away. Outputs are never kept."""
        self._cluster, self._file, self._keep_prompts = cluster, file, keep_prompts
        self._records = [scheduler.record for scheduler in cluster.schedulers]
        self._ended: list[Sequence] = []
        self._flushes = 0

    def note(self, sequence: Sequence) -> None:
        """It has ended."""
        job = replace(sequence.job, token_ids=sequence.job.token_ids if self._keep_prompts else None, sampling=GREEDY)
        self._ended.append(replace(sequence, job=job, output_ids=[], place=(0, 0)))
        if len(self._ended) >= MAX_REQUESTS or len(self._records[sequence.replica].end_ns) >= MAX_STEPS:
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
        logs: list[dict[str, Any]] = [record.take_logs() | {"sequences": []} for record in self._records]
        logs[0]["sequences"], self._ended = self._ended, []
        if self._file:
            pickle.dump(logs, self._file)
            self._flushes += 1
