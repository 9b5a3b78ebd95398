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

from experiments import folder, terminal
from experiments.config import Invocation, Setup
from research.errors import HeadwayError

Command = Callable[[Setup], float | None]


@dataclass
class _Outcome:
    failed: bool = False
    started: float = field(default_factory=time.time)


_outcome = _Outcome()


def main(command: Command, config_name: str = "config") -> None:
    """Runs `command` once, or once for each job of a sweep. Exits non-zero if any failed."""

    def job(config: DictConfig) -> float | None:
        return _run_job(command, config)

    job.__module__ = __name__  # Hydra finds `conf` from here, whatever the command
    try:
        hydra.main(config_path="../conf", config_name=config_name, version_base="1.3")(job)()
    except KeyboardInterrupt:
        terminal.error(
            "interrupted. Runs that had finished are kept; `python -m experiments.report DIR` compares them"
        )
        sys.exit(130)
    sys.exit(int(_outcome.failed))


def _run_job(command: Command, config: DictConfig) -> float | None:
    gc.set_threshold(
        1_000_000, 50, 100
    )  # a run keeps millions of objects, and would scan them over and over
    context = HydraConfig.get()
    sweep = Path(context.sweep.dir) if context.mode == RunMode.MULTIRUN else None
    invocation = Invocation(
        Path(context.runtime.output_dir),
        list(context.overrides.task),
        dict(context.runtime.choices),
        sweep,
    )
    try:
        folder.set_aside_results(invocation.folder)
        return command(Setup(config, invocation))
    except Exception as error:
        # Raising would end a sweep, so the failure is recorded and the other jobs go on.
        expected = isinstance(error, HeadwayError | OSError)
        if not expected or os.environ.get("HYDRA_FULL_ERROR") == "1":
            traceback.print_exc()
        message = str(error) if expected else f"{type(error).__name__}: {error}"
        terminal.error(f"{' '.join(invocation.overrides)}: {message}" if sweep else message)
        _outcome.failed = True
        folder.write_error(invocation, message)
        return math.nan


class SweepEnd(Callback):
    """Goes by the jobs' folders, since they may have run in other processes or on other machines."""

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        from experiments.reports.sweep import report_sweep

        try:
            options = {
                "html": bool(config.report),
                "sweep": dict(config.sweep),
                "wandb": dict(config.wandb),
            }
            _outcome.failed |= not report_sweep(
                Path(config.hydra.sweep.dir), since=_outcome.started - 2, **options
            )  # type: ignore[arg-type]
        except Exception as error:  # Hydra would only warn
            if not isinstance(error, HeadwayError):
                traceback.print_exc()
            terminal.error(f"the sweep's report failed: {error}")
            _outcome.failed = True
