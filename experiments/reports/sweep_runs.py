"""Reads what the runs of a sweep left in their folders, whether they finished or not."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from experiments.folder import RESULT_FILES, RunFolder, read_json
from research.results.window import Window

# The parts of a summary that are not compared between runs.
DETAILS = ("config", "run", "unfinished", "tenants", "replicas", "format_version")


@dataclass(frozen=True)
class SweepRun:
    """One run of a sweep. It has either results or an error."""

    folder: str  # relative to the sweep's
    overrides: dict[str, str]
    results: dict[str, Any] = field(default_factory=dict)  # its summary, under dotted keys
    error: str = ""

    @property
    def seed(self) -> str | None:
        return self.overrides.get("seed")


def flatten(tree: Mapping[str, Any], separator: str = ".") -> dict[str, Any]:
    """Returns the leaves of nested mappings, each under the joined keys that lead to it."""
    leaves = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            for inner_key, leaf in flatten(value, separator).items():
                leaves[f"{key}{separator}{inner_key}"] = leaf
        else:
            leaves[key] = value
    return leaves


def read_runs(sweep: Path, warmup_s: float, since: float) -> list[SweepRun]:
    """Returns the sweep's runs in order, without the requests that arrived before `warmup_s`.

    Files older than the timestamp `since` are those of an earlier sweep, and are left out.
    """

    def current(paths: Iterable[Path]) -> list[Path]:
        not_set_aside = [path for path in paths if path.parent.name != "previous"]
        return [path for path in not_set_aside if path.stat().st_mtime >= since]

    runs = []
    for path in current(sweep.rglob("summary.json")):
        runs.append(_read_finished(path.parent, sweep, warmup_s))
    for path in current(sweep.rglob("error.json")):
        failure = read_json(path)
        name = str(path.parent.relative_to(sweep))
        runs.append(SweepRun(name, _by_key(failure["overrides"]), error=failure["error"]))
    # A run that was killed left only what Hydra wrote as it started.
    for path in current(sweep.glob("*/.hydra/overrides.yaml")):
        folder = path.parent.parent
        if not any((folder / name).exists() for name in RESULT_FILES):
            overrides = _by_key(OmegaConf.load(path))
            runs.append(SweepRun(folder.name, overrides, error="it was stopped before it ended"))
    return sorted(runs, key=lambda run: (len(run.folder), run.folder))  # 9 comes before 10


def _read_finished(folder: Path, sweep: Path, warmup_s: float) -> SweepRun:
    run = RunFolder(folder)
    summary = run.summary
    if summary["run"].get("interrupted"):
        overrides = _by_key(summary["run"]["overrides"])
        return SweepRun(str(folder.relative_to(sweep)), overrides, error="it was interrupted")
    if warmup_s:
        summary = summary | run.summarize(Window(warmup_s))
    compared = {key: value for key, value in summary.items() if key not in DETAILS}
    results = {"simulated": summary["run"]["simulated"]} | flatten(compared)
    return SweepRun(str(folder.relative_to(sweep)), _by_key(summary["run"]["overrides"]), results)


def _by_key(overrides: Iterable[Any]) -> dict[str, str]:
    values = {}
    for override in overrides:
        key, _, value = override.partition("=")
        values[key.lstrip("+")] = value
    return values
