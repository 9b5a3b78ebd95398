"""A sweep's runs side by side. It works out its axes from what varied."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import OmegaConf

from experiments.config import SweepSettings
from experiments.config.claims import Claim
from experiments.folder import RESULT_FILES, RunFolder, read_json
from research.errors import InputError
from research.results.metrics import summarize_requests

Row = dict[str, Any]
DETAILS = (
    "config",
    "run",
    "unfinished",
    "tenants",
    "replicas",
    "format_version",
)  # of a summary, and not compared
LOAD_KEYS = ("workload.rate", "workload.concurrency", "workload.speedup")


def flatten(tree: Mapping[str, Any], separator: str = ".") -> Row:
    flat: Row = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= {
                f"{key}{separator}{inner}": leaf
                for inner, leaf in flatten(value, separator).items()
            }
        else:
            flat[key] = value
    return flat


@dataclass(frozen=True)
class Estimate:
    mean: float
    half_width: float | None  # of the 95% interval; None from a single seed

    @classmethod
    def of(cls, values: list[float | None]) -> "Estimate | None":
        known = [value for value in values if value is not None]
        if len(known) < 2:
            return cls(known[0], None) if known else None
        from scipy.special import stdtrit

        return cls(
            float(np.mean(known)),
            float(stdtrit(len(known) - 1, 0.975) * np.std(known, ddof=1) / len(known) ** 0.5),
        )


@dataclass(frozen=True)
class Point:
    settings: dict[str, str]  # its overrides
    folder: str
    results: Row
    error: str = ""


class Comparison:
    def __init__(self, sweep: Path, options: SweepSettings, since: float = 0) -> None:
        """`since` leaves out what an earlier sweep wrote to the same folder."""
        files = [path for name in ("summary.json", "error.json") for path in sweep.rglob(name)]
        started = sweep.glob("*/.hydra/overrides.yaml")  # a job that was killed left nothing else
        files += [
            path
            for path in started
            if not any((path.parents[1] / name).exists() for name in RESULT_FILES)
        ]
        files = [
            path
            for path in files
            if path.parent.name != "previous" and path.stat().st_mtime >= since
        ]
        self.points = [_read(path, sweep, options.warmup_s) for path in files]
        self.points.sort(key=lambda point: (len(point.folder), point.folder))
        self.finished = [point for point in self.points if not point.error]
        keys = dict.fromkeys(key for point in self.points for key in point.settings)
        self.varied = [
            key for key in keys if len({point.settings.get(key) for point in self.points}) > 1
        ]
        self.keys = [key for key in self.varied if key != "seed"]
        numeric = [
            key
            for key in self.keys
            if all(_is_number(point.settings.get(key)) for point in self.finished)
        ]
        self.claim = (
            Claim.of(read_json(sweep / self.finished[0].folder / "summary.json")["config"])
            if self.finished
            else None
        )
        preferred = (*(self.claim.axis if self.claim else ()), *LOAD_KEYS, *numeric)
        self.axis = next((key for key in preferred if key in numeric), None)

        self.cells: dict[tuple[str, ...], list[Point]] = {}  # runs that differ only in their seeds
        for point in self.finished:
            self.cells.setdefault(
                tuple(point.settings.get(key, "default") for key in self.keys), []
            ).append(point)
        self.rival_key = next(
            (key for key in ("policy", "policy._target_") if key in self.keys), None
        )
        rivals = [point.settings.get(self.rival_key or "") for point in self.finished]
        if self.rival_key and options.baseline and options.baseline not in rivals:
            raise InputError(
                f"sweep.baseline is {options.baseline}, which is not among the sweep's finished policies"
            )
        self.baseline = (options.baseline or rivals[0]) if self.rival_key and rivals else None

    def in_order(self) -> list[tuple[str, ...]]:
        """Rivals at the same load stand together."""
        return sorted(
            self.cells, key=lambda cell: float(cell[self.keys.index(self.axis)]) if self.axis else 0
        )

    def estimate(self, cell: tuple[str, ...], metric: str) -> Estimate | None:
        return Estimate.of([point.results.get(metric) for point in self.cells[cell]])

    def ratio(
        self, cell: tuple[str, ...], metric: str, over: Mapping[str, Any], per: str | None = None
    ) -> Estimate | None:
        """To the cell with the values in `over`, paired by seed: both saw the same arrivals, so their luck cancels."""
        other = tuple(str(over.get(key, value)) for key, value in zip(self.keys, cell, strict=True))
        if (other == cell and not per) or other not in self.cells:
            return None
        base = {
            point.settings.get("seed"): point.results.get(per or metric)
            for point in self.cells[other]
        }
        pairs = [
            (point.results.get(metric), base.get(point.settings.get("seed")))
            for point in self.cells[cell]
        ]
        return Estimate.of([ours / theirs for ours, theirs in pairs if ours is not None and theirs])

    def against_baseline(self, cell: tuple[str, ...], metric: str) -> Estimate | None:
        """The relative difference."""
        ratio = self.ratio(cell, metric, {self.rival_key or "": self.baseline})
        return ratio and Estimate(ratio.mean - 1, ratio.half_width)

    def overloaded(self, cell: tuple[str, ...]) -> bool:
        return any(point.results["overloaded"] for point in self.cells[cell])

    def series_name(self, cell: tuple[str, ...]) -> str:
        parts = zip(self.keys, cell, strict=True)
        named = [
            value
            if "." not in key or not _is_number(value)
            else f"{key.rpartition('.')[2]}={value}"
            for key, value in parts
            if key != self.axis
        ]
        return ", ".join(named) or "all runs"

    def columns(self) -> dict[str, list[Any]]:
        """`results.csv`: one row for each job, failed ones included."""
        rows = [
            {"run": point.folder}
            | {key: point.settings.get(key) for key in self.varied}
            | point.results
            | {"error": point.error}
            for point in self.points
        ]
        names = [
            name for name in dict.fromkeys(name for row in rows for name in row) if name != "error"
        ]
        return {name: [row.get(name) for row in rows] for name in (*names, "error")}


def _read(path: Path, sweep: Path, warmup_s: float) -> Point:
    if path.name == "overrides.yaml":
        return Point(
            _settings(OmegaConf.load(path)),
            path.parents[1].name,
            {},
            "it was stopped before it ended",
        )
    content, folder = read_json(path), str(path.parent.relative_to(sweep))
    if path.name == "error.json":
        return Point(_settings(content["overrides"]), folder, {}, content["error"])
    settings = _settings(content["run"]["overrides"])
    if warmup_s:
        requests = RunFolder(path.parent).requests()
        if not (later := requests["arrival_s"] >= warmup_s).any():
            raise InputError(f"sweep.warmup_s={warmup_s} leaves no requests in {path.parent}")
        content |= summarize_requests(
            {name: values[later] for name, values in requests.items()},
            content["duration_s"] - warmup_s,
        )
    kept = {key: value for key, value in content.items() if key not in DETAILS}
    return Point(settings, folder, {"simulated": content["run"]["simulated"]} | flatten(kept))


def _settings(overrides: Any) -> dict[str, str]:
    return {
        key.lstrip("+"): value
        for key, _, value in (override.partition("=") for override in overrides)
    }


def _is_number(text: str | None) -> bool:
    try:
        return bool(np.isfinite(float(text or "")))
    except ValueError:
        return False
