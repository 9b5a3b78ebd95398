"""An `experiment=` preset: what a sweep draws, and the numbers it sets beside published ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from research.settings import build


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One published number, and how to compute ours from the sweep."""

    what: str
    published: str
    metric: str  # a column of results.csv
    of: dict[str, Any] = field(default_factory=dict)  # the runs that have these swept values
    over: dict[str, Any] = field(default_factory=dict)  # divided by the runs that differ in these
    per: str | None = None  # or divided by another metric


@dataclass(frozen=True, kw_only=True)
class Claim:
    """The `experiment.*` keys."""

    title: str
    command: Literal["run", "capacity"] = "run"
    axis: dict[str, str] = field(default_factory=dict)  # the swept key that goes across: its label
    panels: dict[str, str]  # metrics and their labels; `ratio` is that of the first finding
    variant: str | None = None  # to sweep over, where several keys change together
    findings: list[Finding]

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Claim | None":
        """Returns the checked claim of a whole config, or None if it is not an experiment's."""
        if not config.get("experiment"):
            return None
        claim = build(cls, config["experiment"], "experiment")
        findings = [build(Finding, each, "experiment.findings") for each in claim.findings]
        return replace(claim, findings=findings)
