"""Headway's server beside vLLM's: the same requests, through the same HTTP client."""

import secrets
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import PurePath
from typing import Any

import numpy as np

from engines.clients.remote import BadServer, play_remote
from engines.runtime.realtime import Interruption
from engines.settings import RemoteSettings
from experiments.benchmarks.server import API_KEY_ENV, headway_server
from experiments.config import Setup
from experiments.config.commands import BenchSettings
from experiments.reports import terminal, wording
from research.errors import HeadwayError, InputError
from research.results.observed import Observation, ObservedResults
from research.workloads.client import Workload
from research.workloads.job import DEFAULT_TIER
from research.workloads.settings import Synthetic
from research.workloads.shaping import shape_workload
from research.workloads.synthetic import generate

OURS = "Headway"
PEER = "vLLM"
PEER_KEY_ENV = "VLLM_API_KEY"  # vLLM's own variable
SILENCE_S = 600.0
BUSY_CLIENT = 0.8  # of a core


@dataclass(frozen=True)
class Lap:
    """One server's play of one workload."""

    tokens_per_s: float
    ttft_p50_s: float
    ttft_p99_s: float
    tpot_p50_s: float | None  # None if every output is one token
    tpot_p99_s: float | None
    client_load: float  # the share of a core that the client used


def bench_vllm(
    setup: Setup, options: BenchSettings, peer_url: str, save: Callable[[dict[str, Any]], None]
) -> None:
    """After each workload, prints its table and has `save` keep the entry in bench.json so far."""
    workloads = {
        name: _workload(name, traffic, setup) for name, traffic in options.vllm_workloads.items()
    }
    if not workloads:
        raise InputError("every workload in bench.vllm_workloads is turned off")
    peer = _find_peer(setup, peer_url)
    _notice_no_tokenizer(setup)
    results = {}
    with headway_server(setup, setup.invocation.folder / "headway") as url:
        terminal.say(f"{setup.labels.model} under {setup.labels.policy}, beside {peer.url}")
        servers = {OURS: _server_at(url, API_KEY_ENV), PEER: peer}
        for name, workload in workloads.items():
            laps = _take_turns(name, servers, workload, setup.shape.vocab, options.repeats)
            results[name] = _conclude(setup, name, workload, laps)
            save({"model": peer.model, "workloads": results})


def _take_turns(
    title: str, servers: dict[str, RemoteSettings], workload: Workload, vocab: int, repeats: int
) -> dict[str, list[Lap]]:
    """Plays a round to warm up, and then `repeats` that count. Each round, the other goes first."""
    laps: dict[str, list[Lap]] = {name: [] for name in servers}
    order = list(servers)
    rounds = 1 + repeats
    with terminal.progress(title, rounds * len(servers)) as advance:
        for _ in range(rounds):
            # New token ids keep a prefix cache from helping. They cannot follow from the run's
            # seed, since vLLM's cache outlives the run.
            prompt_seed = secrets.randbits(63)
            for name in order:
                laps[name].append(_play(name, servers[name], workload, vocab, prompt_seed))
                advance(1)
            order.reverse()
    return {name: played[1:] for name, played in laps.items()}


def _workload(name: str, traffic: Synthetic, setup: Setup) -> Workload:
    seed = setup.settings.seed
    context_tokens, _ = setup.settings.serving.context_limit(setup.shape)
    jobs = generate(traffic, seed, context_tokens)
    longest = max(job.prompt_tokens + job.output_tokens for job in jobs)
    if longest > context_tokens:
        raise InputError(
            f"bench.vllm_workloads.{name} has a request of {longest:,} tokens, and the context is "
            f"{context_tokens:,}; shorten it, or turn it off with null"
        )
    return shape_workload(
        jobs,
        traffic,
        seed=seed,
        tiers=[DEFAULT_TIER],
        context_tokens=context_tokens,
        timed=False,
        source=name,
    )


def _server_at(url: str, api_key_env: str) -> RemoteSettings:
    return RemoteSettings(
        url=url, model=None, api_key_env=api_key_env, timeout_s=SILENCE_S, extra_body={}
    )


