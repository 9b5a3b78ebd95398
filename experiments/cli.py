"""What every command shares: Hydra, its folder, one clear message for an error, and its end."""

import gc
import math
import os
import shlex
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from engines.signals import on_first_stop_signal
from experiments import collect_garbage_rarely, folder
from experiments.config import Invocation, Setup, SweepSettings
from experiments.config.compose import HYDRA_VERSION, setup_from_hydra, without_keys
from experiments.config.lineup import Lineup
from experiments.config.plugins import is_built_in
from experiments.config.resolvers import resolved
from experiments.reports import terminal
from research.errors import HeadwayError
from research.settings import build

# What a command returns is the objective, for sweepers that optimise.
Command = Callable[[Setup], float | None]

EXIT_INTERRUPTED = 130
CLOCK_SLACK_S = 2  # a file's time may be coarser than this process's clock, or behind it


@dataclass
class _Process:
    """What the jobs of this process have done so far."""

    started: float = field(default_factory=time.time)
    failed: bool = False
    ran_users_code: bool = False
    folder: Path | None = None  # the run's or the sweep's, once it is held
    is_sweep: bool = False
    notices: set[str] = field(default_factory=set)  # printed, and not repeated for a later job
    until_exit: ExitStack = field(default_factory=ExitStack)


_process = _Process()


def main(command: Command, config_name: str = "config") -> None:
    """Runs `command` once, or once for each job of a sweep. Exits non-zero if any failed."""
    lineup = Lineup.of(sys.argv[1:])
    sys.argv[1:] = lineup.for_hydra(sys.argv[1:])

    def job(config: DictConfig) -> float | None:
        return _run_job(command, config, lineup)

    job.__module__ = __name__  # Hydra finds `conf` from here, whatever the command
    with_hydra = hydra.main("../conf", config_name, version_base=HYDRA_VERSION)
    try:
        with _process.until_exit, on_first_stop_signal(_interrupt):
            with_hydra(job)()
    except KeyboardInterrupt:
        terminal.error(f"interrupted. {_what_is_kept()}")
        sys.exit(EXIT_INTERRUPTED)
    # Freezing skips the collection at exit. A user's object may need it to close a file, and
    # without it the native libraries that torch loads print reports of leaks.
    if not _process.ran_users_code and "torch" not in sys.modules:
        gc.freeze()
    sys.exit(1 if _process.failed else 0)


def _interrupt() -> None:
    raise KeyboardInterrupt


def _what_is_kept() -> str:
    """Words what this command has left on disk, going by the files themselves."""
    out = _process.folder
    if out is None:
        return "Nothing had been run"
    report = _report_command(out)
    if _process.is_sweep:
        if _written_now(out, "**/summary.json"):
            return f"What had finished is kept; {report} compares the whole runs"
        return "No run had finished"
    if (out / "summary.json").exists():
        if folder.RunFolder(out).summary["run"].get("interrupted"):
            return f"What had finished is kept, as an interrupted run; {report} shows it"
        return f"The results had been written; {report} shows them"
    if any((out / name).exists() for name in folder.COMMAND_FILES):
        return f"The results had been written to {out}"
    if _written_now(out, "*/summary.json"):
        return f"Runs that had finished are kept in {out}"
    return "There was no result yet, so none is kept"


def _report_command(out: Path) -> str:
    return f"`python -m experiments.report {shlex.quote(str(out))}`"


def _written_now(out: Path, pattern: str) -> bool:
    """Returns whether any such file was written by this command, and not by an earlier one."""
    paths = [path for path in out.glob(pattern) if path.parent.name != "previous"]
    return any(path.stat().st_mtime >= _process.started - CLOCK_SLACK_S for path in paths)


def _prepare_process() -> None:
    """Does what `python -m` has done for a command, which a launcher's worker is not started as."""
    collect_garbage_rarely()
    if os.getcwd() not in sys.path:  # where a user's classes are
        sys.path.insert(0, os.getcwd())


