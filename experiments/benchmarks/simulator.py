"""The simulator's whole process, with start-up and result files, on Llama-3.1-8B and H100s.

Its peers are NVIDIA AISimulate and another checkout of Headway.
"""

import os
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from experiments.benchmarks import aisimulate
from experiments.benchmarks.checkouts import THIS_CHECKOUT, baseline_checkout, run_command
from experiments.config import Setup
from experiments.config.commands import BenchSettings
from experiments.config.compose import path_override
from experiments.config.presets import preset_names
from experiments.folder import read_json
from experiments.reports import terminal, wording
from research.errors import InputError
from research.workloads.job import Job
from research.workloads.settings import Trace
from research.workloads.traces.reader import read_trace

TOKEN_BUDGET = 512
MAX_BATCH_SIZE = 128
FLEET_REPLICAS = 8
LATENCIES = ("ttft_s", "tpot_s", "e2e_s")
OURS = "Headway"


@dataclass(frozen=True)
class Case:
    trace: Path
    folder: Path  # for its contenders' files
    replicas: int = 1
    router: str = "round_robin"
    policy: str = "chunked_prefill"

    def overrides(self) -> list[str]:
        """Only keys that every release has."""
        return [
            f"policy={self.policy}",
            f"policy.token_budget={TOKEN_BUDGET}",
            f"policy.max_batch_size={MAX_BATCH_SIZE}",
            f"cluster.replicas={self.replicas}",
            f"cluster.router={self.router}",
            "report=false",
            "workload=trace",
            path_override("workload.path", self.trace),
        ]


@dataclass
class Contender:
    run: Callable[[], None]
    read: Callable[[], dict[str, Any]]  # what it simulated
    differs: str = ""  # how that is not the case that was asked for
    process_s: list[float] = field(default_factory=list)


# Those that share a table, by name. The others are compared with the first.
Race = dict[str, Contender]


def bench_simulator(setup: Setup, options: BenchSettings) -> dict[str, Any]:
    """Returns the suite's keys of bench.json."""
    _check_policies(options.policies)
    out = setup.invocation.folder.resolve()
    alone: Race = {}
    policies: Race = {}
    if options.trace:
        case = Case(_trace_at(options.trace, "bench.trace"), out)
        alone = _with_peers(case, setup, options)
        for name in options.policies:
            policies[name] = _headway(replace(case, policy=name), f"policy_{name}")
    elif options.policies or not options.fleet_traces:
        raise InputError("bench.trace must name a trace file for the simulator suite")
    fleets = {}
    for number, path in enumerate(options.fleet_traces):
        trace = _trace_at(path, "bench.fleet_traces")
        case = Case(trace, out / f"fleet{number}", FLEET_REPLICAS, "prefix")
        fleets[path] = _with_peers(case, setup, options)

    if sys.dont_write_bytecode:
        setup.notice("PYTHONDONTWRITEBYTECODE is set, so a time may include compiling the source")
    contenders = [each for race in (alone, policies, *fleets.values()) for each in race.values()]
    _time_in_turns(contenders, options.repeats)

    terminal.say("A process's time is its best, and the latencies are simulated means.")
    results: dict[str, Any] = {}
    if alone:
        results["simulator"] = _show(f"{options.trace}, on one replica", alone)
    if policies:
        results["simulator_policies"] = _show(f"{options.trace}, by policy", policies)
    if fleets:
        results["simulator_fleet"] = _show_fleets(fleets)
    return results


def _check_policies(names: list[str]) -> None:
    presets = preset_names("policy")
    for name in names:
        if name not in presets:
            raise InputError(f"bench.policies: {name} is not one of {', '.join(presets)}")


def _trace_at(path: str, key: str) -> Path:
    trace = Path(path).expanduser().resolve()
    if not trace.exists():
        raise InputError(f"{key}: there is no file or folder {path}")
    return trace


