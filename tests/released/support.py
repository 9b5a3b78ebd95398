import csv
import json
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
STORED = HERE / "stored"
NO_VIEWS = ["report=false", "wandb.mode=disabled"]


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def expected(name):
    return read_json(HERE / "expected" / f"{name}.json")


def command_line(name, *arguments):
    return [sys.executable, "-m", f"experiments.{name}", *map(str, arguments)]


def call(name, folder, *arguments):
    """Runs a command in `folder`, requires it to succeed, and returns what it printed."""
    line = command_line(name, *arguments)
    process = subprocess.run(line, cwd=folder, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def sweep(folder, *overrides):
    """Runs a sweep in `folder`, and returns the folders of its runs in order."""
    call("run", folder, "--multirun", *overrides, *NO_VIEWS, "hydra.sweep.dir=.")
    runs = [summary.parent for summary in folder.glob("*/summary.json")]
    return sorted(runs, key=lambda run: int(run.name))


def flatten(tree, prefix=""):
    """Returns the leaves of nested dicts under their dotted keys."""
    leaves = {}
    for key, value in tree.items():
        # A dict whose own keys have dots can only be addressed whole.
        if isinstance(value, dict) and value and not any("." in inner for inner in value):
            leaves |= flatten(value, f"{prefix}{key}.")
        else:
            leaves[f"{prefix}{key}"] = value
    return leaves
