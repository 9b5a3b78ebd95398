"""`backend=remote`: any OpenAI-compatible server, measured from the client's side."""

import secrets
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from engines.clients.bodies import is_plain, whole_priorities
from engines.clients.prompts import FRESH_TOKENS
from engines.clients.texts import Texts
from engines.settings import RemoteSettings
from experiments.backends.interrupted import Interrupted, part_sent
from experiments.backends.summary import Advance, no_progress_bar, summarize_run
from experiments.config import Setup
from experiments.folder import Run
from experiments.reports import wording
from research.errors import InputError
from research.results.observed import Observation, ObservedResults
from research.workloads.client import Workload
from research.workloads.job import Job

# Made-up prompts stay within every common vocabulary, in case `model` is not the server's.
MAX_TOKEN_ID = 30_000
NOTABLE_LAG_S = 0.05


class RemoteBackend:
    def __init__(self, setup: Setup) -> None:
        assert setup.settings.remote, "only backend=remote has a server to measure"
        self._setup = setup
        self._server = setup.settings.remote

    def run(self, workload: Workload, advance: Advance = no_progress_bar) -> Run:
        from engines.clients.remote import BadServer, NoModelListed, play_remote
        from engines.runtime.realtime import Interruption

        setup = self._setup
        server = self._server
        # The server's cache outlives this process, so no setting can supply a fresh seed.
        seed = secrets.randbits(63) if server.fresh_prompts else setup.settings.seed
        interruption = Interruption()
        try:
            model, responses = play_remote(
                server, workload, self._vocab, seed, advance, interruption, self._texts
            )
        except NoModelListed as error:
            raise InputError(f"{error}; check backend.url, or set backend.model") from None
        except BadServer as error:
            raise InputError(f"backend.url: {error}") from None
        sent = part_sent(workload, [each.sequence.job for each in responses])
        results = ObservedResults(responses, sent)

        lags_s = results.requests["received_s"] - results.requests["arrival_s"]
        lag_p99_s = float(np.percentile(lags_s, 99))
        if lag_p99_s > NOTABLE_LAG_S:
            setup.notice(
                f"the client fell behind: 1% of requests left {wording.seconds(lag_p99_s)} late, "
                "inflating latencies"
            )
        for text in (*_changes_to(workload.jobs, server), *_doubts_about(responses, server)):
            setup.notice(text)

        about = {
            "simulated": False,
            "profile": None,
            "remote": {"url": server.url, "model": model, "lag_p99_s": lag_p99_s},
        }
        run = summarize_run(setup, sent, results, limits=None, peak=None, about=about)
        if interruption.came:
            raise Interrupted(run, workload)
        return run

    def close(self) -> None:
        pass

    @property
    def _vocab(self) -> int:
        return min(self._setup.shape.vocab, MAX_TOKEN_ID)

    @cached_property
    def _texts(self) -> Texts | None:
        form = self._server.prompts
        if form == "token_ids":
            return None
        try:
            return Texts(self._setup.tokenizer, self._vocab, chat=form == "chat")
        except InputError as error:
            raise InputError(
                f"backend.prompts={form} needs the server's tokenizer, "
                f"from model= or model.tokenizer: {error}"
            ) from None


def _changes_to(jobs: list[Job], server: RemoteSettings) -> Iterator[str]:
    """Words each way in which the requests that were sent differ from the workload's."""
    if server.fresh_prompts and any(job.token_ids for job in jobs):
        yield (
            f"{FRESH_TOKENS} tokens at the start of the workload's own prompts were replaced, "
            "so that the server has not cached them; backend.fresh_prompts=false keeps them"
        )
    if any(priority != sent for priority, sent in whole_priorities(jobs).items()):
        yield "servers take only integer priorities, so each was sent as its rank, from 0"
    if server.policy_fields:
        cells = (cell for job in jobs for cell in (job.extra or {}).items())
        if left_out := sorted({name for name, value in cells if not is_plain(value)}):
            yield f"only text and numbers can be sent, so values of {', '.join(left_out)} were not"


def _doubts_about(responses: list[Observation], server: RemoteSettings) -> Iterator[str]:
    """Words each way in which the answers were not what was asked for."""
    if resent := sum(each.resent for each in responses):
        yield (
            f"{resent:,} requests were sent again, since the server closed a connection that had "
            "been idle; their latencies include both tries"
        )
    finished = [each for each in responses if each.sequence.status == "finished"]
    if uncounted := sum(not each.counted for each in finished):
        yield (
            f"{uncounted:,} responses gave no usage, so each of their chunks was counted as one "
            "token, and their prompts' lengths are unchecked"
        )
    fixed_length = [each.sequence for each in finished if not each.sequence.job.stop_at_eos]
    if wrong_length := sum(sequence.remaining != 0 for sequence in fixed_length):
        yield (
            f"{wrong_length:,} responses were not of the length asked for; "
            "the server may not honour ignore_eos"
        )
    several = [each.chunk_ns for each in finished if each.sequence.emitted > 1]
    at_once = sum(chunk_ns[0] == chunk_ns[-1] for chunk_ns in several)
    if at_once > len(several) / 2:
        yield (
            f"{at_once:,} responses came in one piece, so their TTFT is their E2E and their TPOT "
            "is 0; a proxy may be buffering the stream"
        )
    yield from _doubts_about_prompts(finished, server)


def _doubts_about_prompts(finished: list[Observation], server: RemoteSettings) -> Iterator[str]:
    lengths = [(each.prompt_tokens, each.sequence.job.prompt_tokens) for each in finished]
    unequal = [(theirs, ours) for theirs, ours in lengths if theirs and theirs != ours]
    if not unequal:
        return
    theirs, ours = max(unequal, key=lambda pair: abs(pair[0] - pair[1]))
    cause = "it may cut prompts or add to them"
    if server.prompts != "token_ids":
        cause = "its template may outgrow a prompt, or its tokenizer not be that of model="
    yield (
        f"the server counted {len(unequal):,} prompts differently, at worst {theirs:,} tokens for "
        f"{ours:,}: {cause}. The results have the workload's lengths"
    )