def _find_peer(setup: Setup, url: str) -> RemoteSettings:
    """Raises an `InputError` unless a server is there, with a model of the same name as ours."""
    peer = _server_at(url, PEER_KEY_ENV)
    try:
        listed, _ = _send(peer, Workload([]), vocab=1, prompt_seed=0)
    except BadServer as error:
        raise InputError(f"bench.vllm_url: {error}") from None

    model = setup.settings.model
    # One model may be a folder there and a hub name here, so only the last parts are compared.
    if PurePath(str(listed)).name not in [PurePath(name).name for name in model.served_names]:
        raise InputError(
            f"bench.vllm_url: {url} serves {listed}, and the benchmark's model is {model.source}; "
            "choose the same with model= or model.path=, or give vLLM --served-model-name"
        )
    return replace(peer, model=listed)


def _notice_no_tokenizer(setup: Setup) -> None:
    try:
        _ = setup.tokenizer
    except InputError:
        if setup.settings.model.tokenizer:
            raise
        setup.notice(
            "the model has no tokenizer, so Headway is spared turning tokens into text; "
            "for a fair comparison, set model.tokenizer to vLLM's"
        )


def _send(
    server: RemoteSettings, workload: Workload, vocab: int, prompt_seed: int
) -> tuple[str | None, list[Observation]]:
    interruption = Interruption()
    answer = play_remote(server, workload, vocab, prompt_seed, lambda done: None, interruption)
    if interruption.came:
        raise KeyboardInterrupt
    return answer


def _play(
    name: str, server: RemoteSettings, workload: Workload, vocab: int, prompt_seed: int
) -> Lap:
    cpu_began_s = time.process_time()
    try:
        _, seen = _send(server, workload, vocab, prompt_seed)
    except BadServer as error:
        raise HeadwayError(f"{name} has stopped answering: {error}") from None
    cpu_s = time.process_time() - cpu_began_s
    _require_whole_answers(name, seen)

    requests = ObservedResults(seen, workload).requests
    duration_s = float(requests["finished_s"].max() - requests["arrival_s"].min())
    return Lap(
        tokens_per_s=int(requests["output_tokens"].sum()) / duration_s,
        ttft_p50_s=float(np.percentile(requests["ttft_s"], 50)),
        ttft_p99_s=float(np.percentile(requests["ttft_s"], 99)),
        tpot_p50_s=_percentile_of_known(requests["tpot_s"], 50),
        tpot_p99_s=_percentile_of_known(requests["tpot_s"], 99),
        client_load=cpu_s / duration_s,
    )


def _percentile_of_known(values: Any, percentile: int) -> float | None:
    if np.isnan(values).all():
        return None
    return float(np.nanpercentile(values, percentile))


def _require_whole_answers(name: str, seen: list[Observation]) -> None:
    problems = []
    for each in seen:
        sequence = each.sequence
        wanted = sequence.job.output_tokens
        if sequence.status != "finished":
            problems.append(f"{sequence.status}: {sequence.reason}")
        elif sequence.emitted != wanted:
            problems.append(f"had {sequence.emitted} tokens and not {wanted}")
    if problems:
        raise HeadwayError(
            f"{name} did not answer {len(problems):,} of {len(seen):,} requests in full, "
            f"so its time does not compare. The first: {problems[0]}"
        )


def _conclude(
    setup: Setup, title: str, workload: Workload, laps: dict[str, list[Lap]]
) -> dict[str, Any]:
    """Prints each server's best round, and returns the workload's entry in bench.json."""
    best = {name: max(own, key=lambda lap: lap.tokens_per_s) for name, own in laps.items()}
    rows = []
    for name, lap in best.items():
        slowest = min(each.tokens_per_s for each in laps[name])
        speeds = map(wording.amount, (lap.tokens_per_s, slowest))
        share = wording.percent(lap.tokens_per_s / best[PEER].tokens_per_s)
        latencies_s = (lap.ttft_p50_s, lap.ttft_p99_s, lap.tpot_p50_s, lap.tpot_p99_s)
        rows.append([name, *speeds, share, *map(wording.seconds, latencies_s)])
    terminal.say(f"\n{workload.description}")
    if not workload.concurrency:
        terminal.say("While a server keeps up, the arrivals set its tokens/s: compare latencies")
    terminal.table(
        ["", "Tokens/s", "Slowest", "Of vLLM", "TTFT p50", "p99", "TPOT p50", "p99"], rows
    )
    if any(lap.client_load > BUSY_CLIENT for lap in best.values()):
        setup.notice(f"the client was nearly always busy in {title}, and may have set the pace")
    return {
        "of_vllm": best[OURS].tokens_per_s / best[PEER].tokens_per_s,
        "rounds": {name: [asdict(lap) for lap in own] for name, own in laps.items()},
    }
