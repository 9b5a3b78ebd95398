"""`python -m experiments.run`: one workload under one policy, on any backend."""

from experiments import cli, folder
from experiments.backends import open_backend
from experiments.backends.interrupted import Interrupted, Stalled
from experiments.config import Setup
from experiments.reports import terminal
from experiments.reports.run import conclude, show_users_policy
from research.errors import PolicyError


def run(setup: Setup) -> float:
    """Returns the goodput, for sweepers that optimise."""
    claim = setup.settings.claim
    if claim and claim.command == "capacity":
        from experiments.capacity import capacity

        return capacity(setup)

    workload = setup.workload()
    if not setup.invocation.sweep:
        terminal.say(workload.description)
    show_users_policy(setup)
    try:
        with (
            open_backend(setup) as backend,
            terminal.progress("Requests", len(workload.jobs)) as advance,
        ):
            finished = backend.run(workload, advance)
    except Interrupted as interrupted:
        folder.write_run(setup.invocation.folder, interrupted.run)
        raise
    except Stalled as stalled:
        folder.write_run(setup.invocation.folder, stalled.run)
        where = setup.invocation.folder
        raise PolicyError(f"{stalled}. The timeline so far is kept in {where}") from None
    folder.write_run(setup.invocation.folder, finished)

    summary = finished.summary
    del finished, workload  # the reports are made from the files, and need the memory
    conclude(setup, summary)
    return float(summary["goodput_per_s"])


if __name__ == "__main__":
    cli.main(run)