def _run_job(command: Command, config: DictConfig, lineup: Lineup) -> float | None:
    _prepare_process()
    context = HydraConfig.get()
    invocation = Invocation(
        folder=Path(context.runtime.output_dir),
        overrides=lineup.as_typed(list(context.overrides.task)),
        presets=dict(context.runtime.choices),
        sweep=Path(context.sweep.dir) if context.mode == RunMode.MULTIRUN else None,
        command=command.__name__,
    )
    with ExitStack() as until_done:
        is_held = invocation.folder == _process.folder
        try:
            if not is_held:  # a sweep's job may outlive the sweep's own process
                until_done.enter_context(folder.claim(invocation.folder))
                is_held = True
            _set_aside(invocation.folder)
            lacking = lineup.others_keys(config.policy.get("_target_"))
            if _is_grid(context.sweeper) and not lineup.are_first(lacking, context.overrides.task):
                # It would repeat the job that has their first values.
                until_done.close()
                folder.withdraw(invocation.folder, context.output_subdir)
                return None
            config, invocation = without_keys(config, invocation, lacking)
            setup = setup_from_hydra(config, invocation, str(context.job.config_name))
            _process.ran_users_code |= _has_users_code(setup)
            with terminal.showing(setup.notices, _process.notices):
                return command(setup)
        except Exception as error:
            # Raising would end a sweep, so the failure is recorded and the other jobs go on.
            message = _show_failure(error, invocation)
            _process.failed = True
            if is_held:
                folder.write_error(invocation.folder, message, invocation.overrides)
                _offer_recovery(invocation.folder)
            return math.inf if _minimises(context.sweeper) else -math.inf


def _set_aside(out: Path) -> None:
    folder.set_aside_results(out)
    killed = folder.set_aside_journal(out)
    if killed:
        _offer_recovery(killed)


def _offer_recovery(out: Path) -> None:
    if (out / folder.JOURNAL).exists():
        terminal.notice(f"a server left its run unwritten; {_report_command(out)} recovers it")


def _is_grid(sweeper: Any) -> bool:
    return str(sweeper.get("_target_")).endswith("BasicSweeper")


def _minimises(sweeper: Any) -> bool:
    """A failed job gets the worst objective there is, since Optuna ends a sweep at a NaN."""
    direction = sweeper.get("direction")
    return str(direction).endswith("minimize")  # a word, or a member of the plugin's enum


def _drop_a_failed_optimum(path: Path) -> None:
    """Optuna names a best trial even if every one has failed."""
    if path.exists():
        best = OmegaConf.select(OmegaConf.load(path), "best_value")
        if best in (-math.inf, math.inf):
            path.unlink()


def _has_users_code(setup: Setup) -> bool:
    settings = setup.settings
    plugins = [settings.policy, settings.prefill_policy, settings.router]
    return any(not is_built_in(plugin.cls) for plugin in plugins if plugin)


def _show_failure(error: Exception, invocation: Invocation) -> str:
    """Prints why a job failed, and returns that message."""
    expected = isinstance(error, HeadwayError | OSError)
    if not expected or os.environ.get("HYDRA_FULL_ERROR") == "1":
        traceback.print_exc()
    message = str(error) if expected else f"{type(error).__name__}: {error}"
    if invocation.sweep:
        terminal.error(f"{' '.join(invocation.overrides)}: {message}")
    else:
        terminal.error(message)
    return message


def _hold(out: str) -> None:
    """Holds the folder until the command ends, or else ends the command now."""
    try:
        _process.until_exit.enter_context(folder.claim(Path(out)))
    except HeadwayError as error:
        terminal.error(str(error))
        sys.exit(1)  # Hydra would only warn of an exception
    _process.folder = Path(os.path.abspath(out))  # as Hydra gives it to a job


def _check_sweep_keys(config: DictConfig) -> None:
    """Ends the command now if they are wrong, rather than have every job say so."""
    try:
        build(SweepSettings, OmegaConf.to_object(config.sweep), "sweep")
    except HeadwayError as error:
        terminal.error(str(error))
        sys.exit(1)


class SweepEnd(Callback):
    """Takes a command's folder before Hydra writes to it, and reports a sweep at its end."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        _hold(str(config.hydra.run.dir))

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        _check_sweep_keys(config)
        _hold(str(config.hydra.sweep.dir))
        _process.is_sweep = True
        if _minimises(config.hydra.sweeper):
            terminal.notice(
                "the sweeper is looking for the lowest goodput or rate; "
                "for the highest, add hydra.sweeper.direction=maximize"
            )

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        """Reads the jobs' folders, since they may have run on other machines."""
        from experiments.reports.sweep import report_sweep

        try:
            _drop_a_failed_optimum(Path(config.hydra.sweep.dir) / "optimization_results.yaml")
            succeeded = report_sweep(
                Path(config.hydra.sweep.dir),
                html=bool(config.report),
                sweep=resolved(config.sweep),
                wandb=dict(config.wandb),
                since=_process.started - CLOCK_SLACK_S,
            )
        except Exception as error:  # Hydra would only warn
            if not isinstance(error, HeadwayError):
                traceback.print_exc()
            terminal.error(f"the sweep's report failed: {error}")
            succeeded = False
        if not succeeded:
            _process.failed = True
