"""`backend=remote`."""

import numpy as np

from engines.settings import RemoteSettings
from experiments import wording
from experiments.backends.run import Progress, Run, summarized
from experiments.config import Setup
from research.results.observed import ObservedResults
from research.settings import build
from research.workloads.client import Workload

MAX_TOKEN_ID = 30_000  # made-up prompts stay within every common vocabulary, in case `model` is not the server's
NOTABLE_LAG_S = 0.05


class RemoteBackend:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._settings = setup, build(RemoteSettings, setup.backend_keys, "backend")

    def run(self, workload: Workload, progress: Progress = lambda ended: None) -> Run:
        from engines.clients.remote import play_remote

        setup = self._setup
        model, seen = play_remote(
            self._settings, workload, min(setup.shape.vocab, MAX_TOKEN_ID), setup.seed, progress
        )
        results = ObservedResults(seen, workload)
        requests = results.requests
        lag_s = float(np.percentile(requests["received_s"] - requests["arrival_s"], 99))
        if lag_s > NOTABLE_LAG_S:
            setup.notice(
                f"the client fell behind: 1% of requests left {wording.seconds(lag_s)} late, inflating latencies"
            )
        if uncounted := sum(
            not each.counted and each.sequence.status == "finished" for each in seen
        ):
            setup.notice(
                f"{uncounted:,} responses gave no usage, so each of their chunks was counted as one token"
            )
        exact = (
            each.sequence
            for each in seen
            if each.sequence.status == "finished" and not each.sequence.job.stop_at_eos
        )
        if short := sum(sequence.remaining != 0 for sequence in exact):
            setup.notice(
                f"{short:,} responses were not of the length asked for; the server may not honour ignore_eos"
            )

        about = {
            "simulated": False,
            "profile": None,
            "remote": {"url": self._settings.url, "model": model, "lag_p99_s": lag_s},
        }
        run = summarized(setup, workload, results, None, None, about)
        # A client cannot see these.
        run.summary |= dict.fromkeys(
            ("steps", "preemptions", "swaps", "kv_transfers", "padding_share")
        )
        run.summary["tokens"] |= dict.fromkeys(("computed", "padding"))
        run.summary["utilization"]["busy"] = None
        return run

    def close(self) -> None:
        pass
