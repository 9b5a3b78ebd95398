"""What a reader must be told about a comparison: what it covers, and where not to trust it."""

import textwrap
from typing import NamedTuple

from experiments.config.sweep import suggest_metric
from experiments.reports import wording
from experiments.reports.comparison import Comparison, Point
from experiments.reports.coverage import Coverage, describe, is_cut_short
from experiments.reports.metric_names import is_total
from experiments.reports.sweep_runs import ABSENT, SweepRun

MOST_NAMED = 8  # jobs in one notice
TITLE_CHARACTERS = 110  # that fit across a figure
ONE_SEED = "With one seed there are no intervals, and nothing can be concluded beyond that seed."
COVERAGE_NAMES = {
    Coverage.STEADY: "steady",
    Coverage.UNDER_LOAD: "under load",
    Coverage.WHOLE: "whole run",
}
COVERAGE_MEANINGS = {
    Coverage.STEADY: "each run's steady window",
    Coverage.UNDER_LOAD: "whole runs, with rates that leave out warm-up and drain",
    Coverage.WHOLE: "whole runs, warm-up and drain included",
}


class Mark(NamedTuple):
    """A doubt about a point."""

    sign: str  # in tables
    name: str  # in legends
    meaning: str


OVERLOADED = Mark("*", "overloaded", wording.OVERLOADED)
NOT_SETTLED = Mark("~", "not settled", wording.NOT_SETTLED)
TOO_SHORT = Mark("?", "too short to tell", wording.TOO_SHORT)


def mark(comparison: Comparison, *points: Point) -> Mark | None:
    """Returns the gravest doubt about any run at these points."""
    results = [run.results for point in points for run in comparison.runs_at[point]]
    if any(each.get("overloaded") for each in results):
        return OVERLOADED
    if any(each.get("capacity.settled") is False for each in results):
        return NOT_SETTLED
    if any(each.get("regime") == "too_short" for each in results):
        return TOO_SHORT
    return None


def marked(comparison: Comparison, point: Point, text: str, against: Point | None = None) -> str:
    """A figure that is relative to another point, which it is set `against`, has its doubts too."""
    doubt = mark(comparison, point, against or point)
    return f"{text} {doubt.sign}" if doubt else text


def marks(comparison: Comparison) -> list[Mark]:
    """Returns the marks that some point has."""
    used = {mark(comparison, point) for point in comparison.points}
    return [each for each in (OVERLOADED, NOT_SETTLED, TOO_SHORT) if each in used]


def coverages(comparison: Comparison) -> list[Coverage]:
    """Returns those that some point has, with the best first."""
    points = [point for point in comparison.points if has_run(comparison, point)]
    return sorted({comparison.coverage([point]) for point in points}, reverse=True)


def has_run(comparison: Comparison, point: Point) -> bool:
    """False if each of its seeds was a search that found no capacity."""
    return not all(run.no_capacity for run in comparison.runs_at[point])


def coverage_name(comparison: Comparison, coverage: Coverage) -> str:
    return "window" if comparison.window else COVERAGE_NAMES[coverage]


def covered(comparison: Comparison) -> str:
    """Says what the tables' figures cover."""
    if comparison.window:
        return f"Figures cover each run {describe(comparison.window)}."
    used = coverages(comparison)
    meanings = [COVERAGE_MEANINGS[each] for each in used]
    if len(used) > 1:
        meanings = [f'{COVERAGE_MEANINGS[each]} ("{COVERAGE_NAMES[each]}")' for each in used]
    text = f"Figures cover {'; or '.join(meanings)}."
    if Coverage.STEADY in used and any(map(is_total, comparison.metrics)):
        text += " Totals are of whole runs."
    return text


def caption(comparison: Comparison) -> str:
    """Says in one line what a figure shows, since it may be taken out of the page."""
    used = coverages(comparison)
    if comparison.window:
        over = f"each run {describe(comparison.window)}"
    elif used[0] is Coverage.STEADY and len(used) > 1:
        over = "steady windows, or whole runs where there is none"
    else:
        over = "steady windows" if used[0] is Coverage.STEADY else "whole runs"
    if Coverage.UNDER_LOAD in used:
        over += " (with rates under load)"
    spread = "Means over seeds, with 95% intervals." if comparison.has_intervals else "One seed."
    return f"{origin(comparison).capitalize()}, over {over}. {spread}"


def row_title(comparison: Comparison, place: str, points: list[Point]) -> str:
    """Says what a row of distributions covers, and which of its curves are in doubt."""
    over = "steady windows" if comparison.coverage(points) is Coverage.STEADY else "whole runs"
    if comparison.window:
        over = describe(comparison.window)
    parts = [f"{place}, {over}" if place else over.capitalize()]
    for doubt in marks(comparison):
        names = [comparison.series_name(each) for each in points if mark(comparison, each) == doubt]
        if len(names) == len(points):
            parts.append(doubt.name)
        elif names:
            parts.append(f"{doubt.name}: {', '.join(names)}")
    return textwrap.shorten("; ".join(parts), TITLE_CHARACTERS)


def origin(comparison: Comparison) -> str:
    """Says whether the runs were simulated, measured, or both."""
    words = {"simulated" if run.results["simulated"] else "measured" for run in comparison.finished}
    return " and ".join(sorted(words))


