"""`python -m experiments.run`: one workload under one policy, on any backend."""

from typing import Any

from experiments import cli, folder, terminal, wording
from experiments.backends import open_backend
from experiments.claims import Claim
from experiments.config import Setup


def run(setup: Setup) -> float:
    """Returns the goodput, for sweepers that optimise."""
    if (claim := Claim.of(setup.config)) and claim.command == "capacity":
        from experiments.capacity import capacity

        return capacity(setup)
    path, alone = setup.invocation.folder, setup.invocation.sweep is None
    workload = setup.workload()
    if alone:
        terminal.say(workload.description)
    with (
        open_backend(setup) as backend,
        terminal.progress("Requests", len(workload.jobs)) as advance,
    ):
        result = backend.run(workload, advance)
    folder.write_run(path, result)
    summary = result.summary
    del result, workload  # the views are made from the files
    conclude(setup, summary)
    return float(summary["goodput_per_s"])


def conclude(setup: Setup, summary: dict[str, Any]) -> None:
    """Shows a run that has been written."""
    path, alone = setup.invocation.folder, setup.invocation.sweep is None
    if alone:
        terminal.show_run(summary)
    else:
        terminal.say(
            f"{path.name}: {' '.join(setup.invocation.overrides)}: {wording.outcomes(summary['requests'])}"
        )
    for warning in wording.warnings(summary) if alone else setup.notices:
        terminal.notice(warning)
    if setup.config["report"] or setup.config["perfetto"] or setup.wandb.mode != "disabled":
        from experiments.reports.run import publish

        publish(setup)
    if alone:
        terminal.say(f"Results are in {path}")


if __name__ == "__main__":
    cli.main(run)
