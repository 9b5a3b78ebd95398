import csv
import json
import os
import subprocess
import sys

from experiments.backends.simulator import SimulatorBackend
from experiments.config.compose import compose_setup

QUIET = ["report=false", "wandb.mode=disabled"]


def command(name, folder, *overrides, ok=True, env=None):
    """Runs a command as a user does, from `folder`. Results go to `folder / "out"`."""
    arguments = [str(override) for override in overrides]
    if name != "report":
        arguments.append("hydra.sweep.dir=out" if "-m" in overrides else "hydra.run.dir=out")
    wandb_folders = {"WANDB_DATA_DIR": str(folder), "WANDB_CACHE_DIR": str(folder)}
    process = subprocess.run(
        [sys.executable, "-m", f"experiments.{name}", *arguments],
        cwd=folder,
        capture_output=True,
        text=True,
        env=os.environ | wandb_folders | (env or {}),
    )
    printed = process.stdout + process.stderr
    assert (process.returncode == 0) == ok, printed
    assert "Traceback" not in process.stderr, printed
    return process


def simulate(*overrides):
    """Simulates in this process, and writes nothing."""
    setup = compose_setup(list(overrides))
    return SimulatorBackend(setup).run(setup.workload())


def read(path):
    if path.suffix == ".csv":
        with path.open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))
    return json.loads(path.read_text())
