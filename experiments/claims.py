"""An `experiment=` preset: a sweep, with what to draw and which numbers to put beside the published ones."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from research.settings import build


@dataclass(frozen=True, kw_only=True)
class Finding:
    what: str
    published: str
    metric: str  # a column of results.csv
    of: dict[str, Any] = field(default_factory=dict)  # the runs that have these swept values
    over: dict[str, Any] = field(default_factory=dict)  # divided by the runs that differ in these
    per: str | None = None  # or divided by another metric


@dataclass(frozen=True, kw_only=True)
class Claim:
    title: str
    command: Literal["run", "capacity"] = "run"
    axis: dict[str, str] = field(
        default_factory=dict
    )  # the swept key that goes across, and its label
    panels: dict[str, str]  # metrics and their labels; `ratio` is that of the first finding
    variant: str | None = None  # to sweep over, where several keys change together
    findings: list[Any]

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Claim | None":
        if not config.get("experiment"):
            return None
        claim = build(cls, config["experiment"], "experiment")
        return replace(
            claim, findings=[build(Finding, each, "experiment.findings") for each in claim.findings]
        )
