"""`backend=remote`: any OpenAI-compatible server, measured from the client's side."""

import numpy as np

from experiments.backends.interrupted import Interrupted, part_sent
from experiments.backends.summary import Advance, no_progress_bar, summarize_run
from experiments.config import Setup
from experiments.folder import Run
from experiments.reports import wording
from research.results.observed import Observation, ObservedResults
from research.workloads.client import Workload

# Made-up prompts stay within every common vocabulary, in case `model` is not the server's.
MAX_TOKEN_ID = 30_000
NOTABLE_LAG_S = 0.05


class RemoteBackend:
    def __init__(self, setup: Setup) -> None:
        assert setup.settings.remote, "only backend=remote has a server to measure"
        self._setup = setup
        self._server = setup.settings.remote

    def run(self, workload: Workload, advance: Advance = no_progress_bar) -> Run:
        from engines.clients.remote import play_remote
        from engines.runtime.realtime import Interruption

        setup = self._setup
        vocab = min(setup.shape.vocab, MAX_TOKEN_ID)
        interruption = Interruption()
        model, responses = play_remote(
            self._server, workload, vocab, setup.settings.seed, advance, interruption
        )
        sent = part_sent(workload, [each.sequence.job for each in responses])
        results = ObservedResults(responses, sent)

        lags_s = results.requests["received_s"] - results.requests["arrival_s"]
        lag_p99_s = float(np.percentile(lags_s, 99))
        if lag_p99_s > NOTABLE_LAG_S:
            setup.notice(
                f"the client fell behind: 1% of requests left {wording.seconds(lag_p99_s)} late, "
                "inflating latencies"
            )
        self._notice_doubtful_lengths(responses)

        about = {
            "simulated": False,
            "profile": None,
            "remote": {"url": self._server.url, "model": model, "lag_p99_s": lag_p99_s},
        }
        run = summarize_run(setup, sent, results, limits=None, peak=None, about=about)
        if interruption.came:
            raise Interrupted(run, workload)
        return run

    def close(self) -> None:
        pass

    def _notice_doubtful_lengths(self, responses: list[Observation]) -> None:
        finished = [each for each in responses if each.sequence.status == "finished"]
        uncounted = [each for each in finished if not each.counted]
        if uncounted:
            self._setup.notice(
                f"{len(uncounted):,} responses gave no usage, "
                "so each of their chunks was counted as one token"
            )
        fixed_length = [each.sequence for each in finished if not each.sequence.job.stop_at_eos]
        wrong_length = [sequence for sequence in fixed_length if sequence.remaining != 0]
        if wrong_length:
            self._setup.notice(
                f"{len(wrong_length):,} responses were not of the length asked for; "
                "the server may not honour ignore_eos"
            )
