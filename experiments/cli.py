"""What every command shares: Hydra, one clear message for an error, and the end of a sweep."""

import gc
import math
import os
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig

from experiments import collect_garbage_rarely, folder
from experiments.config import Invocation, Setup
from experiments.config.compose import HYDRA_VERSION, setup_from_hydra
from experiments.config.plugins import is_built_in
from experiments.reports import terminal
from research.errors import HeadwayError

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


_process = _Process()


def main(command: Command, config_name: str = "config") -> None:
    """Runs `command` once, or once for each job of a sweep. Exits non-zero if any failed."""

    def job(config: DictConfig) -> float | None:
        return _run_job(command, config)

    job.__module__ = __name__  # Hydra finds `conf` from here, whatever the command
    with_hydra = hydra.main("../conf", config_name, version_base=HYDRA_VERSION)
    try:
        with_hydra(job)()
    except KeyboardInterrupt:
        terminal.error(
            "interrupted. Runs that had finished are kept; "
            "`python -m experiments.report DIR` compares them"
        )
        sys.exit(EXIT_INTERRUPTED)
    # Freezing skips the collection at exit. A user's object may need it to close a file, and
    # without it the native libraries that torch loads print reports of leaks.
    if not _process.ran_users_code and "torch" not in sys.modules:
        gc.freeze()
    sys.exit(1 if _process.failed else 0)


def _run_job(command: Command, config: DictConfig) -> float | None:
    collect_garbage_rarely()  # a launcher's worker is not started as a command
    context = HydraConfig.get()
    invocation = Invocation(
        folder=Path(context.runtime.output_dir),
        overrides=list(context.overrides.task),
        presets=dict(context.runtime.choices),
        sweep=Path(context.sweep.dir) if context.mode == RunMode.MULTIRUN else None,
    )
    try:
        folder.set_aside_results(invocation.folder)
        setup = setup_from_hydra(config, invocation, str(context.job.config_name))
        _process.ran_users_code |= _has_users_code(setup)
        return command(setup)
    except Exception as error:
        # Raising would end a sweep, so the failure is recorded and the other jobs go on.
        _record_failure(error, invocation)
        return math.nan


def _has_users_code(setup: Setup) -> bool:
    settings = setup.settings
    plugins = [settings.policy, settings.prefill_policy, settings.router]
    return any(not is_built_in(plugin.cls) for plugin in plugins if plugin)


def _record_failure(error: Exception, invocation: Invocation) -> None:
    expected = isinstance(error, HeadwayError | OSError)
    if not expected or os.environ.get("HYDRA_FULL_ERROR") == "1":
        traceback.print_exc()
    message = str(error) if expected else f"{type(error).__name__}: {error}"
    if invocation.sweep:
        terminal.error(f"{' '.join(invocation.overrides)}: {message}")
    else:
        terminal.error(message)
    _process.failed = True
    folder.write_error(invocation.folder, message, invocation.overrides)


class SweepEnd(Callback):
    """Reports a sweep from its jobs' folders, since they may have run on other machines."""

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        from experiments.reports.sweep import report_sweep

        try:
            succeeded = report_sweep(
                Path(config.hydra.sweep.dir),
                html=bool(config.report),
                sweep=dict(config.sweep),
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
