"""`python -m experiments.capacity`: the highest rate that is sustained within the SLOs."""

from experiments import cli, folder
from experiments.backends import open_backend
from experiments.config import Setup
from experiments.planning import settling
from experiments.planning.rates import Capacity, RateSearch, workload_keys
from experiments.planning.slo import describe_limits
from experiments.reports import terminal, wording
from experiments.reports.run import as_shown, publish, show_users_policy, show_with_warnings
from research.errors import InputError


def capacity(setup: Setup) -> float:
    """Returns the rate, or 0 if none will do, for sweepers that optimise."""
    traffic = setup.settings.traffic
    if traffic.concurrency or traffic.end_rate or traffic.arrivals == "all_at_once":
        raise InputError(
            "capacity sets the rate itself, "
            "so workload.concurrency, .end_rate and all_at_once cannot apply"
        )
    show_users_policy(setup)
    workload = setup.workload()
    unit = workload.rate_unit
    with open_backend(setup) as backend:
        found = RateSearch(setup, backend, unit).run(len(workload.jobs))
    bracket = found.bracket
    if bracket.failed is None:
        raise InputError(
            f"every rate met the SLOs, since {settling.too_few(setup, bracket.requests)}"
        )
    _write(setup, found, unit)
    _show(setup, found, unit)
    if bracket.best:
        publish(setup)
    return bracket.passed or 0.0


def _write(setup: Setup, found: Capacity, unit: str) -> None:
    """Writes capacity.json, and the run at that rate, for the report and for comparing policies."""
    out = setup.invocation.folder
    bracket = found.bracket
    answer = {"rate_per_s": bracket.passed, "unit": unit, "settled": found.settled}
    if bracket.best and bracket.passed:
        summary = bracket.best.summary
        keys = workload_keys(setup, bracket.passed, bracket.requests)
        summary["config"] = setup.with_keys(workload=keys).settings.config
        summary["capacity"] = answer | {"binding": " and ".join(bracket.binding)}
        if not found.settled:
            summary["run"]["notices"].append(settling.why_unsettled(setup, bracket.requests))
        folder.write_run(out, bracket.best)
    probes = sorted(bracket.probes.items())
    lengths = found.by_length.items()
    details = {
        "binding": bracket.binding,
        "probes": [{"rate_per_s": rate, "broken": broken} for rate, broken in probes],
        "lengths": [{"requests": requests, "rate_per_s": rate} for requests, rate in lengths],
        "overrides": setup.invocation.overrides,
    }
    folder.write_json(out / "capacity.json", answer | details)


def _show(setup: Setup, found: Capacity, unit: str) -> None:
    invocation = setup.invocation
    bracket = found.bracket
    who = " ".join(invocation.overrides) if invocation.sweep else setup.labels.policy
    how = "simulated" if setup.settings.backend == "simulator" else "measured"
    basis = f"{how}, over {bracket.requests:,} requests"
    if not found.settled:
        basis += ", NOT SETTLED"
    limits = " and ".join(bracket.binding)
    if bracket.best is None:
        terminal.say(
            f"{who}: no rate meets the SLOs. "
            f"Even {bracket.failed:.3g} {unit} fails on {limits} ({basis})"
        )
        return

    rate = wording.amount(bracket.passed)
    terminal.say(f"{who}: {rate} {unit} ({basis}). Any more fails on {limits}")
    if invocation.sweep:
        for notice in bracket.best.summary["run"]["notices"]:
            terminal.notice(notice)
        return
    terminal.say(f"It was held to: {describe_limits(setup.settings.config)}")
    show_with_warnings(as_shown(setup, bracket.best.summary))
    terminal.say(f"Results are in {invocation.folder}")


if __name__ == "__main__":
    cli.main(capacity)
