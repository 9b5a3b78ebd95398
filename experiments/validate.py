"""`python -m experiments.validate`: the simulator's prediction beside a measured run."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from experiments import cli, folder, terminal, wording
from experiments.accuracy.decisions import same_decisions
from experiments.accuracy.measurements import METRICS, Measurement, read_measurements
from experiments.accuracy.scores import score
from experiments.backends import open_backend
from experiments.config import Setup
from research.errors import InputError
from research.results.tables import Table
from research.settings import Count, build

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FITTED = "This was used to fit the profile, so its error flatters it."


@dataclass(frozen=True, kw_only=True)
class ValidateSettings:
    runs: list[str] | str
    repeats: Count


@dataclass
class Finding:
    title: str
    notes: list[str]
    table: wording.Grid
    measured: Table
    predicted: Table


def validate(setup: Setup) -> None:
    settings, out = (
        build(ValidateSettings, setup.config["validate"], "validate"),
        setup.invocation.folder,
    )
    runs = read_measurements(settings.runs or _run_live(setup, settings.repeats), setup)
    entries, findings = [], []
    with terminal.progress("Simulating", len(runs)) as advance:
        for run in runs:
            profile = run.profile()
            predicted = run.predict(profile)
            entry = {
                "name": run.name,
                "group": run.group,
                "profile": profile.name,
                "used_in_fit": run.fingerprint in profile.fitted_runs,
            }
            if (Path(run.name) / "outputs.jsonl").exists():
                entry["same_decisions"] = same_decisions(folder.RunFolder(Path(run.name)))
            entries.append(entry | score(run.measured, predicted))
            if not run.group:
                findings.append(_of_requests(run, entries[-1], predicted))
            advance(1)
    groups = dict.fromkeys(run.group for run in runs if run.group)
    findings += [
        _of_means(group, [entry for entry in entries if entry["group"] == group])
        for group in groups
    ]
    if not settings.runs:
        findings.append(_of_means(f"All {len(entries)} repeats", entries, spread=True))

    for finding in findings:
        terminal.say("\n".join([finding.title, *finding.notes]))
        terminal.table(*finding.table)
    folder.write_json(out / "validation.json", {"runs": entries})
    if setup.config["report"]:
        from experiments.reports.style import Section, write_page

        sections = [
            Section(each.title, " ".join(each.notes), each.table, _figure(each))
            for each in findings
        ]
        write_page(
            out / "report.html",
            "Simulated beside measured",
            "An error is predicted over measured, less one.",
            [],
            sections,
        )
    terminal.say(f"Results are in {out}")


def _run_live(setup: Setup, repeats: int) -> list[str]:
    if not setup.on_engine or not setup.config["hardware"].get("profile"):
        raise InputError(
            "set validate.runs, or backend=engine with hardware.profile=FILE to measure the engine now"
        )
    workload, paths = (
        setup.workload(),
        [setup.invocation.folder / f"engine_{index}" for index in range(repeats)],
    )
    with (
        open_backend(setup) as backend,
        terminal.progress("Requests", repeats * len(workload.jobs)) as advance,
    ):
        for path in paths:
            path.mkdir(exist_ok=True)
            folder.write_run(path, backend.run(workload, advance))
    return list(map(str, paths))


def _signed(error: float | None) -> str:
    return "-" if error is None else f"{error:+.1%}"


def _of_requests(run: Measurement, entry: dict[str, Any], predicted: Table) -> Finding:
    rows = []
    for name in (name for name in METRICS if name in entry):
        for statistic in ("mean", "p50", "p99"):
            real, ours, error = entry[name][statistic].values()
            rows.append(
                [
                    f"{wording.LATENCIES[name]} {statistic}",
                    wording.seconds(real),
                    wording.seconds(ours),
                    _signed(error),
                ]
            )
        rows.append(
            [
                f"{wording.LATENCIES[name]} per request",
                "",
                "",
                wording.percent(entry[name]["per_request"]["error"]),
            ]
        )
    notes = [FITTED] * entry["used_in_fit"] + run.setup.notices
    if entry.get("same_decisions") is not None:
        verdict = (
            "makes the same decisions at every step"
            if entry["same_decisions"]
            else "makes DIFFERENT decisions"
        )
        notes.append(f"Given its arrivals and step times, the simulator {verdict}.")
    table = ["", "Measured", "Simulated", "Error"], rows
    return Finding(
        f"{run.name} (profile {entry['profile']})", notes, table, run.measured, predicted
    )


def _of_means(title: str, entries: list[dict[str, Any]], spread: bool = False) -> Finding:
    names = [name for name in METRICS if all(name in entry for entry in entries)]
    measured, predicted = (
        {name: np.array([entry[name]["mean"][side] for entry in entries]) for name in names}
        for side in ("measured", "predicted")
    )
    rows = []
    for name in names:
        errors = predicted[name] / measured[name] - 1
        rows.append(
            [
                f"{wording.LATENCIES[name]} mean",
                wording.percent(np.abs(errors).mean()),
                _signed(errors.mean()),
                _signed(max(errors, key=abs)),
            ]
        )
        rows[-1] += [wording.percent(np.ptp(measured[name]) / measured[name].mean())] * spread
    header = ["", "Mean absolute error", "Bias", "Worst", *["Spread of the repeats"] * spread]
    notes = [f"{len(entries)} runs that fit in memory."] * (not spread) + [FITTED] * any(
        entry["used_in_fit"] for entry in entries
    )
    return Finding(title, notes, (header, rows), measured, predicted)


def _figure(finding: Finding) -> "Figure":
    from experiments.reports.run_figures import plot_distribution
    from experiments.reports.style import BLACK, BLUE, GREY, ORANGE, panels

    figure, axes = panels(3, 2, height=5.4)
    figure.subplots_adjust(hspace=0.3)
    for name, overlay, scatter in zip(finding.measured, axes[:3], axes[3:], strict=False):
        real, ours, label = finding.measured[name], finding.predicted[name], wording.LATENCIES[name]
        plot_distribution(overlay, real, label, color=BLACK, label="measured")
        plot_distribution(overlay, ours, label, color=ORANGE, label="simulated", linestyle="--")
        overlay.set_ylabel("Share within it (%)")
        scatter.scatter(real, ours, s=6, color=BLUE, linewidths=0, rasterized=len(real) > 2000)
        scatter.axline((0, 0), slope=1, color=GREY, linewidth=0.8)
        scatter.set(xlabel=f"Measured {label} (s)", ylabel=f"Simulated {label} (s)")
    figure.legend(*axes[0].get_legend_handles_labels(), ncols=2, loc="upper center")
    return figure


if __name__ == "__main__":
    cli.main(validate, "validate")
