"""`python -m experiments.validate`: the simulator's prediction beside a measured run."""

from pathlib import Path
from typing import Any

from experiments import cli, folder
from experiments.accuracy.decisions import same_decisions
from experiments.accuracy.measurements import Measurement
from experiments.accuracy.scorecards import (
    group_scorecard,
    repeats_scorecard,
    run_scorecard,
    write_scorecards,
)
from experiments.accuracy.scores import score
from experiments.accuracy.sources import read_measurements
from experiments.backends import open_backend
from experiments.config import Setup
from experiments.reports import terminal
from research.errors import InputError
from research.results.history import Table


def validate(setup: Setup) -> None:
    options = setup.settings.validate
    assert options, "conf/validate.yaml has the section"
    runs = read_measurements(options.runs or _run_live(setup, options.repeats), setup)

    entries = []
    scorecards = []
    groups: dict[str, list[dict[str, Any]]] = {}
    with terminal.progress("Simulating", len(runs)) as advance:
        for run in runs:
            entry, predicted = _compare(run)
            entries.append(entry)
            if run.group:
                groups.setdefault(run.group, []).append(entry)
            else:
                scorecards.append(run_scorecard(run, entry, predicted))
            advance(1)
    scorecards += [group_scorecard(name, members) for name, members in groups.items()]
    if not options.runs:
        scorecards.append(repeats_scorecard(entries))

    for scorecard in scorecards:
        terminal.say("\n".join([scorecard.title, *scorecard.notes]))
        terminal.table(*scorecard.table)
    out = setup.invocation.folder
    folder.write_json(out / "validation.json", {"runs": entries})
    if setup.settings.report:
        write_scorecards(out / "report.html", scorecards)
    terminal.say(f"Results are in {out}")


def _compare(run: Measurement) -> tuple[dict[str, Any], Table]:
    """Simulates a run. Returns its entry in validation.json, and the predicted latencies."""
    profile = run.profile()
    predicted = run.predict(profile)
    entry: dict[str, Any] = {
        "name": run.name,
        "group": run.group,
        "profile": profile.name,
        "used_in_fit": run.was_fitted_by(profile),
    }
    made_by_the_engine = (Path(run.name) / "outputs.jsonl").exists()
    if made_by_the_engine:
        entry["same_decisions"] = same_decisions(folder.RunFolder(Path(run.name)))
    return entry | score(run.measured, predicted), predicted


def _run_live(setup: Setup, repeats: int) -> list[str]:
    """Runs the workload on the engine so many times, and returns the runs' folders."""
    if setup.settings.backend != "engine" or not setup.settings.hardware.profile:
        raise InputError(
            "set validate.runs, or backend=engine with hardware.profile=FILE "
            "to measure the engine now"
        )
    workload = setup.workload()
    paths = [setup.invocation.folder / f"engine_{index}" for index in range(repeats)]
    with (
        open_backend(setup) as backend,
        terminal.progress("Requests", repeats * len(workload.jobs)) as advance,
    ):
        for path in paths:
            path.mkdir(exist_ok=True)
            folder.write_run(path, backend.run(workload, advance))
    return [str(path) for path in paths]


if __name__ == "__main__":
    cli.main(validate, "validate")
