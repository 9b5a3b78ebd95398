"""`python -m experiments.capacity`: the highest rate that meets the SLOs with a stable queue."""

from experiments import cli, folder
from experiments.backends import open_backend
from experiments.config import Setup
from experiments.planning.rates import RateSearch, search_rates
from experiments.reports import terminal, wording
from experiments.reports.run import publish, show_users_policy, show_with_warnings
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
    with open_backend(setup) as backend, terminal.progress("Rates tried", None) as advance:
        search = search_rates(setup, backend, advance)
    if search.failed is None:
        raise InputError(
            "every rate met the SLOs: the workload is too short to load the server; "
            "raise workload.requests"
        )
    binding = search.probes[search.failed]
    _write(setup, search, binding)

    invocation = setup.invocation
    who = " ".join(invocation.overrides) if invocation.sweep else setup.labels.policy
    how = "simulated" if setup.settings.backend == "simulator" else "measured"
    limits = " and ".join(binding)
    if search.passed is None or search.best is None:
        terminal.say(
            f"{who}: no rate meets the SLOs. "
            f"Even {search.failed:.3g} requests/s fails on {limits} ({how})"
        )
        return 0.0
    rate = wording.amount(search.passed)
    terminal.say(f"{who}: {rate} requests/s ({how}). Any more fails on {limits}")
    if not invocation.sweep:
        show_with_warnings(search.best.summary)
        terminal.say(f"Results are in {invocation.folder}")
    publish(setup)
    return search.passed


def _write(setup: Setup, search: RateSearch, binding: list[str]) -> None:
    """Writes capacity.json, and the run at that rate, for the report and for comparing policies."""
    out = setup.invocation.folder
    if search.best:
        summary = search.best.summary
        summary["config"] = setup.with_keys(workload={"rate": search.passed}).settings.config
        summary["capacity"] = {"rate_per_s": search.passed, "binding": " and ".join(binding)}
        folder.write_run(out, search.best)
    probes = sorted(search.probes.items())
    result = {
        "rate_per_s": search.passed,
        "binding": binding,
        "probes": [{"rate_per_s": rate, "broken": broken} for rate, broken in probes],
        "overrides": setup.invocation.overrides,
    }
    folder.write_json(out / "capacity.json", result)


if __name__ == "__main__":
    cli.main(capacity)
