"""Runs the commands of this checkout of Headway, and of another that it is timed beside."""

import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from experiments.config.commands import BenchSettings
from experiments.config.compose import path_override
from research.errors import HeadwayError, InputError

THIS_CHECKOUT = Path(__file__).parents[2]
MOST_ERROR_CHARS = 500


def baseline_checkout(options: BenchSettings) -> Path | None:
    """Returns the folder that `bench.baseline` names, if it is set."""
    if options.baseline is None:
        return None
    checkout = Path(options.baseline).expanduser().resolve()
    if not (checkout / "experiments/bench.py").is_file():
        raise InputError(f"bench.baseline: {options.baseline} is not a checkout of Headway")
    return checkout


def run_command(checkout: Path, name: str, overrides: Iterable[str], out: Path) -> None:
    """Runs the checkout's `python -m experiments.NAME`, from there. Paths must be absolute."""
    command = [sys.executable, "-m", f"experiments.{name}", *overrides]
    command += ["wandb.mode=disabled", path_override("hydra.run.dir", out)]
    run_process(f"{name} in {checkout}", command, checkout, PYTHONPATH=str(checkout))


def run_process(name: str, command: list[str], cwd: Path | None = None, **variables: str) -> None:
    """Prints nothing. Raises a `HeadwayError` with the process's last words if it fails."""
    env = os.environ | variables
    process = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    if process.returncode:
        raise HeadwayError(f"{name} failed: {process.stderr.strip()[-MOST_ERROR_CHARS:]}")
