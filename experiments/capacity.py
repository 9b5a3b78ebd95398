"""`python -m experiments.capacity`: the highest request rate that meets the SLOs with a stable queue."""

from collections.abc import Callable

from experiments import cli, folder, terminal, wording
from experiments.backends import open_backend
from experiments.backends.run import Run
from experiments.config import SLO, Setup
from experiments.reports.run import publish
from research.errors import InputError
from research.workloads.client import Workload

PRECISION = 0.02
MAX_DOUBLINGS = 12  # from the starting rate, either way


def broken_limits(run: Run, workload: Workload, slo: SLO) -> list[str]:
    summary, table, broken = run.summary, run.results.requests, []
    if summary["slo_attainment"] < slo.attainment:
        limits = [job.tier.ttft_s or float("inf") for job in workload.jobs]
        ttft_misses = int(((table["ttft_s"] > limits) & (table["status"] == "finished")).sum())
        submitted = summary["requests"]["submitted"]
        unfinished = submitted - summary["requests"]["finished"]
        others = round(submitted * (1 - summary["slo_attainment"])) - unfinished - ttft_misses
        causes = {
            "unfinished requests": unfinished,
            "slo.ttft_s": ttft_misses,
            "slo.tpot_s": others,
        }
        broken.append(max(causes, key=causes.__getitem__))
    if slo.itl_p99_s and (summary["itl_s"]["p99"] or 0) > slo.itl_p99_s:
        broken.append("slo.itl_p99_s")
    if slo.queue_p50_s and (summary["queue_s"]["p50"] or 0) > slo.queue_p50_s:
        broken.append("slo.queue_p50_s")
    return broken + ["a stable queue"] * summary["overloaded"]


def search(
    passes: Callable[[float], bool], start: float, lowest: float
) -> tuple[float | None, float | None]:
    """The highest rate that passed and the lowest that failed. Doubles or halves, then bisects."""
    good: float | None = None
    bad: float | None = None
    rate = start
    while lowest <= rate <= start * 2**MAX_DOUBLINGS:
        good, bad = (rate, bad) if passes(rate) else (good, rate)
        if good and bad and bad <= good * (1 + PRECISION):
            break
        rate = (good * bad) ** 0.5 if good and bad else rate * 2 if good else rate / 2
    return good, bad


def capacity(setup: Setup) -> float:
    if (
        setup.traffic.concurrency
        or setup.traffic.end_rate
        or setup.traffic.arrivals == "all_at_once"
    ):
        raise InputError(
            "capacity sets the rate itself, so workload.concurrency, .end_rate and all_at_once cannot apply"
        )
    probes: dict[float, list[str]] = {}
    best: list[Run] = []
    with open_backend(setup) as backend, terminal.progress("Rates tried", None) as advance:

        def passes(rate: float) -> bool:
            workload = setup.workload(rate=rate)
            run = backend.run(workload)
            probes[rate] = broken_limits(run, workload, setup.slo)
            if not probes[rate]:
                run.summary["config"] = setup.config | {
                    "workload": setup.config["workload"] | {"rate": rate}
                }
                best[:] = [run]
            advance(1)
            return not probes[rate]

        start = setup.traffic.rate or 1.0
        lowest = start / (
            2**MAX_DOUBLINGS if setup.backend == "simulator" else 4
        )  # the others wait in real time
        good, bad = search(passes, start, lowest)
    if bad is None:
        raise InputError(
            "every rate met the SLOs: the workload is too short to load the server; raise workload.requests"
        )

    binding = probes[bad]
    result = {
        "rate_per_s": good,
        "binding": binding,
        "probes": [{"rate_per_s": rate, "broken": probes[rate]} for rate in sorted(probes)],
    }
    for run in best:  # the run at that rate, for the report and for comparing policies
        run.summary["capacity"] = {"rate_per_s": good, "binding": " and ".join(binding)}
        folder.write_run(setup.invocation.folder, run)
    folder.write_json(
        setup.invocation.folder / "capacity.json",
        result | {"overrides": setup.invocation.overrides},
    )
    who = " ".join(setup.invocation.overrides) if setup.invocation.sweep else setup.labels["policy"]
    kind = "simulated" if setup.backend == "simulator" else "measured"
    if good is None:
        terminal.say(
            f"{who}: no rate meets the SLOs. Even {bad:.3g} requests/s fails on {' and '.join(binding)} ({kind})"
        )
        return 0.0
    terminal.say(
        f"{who}: {wording.amount(good)} requests/s ({kind}). Any more fails on {' and '.join(binding)}"
    )
    if not setup.invocation.sweep:
        terminal.show_run(best[0].summary)
        for warning in wording.warnings(best[0].summary):
            terminal.notice(warning)
        terminal.say(f"Results are in {setup.invocation.folder}")
    publish(setup)
    return good


if __name__ == "__main__":
    cli.main(capacity)
