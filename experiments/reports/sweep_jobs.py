"""Finds the jobs in a sweep's folder, and tells them from those that an earlier sweep left."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

# A job leaves the first as it starts, and one of the others as it ends.
STARTED = ".hydra/overrides.yaml"
ENDED = ("summary.json", "capacity.json", "error.json")
TRACES = (STARTED, *ENDED)


def find_jobs(sweep: Path, since: float) -> tuple[list[Path], list[Path]]:
    """Returns the folders of the sweep's jobs in order, and those of an earlier sweep's.

    Earlier are the jobs that wrote nothing after the timestamp `since`, and those that the
    `multirun.yaml` beside them does not ask for. Its content counts, and not its time, which a
    copy of the folder does not keep.
    """
    found = {path.parent for name in ENDED for path in sweep.rglob(name)}
    found |= {path.parent.parent for path in sweep.glob(f"*/{STARTED}")}
    jobs = [job for job in found if job == sweep or job.name != "previous"]
    jobs.sort(key=lambda job: (job.parent, len(job.name), job.name))  # 9 comes before 10

    earlier = {job for job in jobs if _last_written(job) < since}
    for parent in {job.parent for job in jobs if job != sweep}:
        earlier.update(_not_asked_for([job for job in jobs if job.parent == parent], parent))
    return [job for job in jobs if job not in earlier], [job for job in jobs if job in earlier]


def overrides_at_start(job: Path) -> dict[str, str]:
    """Returns the overrides that Hydra noted as the job started, or none if they are lost."""
    try:
        return by_key(_read_yaml(job / STARTED))
    except Exception:  # a damaged file raises many kinds
        return {}


def by_key(overrides: Iterable[Any]) -> dict[str, str]:
    values = {}
    for override in overrides:
        key, _, value = str(override).partition("=")
        values[key.lstrip("+")] = value
    return values


@dataclass(frozen=True)
class _Grid:
    """What a sweep was asked to run."""

    jobs: float  # infinite if their number is not known
    choices: dict[str, set[str]] | None = None  # for each key, if they can be listed

    def asks_for(self, job: Path) -> bool:
        if int(job.name) >= self.jobs:
            return False
        overrides = overrides_at_start(job)
        if self.choices is None or not overrides:
            return True
        if overrides.keys() != self.choices.keys():
            return False
        return all(value in self.choices[key] for key, value in overrides.items())


def _not_asked_for(jobs: list[Path], sweep: Path) -> list[Path]:
    try:
        grid = _read_grid(sweep / "multirun.yaml")
    except Exception:  # it is missing or damaged, or has a sweep that cannot be listed
        return []
    numbered = [job for job in jobs if job.name.isdecimal()]
    strangers = [job for job in numbered if not grid.asks_for(job)]
    if strangers == numbered:  # the last sweep started no job, so these are still one sweep
        return []
    return strangers


def _read_grid(path: Path) -> _Grid:
    hydra = _read_yaml(path)["hydra"]
    sweeper = hydra["sweeper"]
    if not sweeper["_target_"].endswith("BasicSweeper"):
        return _Grid(sweeper.get("n_trials", math.inf))

    lines = [f"{key}={values}" for key, values in (sweeper["params"] or {}).items()]
    values_of = {}
    for override in OverridesParser.create().parse_overrides(lines + hydra["overrides"]["task"]):
        key = override.get_key_element().lstrip("+")
        if override.is_sweep_override():
            values_of[key] = list(override.sweep_string_iterator())
        else:
            values_of[key] = [override.get_value_element_as_str()]
    jobs = math.prod(len(values) for values in values_of.values())
    return _Grid(jobs, {key: set(values) for key, values in values_of.items()})


def _last_written(job: Path) -> float:
    return max((job / name).stat().st_mtime for name in TRACES if (job / name).exists())


def _read_yaml(path: Path) -> Any:
    return OmegaConf.to_container(OmegaConf.load(path))