def arrival_unit(comparison: Comparison) -> str:
    """Returns the unit of `workload.rate`, which is also that of a capacity."""
    units = {
        run.results.get("capacity.unit") or wording.arrival_unit(run.about, run.config)
        for run in comparison.finished
    }
    if not units:  # no search found a capacity
        units = {run.results["capacity.unit"] or "requests/s" for run in comparison.answered}
    return " or ".join(sorted(set(map(wording.stored_unit, units))))


def capacity_label(comparison: Comparison) -> str:
    return f"Capacity ({arrival_unit(comparison)})"


def versions(runs: list[SweepRun]) -> list[str]:
    return sorted({wording.version(run.about) for run in runs if run.about})


def warnings(comparison: Comparison) -> list[str]:
    """Returns what a reader must know before trusting the comparison."""
    notes = [f"{each.sign} {each.meaning}" for each in marks(comparison)]
    if hopeless := [run.name for run in comparison.answered if run.no_capacity]:
        notes.append(f"no rate meets the SLOs in {_jobs(hopeless)}; that counts as a capacity of 0")
    oracles = set()
    for point, runs in comparison.runs_at.items():
        if any(run.results.get("used_oracle") for run in runs):
            oracles.add(comparison.series_name(point))
    if oracles:
        notes.append(f"{wording.TOLD_LENGTHS}: {'; '.join(sorted(oracles))}")
    if not all(_share_a_seed(comparison, rivals) for rivals in comparison.contests().values()):
        notes.append("some rivals have no seed in common, so they cannot be paired, and tie")
    notes += _references(comparison) + _averaged(comparison)
    return notes + _mixed_code(comparison) + _left_out(comparison) + _unused(comparison)


def _references(comparison: Comparison) -> list[str]:
    notes = []
    for key in comparison.keys:
        lacking = [run for run in comparison.finished if run.settings.get(key) == ABSENT]
        if names := ", ".join(dict.fromkeys(run.about["labels"]["policy"] for run in lacking)):
            notes.append(f"{key} does not apply to {names}: the same runs stand beside each value")
    return notes


def _averaged(comparison: Comparison) -> list[str]:
    """Runs may differ in what no setting records, such as an object that a policy was given."""
    names = []
    for runs in comparison.runs_at.values():
        for run in runs:
            if any(other.seed == run.seed and other.results != run.results for other in runs):
                names.append(run.name)
    if not names:
        return []
    cause = "runs with the same recorded settings and seed have different results"
    return [f"{cause}, and are averaged as one: {_jobs(names)}"]


def _share_a_seed(comparison: Comparison, rivals: dict[str, Point]) -> bool:
    seeds = [{run.seed for run in comparison.runs_at[point]} for point in rivals.values()]
    return bool(set.intersection(*seeds))


def _mixed_code(comparison: Comparison) -> list[str]:
    notes = []
    used = versions(comparison.finished)
    if len(used) > 1:
        notes.append(f"the runs were made by different versions of Headway: {', '.join(used)}")
    hashes: dict[str, set[str]] = {}
    for run in comparison.finished:
        if run.about.get("policy_hash"):
            hashes.setdefault(run.config["policy"]["_target_"], set()).add(run.about["policy_hash"])
    for policy, its_hashes in hashes.items():
        if len(its_hashes) > 1:
            listed = ", ".join(sorted(its_hashes))
            notes.append(f"the code of {policy} differs between the runs: its hashes are {listed}")
    return notes


def _left_out(comparison: Comparison) -> list[str]:
    notes = []
    if comparison.earlier:
        notes.append(f"left out, as an earlier sweep's: {_jobs(comparison.earlier)}")
    if comparison.runless:
        notes.append(f"left out, with no run to compare: {_jobs(comparison.runless)}")
    damaged = [run for run in comparison.finished if run.damage]
    if damaged:
        jobs = _jobs([run.name for run in damaged])
        notes.append(f"only the summary is used of {jobs}: {damaged[0].damage}")

    window = comparison.window
    if window is None:
        return notes
    missing = [run.name for run in comparison.runs if run.misses_window]
    if missing:
        notes.append(f"left out, since no request arrived {describe(window)}: {_jobs(missing)}")
    cut = [run.name for run in comparison.finished if is_cut_short(window, run.results["window_s"])]
    if cut:
        notes.append(f"the window is cut short by the end of {_jobs(cut)}")
    return notes


def _unused(comparison: Comparison) -> list[str]:
    notes = []
    known = [name for name in comparison.columns() if comparison.has(name)]
    for metric in comparison.options.metrics or []:
        if metric not in known:
            notes.append(f"sweep.metrics: no run has {metric}; {suggest_metric(metric, known)}")
    if comparison.options.baseline is not None and comparison.rival_key is None:
        notes.append("sweep.baseline has no effect, since no policy or other choice varies")
    return notes


def _jobs(names: list[str]) -> str:
    listed = ", ".join(names[:MOST_NAMED])
    if len(names) > MOST_NAMED:
        listed += f" and {len(names) - MOST_NAMED:,} more"
    return f"job {listed}" if len(names) == 1 else f"jobs {listed}"
