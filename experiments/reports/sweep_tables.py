"""A sweep in words and small tables, the same for the terminal and the report."""

from collections.abc import Mapping
from typing import Any

from experiments.config.claims import Claim, Finding
from experiments.reports import wording
from experiments.reports.comparison import CAPACITY, Comparison, Estimate, Point, short_override
from experiments.reports.wording import UNKNOWN, Formatter, Grid

LATENCY_COLUMNS = {
    "ttft_s.mean": "TTFT",
    "ttft_s.p99": "TTFT p99",
    "tpot_s.mean": "TPOT",
    "itl_s.p99": "ITL p99",
    "e2e_s.mean": "E2E",
}
METRIC_COLUMNS = LATENCY_COLUMNS | {"output_tokens_per_s": "Tokens/s", "slo_attainment": "SLO met"}
FINDING_LABELS = 3  # leading columns of `findings` that are text
TIE = 0.01  # a mean this close to the best, as a share of it, also wins


def metrics(comparison: Comparison, *, intervals: bool) -> Grid:
    """Tabulates the main metrics of each point. A star marks the points that were overloaded."""
    columns = METRIC_COLUMNS
    if comparison.has_capacity:
        columns = {CAPACITY: "Capacity (requests/s)"} | columns
    rows = []
    for point in comparison.points:
        row = list(point)
        for metric in columns:
            estimate = comparison.estimate(point, metric)
            formatter = wording.format_of(metric)
            if intervals:
                row.append(_with_interval(estimate, formatter))
            else:
                row.append(formatter(estimate.mean) if estimate else UNKNOWN)
        rows.append([*row, _finished_of_submitted(comparison, point)])
    keys = [key.removeprefix("workload.").removeprefix("policy.") for key in comparison.keys]
    return [*keys, *columns.values(), "Finished"], rows


def _finished_of_submitted(comparison: Comparison, point: Point) -> str:
    runs = comparison.runs_at[point]
    finished = sum(run.results["requests.finished"] for run in runs)
    submitted = sum(run.results["requests.submitted"] for run in runs)
    star = " *" if comparison.overloaded(point) else ""
    return f"{finished:,}/{submitted:,}{star}"


def findings(comparison: Comparison, claim: Claim) -> Grid:
    """Sets each published number beside ours, at every point that it is about."""
    rows = []
    for finding in claim.findings:
        lead = [finding.what, finding.published]
        for point in comparison.points:
            overrides = comparison.overrides(point)
            if not _agrees(overrides, finding.of):
                continue
            ours = _our_number(comparison, point, finding)
            if ours == UNKNOWN:  # such as the point that the others are divided by
                continue
            free_keys = [key for key in overrides if key not in finding.of]
            where = ", ".join(short_override(key, overrides[key]) for key in free_keys)
            rows.append([*lead, where, ours])
            lead = ["", ""]  # only a finding's first row names it
    return ["", "Published", "At", f"Ours ({origin(comparison)})"], rows


def _agrees(overrides: dict[str, str], wanted: Mapping[str, Any]) -> bool:
    """A key that was not swept agrees with any value."""
    return all(overrides[key] == str(wanted[key]) for key in wanted if key in overrides)


def _our_number(comparison: Comparison, point: Point, finding: Finding) -> str:
    if finding.over or finding.per:
        ratio = comparison.ratio(point, finding.metric, finding.over, finding.per)
        return _with_interval(ratio, wording.times)
    estimate = comparison.estimate(point, finding.metric)
    return _with_interval(estimate, wording.format_of(finding.metric))


def winners(comparison: Comparison, policy_key: str) -> Grid:
    """Tabulates the best policy by each metric, among the points that differ in nothing else."""
    contests: dict[tuple[str, ...], dict[str, Point]] = {}
    for point in comparison.points:
        overrides = comparison.overrides(point)
        policy = overrides.pop(policy_key)
        contests.setdefault(tuple(overrides.values()), {})[policy] = point
    rows = []
    for shared_values, entrants in contests.items():
        best = [_best(comparison, entrants, metric) for metric in METRIC_COLUMNS]
        rows.append([*shared_values, *best])
    shared_keys = [key for key in comparison.keys if key != policy_key]
    return [*shared_keys, *METRIC_COLUMNS.values()], rows


def _best(comparison: Comparison, entrants: dict[str, Point], metric: str) -> str:
    lower_is_better = metric in LATENCY_COLUMNS
    costs = {}
    for policy, point in entrants.items():
        estimate = comparison.estimate(point, metric)
        if estimate:
            costs[policy] = estimate.mean if lower_is_better else -estimate.mean
    if not costs:
        return UNKNOWN
    least = min(costs.values())
    return ", ".join(policy for policy, cost in costs.items() if cost <= least + TIE * abs(least))


def changes(comparison: Comparison) -> Grid:
    """Tabulates how each latency differs from the baseline's."""
    rows = []
    for point in comparison.points:
        estimates = [comparison.against_baseline(point, metric) for metric in LATENCY_COLUMNS]
        if any(estimates):
            rows.append([*point, *(_with_interval(each, wording.percent) for each in estimates)])
    return [*comparison.keys, *LATENCY_COLUMNS.values()], rows


def origin(comparison: Comparison) -> str:
    """Says whether the runs were simulated, measured, or both."""
    words = {"simulated" if run.results["simulated"] else "measured" for run in comparison.finished}
    return " and ".join(sorted(words))


def warnings(comparison: Comparison) -> list[str]:
    """Returns what a reader must know before trusting the comparison."""
    notes = []
    if comparison.any_overloaded:
        notes.append(f"* {wording.OVERLOADED}")
    oracles = set()
    for point, runs in comparison.runs_at.items():
        if runs[0].results["used_oracle"]:
            oracles.add(comparison.series_name(point))
    if oracles:
        notes.append(f"{wording.TOLD_LENGTHS}: {'; '.join(sorted(oracles))}")
    if comparison.warmup_s:
        early = f"requests that arrived in the first {comparison.warmup_s:g} s"
        notes.append(f"{early} are left out, except from ITL")
    return notes


def _with_interval(estimate: Estimate | None, formatter: Formatter) -> str:
    if estimate is None:
        return UNKNOWN
    mean = formatter(estimate.mean)
    if not estimate.half_width:
        return mean
    if formatter in (wording.seconds, wording.amount):  # a share is shorter than a second unit
        return f"{mean} ±{estimate.half_width / estimate.mean:.0%}"
    without_unit = formatter(estimate.half_width).rstrip("%x")
    return f"{mean} ±{without_unit}"