def _with_peers(case: Case, setup: Setup, options: BenchSettings) -> Race:
    jobs = read_trace(Trace(path=str(case.trace)), lambda: setup.tokenizer, {}).jobs
    case.folder.mkdir(exist_ok=True)
    race = {OURS: _headway(case, "headway")}
    if baseline := baseline_checkout(options):
        race["baseline"] = _headway(case, "baseline", baseline)
    if options.aisimulate is None:
        return race
    if cause := aisimulate.why_not(jobs):
        setup.notice(f"AISimulate is not run on {case.trace.name}: {cause}")
        return race
    race["AISimulate"] = _aisimulate(case, jobs, options.aisimulate)
    if case.replicas > 1:  # its other routers are a part of NVIDIA Dynamo
        race["AISimulate"].differs = "round_robin, its only router"
        race[f"{OURS}, round_robin"] = _headway(replace(case, router="round_robin"), "round_robin")
    return race


def _headway(case: Case, subfolder: str, checkout: Path = THIS_CHECKOUT) -> Contender:
    out = case.folder / subfolder
    return Contender(
        partial(run_command, checkout, "run", case.overrides(), out), partial(_read_summary, out)
    )


def _read_summary(out: Path) -> dict[str, Any]:
    summary = read_json(out / "summary.json")
    return {
        **{name: summary[name]["mean"] for name in LATENCIES},
        "finished": summary["requests"]["finished"],
        "cache_hit_rate": summary["cache_hit_rate"],
        "sessions": summary.get("sessions", {}).get("count", 0),  # the first release has none
    }


def _aisimulate(case: Case, jobs: list[Job], command: str) -> Contender:
    program = shutil.which(os.path.expanduser(command))
    if program is None:
        raise InputError(f"bench.aisimulate: there is no command {command}")
    aisimulate.write_inputs(
        case.folder,
        jobs,
        replicas=case.replicas,
        token_budget=TOKEN_BUDGET,
        max_batch_size=MAX_BATCH_SIZE,
    )
    return Contender(
        partial(aisimulate.predict, program, case.folder),
        partial(aisimulate.read_prediction, case.folder),
    )


def _time_in_turns(contenders: list[Contender], rounds: int) -> None:
    """They take turns, since a shared machine's speed drifts."""
    with terminal.progress("Runs", rounds * len(contenders)) as advance:
        for contender in contenders * rounds:
            began_s = time.perf_counter()
            contender.run()
            contender.process_s.append(time.perf_counter() - began_s)
            advance(1)


def _show_fleets(fleets: dict[str, Race]) -> dict[str, Any]:
    results = {
        path: _show(f"{path}, on {FLEET_REPLICAS} replicas with the prefix router", race)
        for path, race in fleets.items()
    }
    best_s = {path: min(race[OURS].process_s) for path, race in fleets.items()}
    first, *others = best_s
    for path in others:
        terminal.say(f"{path} takes {OURS} {best_s[path] / best_s[first]:.2f}x as long as {first}")
    return results


def _show(title: str, race: Race) -> dict[str, Any]:
    """Prints a race's table, and returns each contender's entry in bench.json."""
    entries = {
        name: {"process_s": each.process_s, **each.read(), "differs": each.differs}
        for name, each in race.items()
    }
    first_name, first = next(iter(entries.items()))
    for entry in entries.values():
        if first["sessions"] and entry.get("sessions") == 0:
            entry["differs"] = "it ignores the sessions"
    header = ["", "Process", "Slowest", f"To {first_name}", "Finished", "Cache hits"]
    header += ["TTFT", "TPOT", "E2E", "Differs"]
    rows = [_row(name, entry, min(first["process_s"])) for name, entry in entries.items()]
    terminal.say(f"{title}:")
    terminal.table(header, rows)
    return entries


def _row(name: str, entry: dict[str, Any], first_best_s: float) -> list[str]:
    best_s = min(entry["process_s"])
    return [
        name,
        wording.seconds(best_s),
        wording.seconds(max(entry["process_s"])),
        f"{best_s / first_best_s:.2f}x",
        f"{entry['finished']:,}",
        wording.percent(entry["cache_hit_rate"]),
        *(wording.seconds(entry[metric]) for metric in LATENCIES),
        entry["differs"],
    ]
