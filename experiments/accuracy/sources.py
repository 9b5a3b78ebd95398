"""Reads measured runs: our own run folders, any benchmark's log, and three public data sets."""

import csv
from dataclasses import asdict, replace
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from experiments.accuracy.inferencex import from_inferencex, is_inferencex
from experiments.accuracy.measurements import Measurement, finished_only, latencies
from experiments.accuracy.public_runs import from_aiconfigurator, from_llmservingsim
from experiments.config import Invocation, Setup, validate_config
from experiments.config.compose import compose_setup, log_section
from experiments.config.logs import is_log
from experiments.folder import RunFolder
from research.errors import InputError
from research.results.history import Table
from research.workloads.client import Workload
from research.workloads.pace import Pace
from research.workloads.settings import Trace
from research.workloads.traces.reader import read_runs
from research.workloads.traces.selection import LoadedTrace


def read_measurements(paths: list[str] | str, setup: Setup | None = None) -> list[Measurement]:
    """Reads each path as whichever kind it is.

    A run brings its own settings, but for any hardware keys among the overrides of `setup`.
    A benchmark's log has no settings, and takes all those of `setup`.
    """
    found = []
    for each in [paths] if isinstance(paths, str) else paths:
        path = Path(str(each))  # a folder named by a number reaches us as one
        try:
            found += _read(path, setup)
        except InputError:
            raise
        except KeyError as error:
            raise InputError(f"{path} is not a measured run: it has no {error}") from error
        except (OSError, ValueError, TypeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"{path} is not a measured run: {cause}") from error
    return found


def stored_setup(run: RunFolder) -> Setup:
    """Sets a finished run up again, from the config in its summary."""
    labels = run.summary["run"]["labels"]
    invocation = Invocation(
        run.path, presets={"workload": labels["workload"]}, policy_label=labels["policy"]
    )
    return Setup(validate_config(run.summary["config"]), invocation)


def _read(path: Path, setup: Setup | None) -> list[Measurement]:
    overrides = setup.invocation.overrides if setup else []
    hardware_overrides = [text for text in overrides if text.lstrip("+").startswith("hardware")]
    if (path / "summary.json").is_file():
        return [_from_run_folder(RunFolder(path), hardware_overrides)]
    for folder in (path, path / "vllm"):
        if (folder / "meta.json").is_file():
            return [from_llmservingsim(folder.resolve(), hardware_overrides)]
    if is_log(path):
        return _from_log(path, setup)
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    if not rows:
        raise InputError(f"{path} has a header, but no runs")
    if is_inferencex(rows):
        return from_inferencex(path, rows, hardware_overrides)
    return from_aiconfigurator(path, rows, hardware_overrides)


def _from_run_folder(run: RunFolder, hardware_overrides: list[str]) -> Measurement:
    stored = stored_setup(run)
    if not run.summary["requests"]["finished"]:
        raise InputError(f"no request finished in {run.path}, so it has no latencies to compare")
    on_engine = stored.settings.backend == "engine"
    if on_engine and not hardware_overrides and not stored.settings.hardware.profile:
        raise InputError(
            f"to predict {run.path}, "
            "give hardware.profile=FILE from `python -m experiments.calibrate`"
        )
    hardware = _hardware_to_simulate(stored, hardware_overrides)
    simulated = stored.with_sections(backend={"name": "simulator"}, hardware=hardware)
    about = run.summary["run"]
    if about["kv_blocks"]:  # the pools keep the sizes that they really had
        pools = {"blocks": about["kv_blocks"], "swap_blocks": about["swap_blocks"]}
        simulated = simulated.with_keys(kv=pools)

    workload = stored.workload()
    requests = run.requests()
    if [job.id for job in workload.jobs] != requests["id"].tolist():
        if about.get("interrupted"):
            raise InputError(f"{run.path} was interrupted, so it is only a part of its workload")
        raise InputError(f"the workload of {run.path} has changed since it ran")
    workload = _with_real_lengths(workload, requests)
    if about.get("remote"):
        _notice_other_model(simulated, [about["remote"]["model"]])
    return Measurement(str(run.path), simulated, workload, finished_only(requests))


def _hardware_to_simulate(stored: Setup, overrides: list[str]) -> dict[str, Any]:
    """Returns a run's own hardware with the overridden keys, unless `hardware=` replaces it all."""
    given = compose_setup(overrides)
    given_keys = asdict(given.settings.hardware)
    if given.invocation.sets("hardware"):
        return given_keys
    section = asdict(stored.settings.hardware)
    if stored.settings.backend == "engine":  # it ran on its machine, whatever `hardware` said
        section = {"name": "local", "profile": stored.settings.hardware.profile}
    for key, value in given_keys.items():
        if given.invocation.sets(f"hardware.{key}"):
            section[key] = value
    return section


def _with_real_lengths(workload: Workload, requests: Table) -> Workload:
    """Gives each finished job the output that it had, since a text prompt may have met an EOS."""
    jobs = list(workload.jobs)
    for row in np.flatnonzero(requests["status"] == "finished"):
        jobs[row] = jobs[row].replace(output_tokens=int(requests["output_tokens"][row]))
    return replace(workload, jobs=jobs)


def _from_log(path: Path, setup: Setup | None) -> list[Measurement]:
    """Reads any benchmark's log: a workload's file that also has each request's latencies."""
    if setup is None or setup.settings.backend == "engine":
        raise InputError(
            f"{path} does not say what served it: "
            "give backend=simulator and its model=, hardware= and policy="
        )
    replaying = setup.with_sections(workload=log_section(path, setup.settings.config["workload"]))
    settings = replaying.settings
    assert isinstance(settings.traffic, Trace)
    logs = read_runs(
        replace(settings.traffic, path=str(path)),  # messages name it as the user did
        lambda: replaying.tokenizer,
        settings.tiers,
        settings.seed,
        measuring=True,
    )
    return [_measurement(log, str(path), replaying) for log in logs]


def _measurement(log: LoadedTrace, name: str, replaying: Setup) -> Measurement:
    if log.run:
        name += f", run {log.run} ({log.pace})" if log.pace else f", run {log.run}"
        where = replaying.settings.config["workload"]["where"] | {"run": log.run}
        replaying = replaying.with_keys(workload={"where": where})
    output_tokens = np.array([job.output_tokens for job in log.jobs])
    ttft_s, e2e_s = np.array(log.latencies).T
    measured = latencies(ttft_s, e2e_s, output_tokens)
    is_benchmark = log.pace is not None  # whose failed requests are `lost`
    workload = replaying.workload_of(log)
    _notice_other_model(replaying, log.models)
    clients = replaying.settings.traffic.concurrency
    if clients and log.pace and log.pace != Pace(cap=clients, scheduled=False):
        replaying.notice(
            f"{name} was sent {log.pace}, but is simulated with workload.concurrency={clients}"
        )
    return Measurement(name, replaying, workload, measured, known_load=is_benchmark, lost=log.lost)


def _notice_other_model(setup: Setup, recorded: list[str]) -> None:
    """A server may call its model anything, so another name is no more than a reason to look."""
    model = setup.settings.model
    ours = {PurePath(name).name.casefold() for name in model.served_names}
    if recorded and ours.isdisjoint(PurePath(name).name.casefold() for name in recorded):
        setup.notice(
            f"the server's model was {', '.join(recorded)}, and the simulated one is "
            f"{model.source}; unless they are of one shape and precision, model= is wrong"
        )
