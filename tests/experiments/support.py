import csv
import json
import os
import subprocess
import sys

QUIET = ["report=false", "wandb.mode=disabled"]


def command(name, folder, *overrides, ok=True, env=None):
    """As a user runs it, from `folder`. Results go to `folder / "out"`."""
    where = [f"hydra.{'sweep' if '-m' in overrides else 'run'}.dir=out"] * (name != "report")
    process = subprocess.run(
        [sys.executable, "-m", f"experiments.{name}", *map(str, overrides), *where],
        cwd=folder,
        capture_output=True,
        text=True,
        env=os.environ
        | {"WANDB_DATA_DIR": str(folder), "WANDB_CACHE_DIR": str(folder)}
        | (env or {}),
    )
    assert (process.returncode == 0) == ok and "Traceback" not in process.stderr, (
        process.stdout + process.stderr
    )
    return process


def read(path):
    if path.suffix == ".csv":
        with path.open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))
    return json.loads(path.read_text())
